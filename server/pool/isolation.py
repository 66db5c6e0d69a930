"""Lets a trainer run one suspect step with nothing beside it, so that a death of the pool can be traced."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from ...protocol import messages as m
from .trainer_links import TrainerLink

# Other trainers wait meanwhile, so a task or a step that hangs must not keep the pool to itself.
_MAX_DRAIN_S = 10.0
_MAX_ALONE_S = 30.0
_POLL_S = 0.05


class _Turn(NamedTuple):
    """One trainer's request to run a step alone, and for how long."""

    link: TrainerLink
    ticket: int
    seconds: float


class Isolation:
    """The queue of `Isolate` requests. While it has one, the pool begins no task and no other step."""

    def __init__(self, is_idle: Callable[[], bool], on_over: Callable[[], None]) -> None:
        """`is_idle` says whether every task that had begun is finished, or waits for its trainer."""
        self._is_idle = is_idle
        self._on_over = on_over
        self._turns: list[_Turn] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_on(self) -> bool:
        return bool(self._turns)

    def ask(self, link: TrainerLink, request: m.Isolate) -> None:
        if request.seconds > 0:
            self._turns.append(_Turn(link, request.ticket, min(request.seconds, _MAX_ALONE_S)))
            if len(self._turns) == 1:
                self._drain(time.monotonic() + _MAX_DRAIN_S)
        else:
            self._end(lambda turn: turn[:2] == (link, request.ticket))

    def forget(self, link: TrainerLink) -> None:
        self._end(lambda turn: turn.link is link)

    def _drain(self, deadline: float) -> None:
        turn, loop = self._turns[0], asyncio.get_running_loop()
        if self._is_idle() or time.monotonic() >= deadline:
            self._timer = loop.call_later(turn.seconds, self._end, lambda each: each is turn)
            turn.link.send(m.Isolated(turn.ticket))
        else:
            self._timer = loop.call_later(_POLL_S, self._drain, deadline)

    def _end(self, is_over: Callable[[_Turn], bool]) -> None:
        ends_present = bool(self._turns) and is_over(self._turns[0])
        self._turns = [turn for turn in self._turns if not is_over(turn)]
        if ends_present:
            assert self._timer is not None
            self._timer.cancel()
            if self._turns:
                self._drain(time.monotonic() + _MAX_DRAIN_S)
            else:
                self._on_over()
