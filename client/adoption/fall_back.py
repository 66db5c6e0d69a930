"""An epoch that Feedline begins, and that the framework's own loader finishes if Feedline cannot."""

from __future__ import annotations

import itertools
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

_KEY = "_feedline"
# What enters each batch's seed. The sampler's other members, such as `state_dict`, are the program's alone.
_IN_SEEDS = ("rank", "process_index", "epoch", "sampler", "_sampler")
_LIBRARIES = ("feedline", "torch", "mxnet")

_said: set[tuple[int, str]] = set()


class Adoption:
    """What Feedline keeps for one of the program's loaders. A copy of the loader starts without it."""

    def __init__(self, loader: object, framework: str) -> None:
        self.twin: Any = None  # Feedline's loader, which does the work.
        self.spare: Any = None  # A loader with the framework's workers, where those start with the loader.
        self.refusal: str | None = None
        self._owner = id(loader)
        self._framework = framework

    @classmethod
    def of(cls, loader: object, framework: str) -> Adoption:
        adoption = vars(loader).get(_KEY)
        if adoption is None or adoption._owner != id(loader):
            adoption = vars(loader)[_KEY] = cls(loader, framework)
        return adoption

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def refuse(self, reason: str) -> None:
        """Leave the loader to the framework from now on."""
        if self.refusal is None:
            self.refusal = f"this loader stays {self._framework}'s own, because {reason}"
            if is_news(self.refusal):
                _warn(f"Feedline: {self.refusal}")

    def explain(self, twin: Callable[[], Any]) -> str:
        return f"Not run by Feedline: {self.refusal}" if self.refusal else str(twin().explain())


def is_news(text: str) -> bool:
    """A program may build the same loader for every epoch."""
    news = (os.getpid(), text) not in _said
    _said.add((os.getpid(), text))
    return news


def show_plan(twin: Any) -> None:
    if is_news(text := twin.explain()):
        print(f"Feedline: {text}", file=sys.stderr)


def _warn(text: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=level)
    except RuntimeWarning as warning:  # The program makes errors of warnings, and ran before.
        warnings.showwarning(warning, RuntimeWarning, frame.f_code.co_filename, frame.f_lineno)


class Recorded:
    """A sampler, for one epoch. It remembers the entries whose batches the program has yet to get."""

    def __init__(self, sampler: Iterable[Any], *, batched: bool) -> None:
        self._source = sampler
        self._batched = batched
        self._entries: Iterator[Any] | None = None
        self.owed: deque[Any] = deque()
        self.has_raised = False

    def __getattr__(self, name: str) -> Any:
        if name not in _IN_SEEDS:
            raise AttributeError(name)
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self.has_raised = True
        self._entries = iter(self._source)
        self.has_raised = False
        return self._recording(self._entries)

    def _recording(self, entries: Iterator[Any]) -> Iterator[Any]:
        try:
            for entry in entries:
                # A batch may be good for one pass, or be a list that the sampler fills again.
                is_fleeting = self._batched and (type(entry) is list or isinstance(entry, Iterator))
                self.owed.append(kept := list(entry) if is_fleeting else entry)
                yield kept
        except Exception:
            self.has_raised = True
            raise

    def rest(self) -> Iterable[Any]:
        """What is left of the epoch. The sampler is not begun again, as that may move it on."""
        return self._source if self._entries is None else itertools.chain(self.owed, self._entries)


class Batches:
    """Feedline's batches until one fails, and then the framework's, from that batch on.

    Only that tells whose fault it was. If the framework fails too, its error is the one that the
    program would have got, and the next epoch is Feedline's again.
    """

    def __init__(self, adoption: Adoption) -> None:
        self._adoption = adoption

    def _start_ours(self) -> Iterator[Any]:
        raise NotImplementedError

    def _start_theirs(self) -> Iterator[Any]:
        """The framework's iterator over the rest of the epoch."""
        raise NotImplementedError

    def _begin(self, sampler: Recorded, *, on_workers: bool, in_step: bool) -> None:
        """`in_step` says that the nth batch is that of the sampler's nth entry, and depends on no other."""
        from .unforked import doubts_as_errors

        self._recorded = sampler
        self._on_workers = on_workers
        self._in_step = in_step
        self._num_yielded = 0
        self._is_ours = True
        self._suspicion: str | None = None
        try:
            with doubts_as_errors() if on_workers else nullcontext():
                self._batches = self._start_ours()
            return
        except Exception as error:
            if not (self._can_hand_over and (on_workers or in_step)):  # A stream has been opened.
                raise
            reason = _describe(error, "Feedline could not start on it")
        self._hand_over(reason)

    @property
    def _can_hand_over(self) -> bool:
        return self._is_ours and not self._recorded.has_raised and (self._in_step or not self._num_yielded)

    @property
    def _can_retry(self) -> bool:
        """In the trainer's process nothing sets the two apart, and a second try has side effects."""
        return self._on_workers and self._can_hand_over

    def _hand_over(self, reason: str) -> None:
        self._is_ours, self._suspicion = False, reason
        self._batches = iter(())  # Feedline's workers end first.
        self._batches = self._start_theirs()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._is_ours:
            try:
                batch = next(self._batches)
            except StopIteration:
                raise
            except Exception as error:
                if not self._can_retry:
                    self._settle()
                    raise
                reason = _describe(error, "it fails only on Feedline's workers, which are not forks")
            else:
                self._settle()
                return batch
            self._hand_over(reason)
        suspicion, self._suspicion = self._suspicion, None
        batch = next(self._batches)
        self._num_yielded += 1
        if suspicion is not None:
            self._adoption.refuse(suspicion)
        return batch

    def _settle(self) -> None:
        self._num_yielded += 1
        if self._recorded.owed:
            self._recorded.owed.popleft()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled")


def _describe(error: Exception, occasion: str) -> str:
    from ...job.shipping.unpicklable import UnpicklableError
    from ...protocol.errors import ServiceError
    from .unforked import NeedsAFork

    if isinstance(error, (UnpicklableError, ServiceError, NeedsAFork)):
        return str(error)
    lines = str(error).strip().splitlines()
    name = type(error).__name__
    said = next((line for line in reversed(lines) if f"{name}: " in line), f"{name}: {' '.join(lines[:1])}")
    return f"{occasion}: {said}"
