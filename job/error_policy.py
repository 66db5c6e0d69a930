"""Reads a batch whose samples may fail: it retries what is transient, and leaves out or replaces the rest.

A first read takes no precautions. After a failure the task starts again and goes sample by sample,
so a batch that needed retries is the same, byte for byte, as one that did not.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocol import messages as m
from ..protocol.messages import BadSample
from ..system.faults import is_samples_fault, is_transient
from .blame import blame, culprit_of, take_culprit
from .failures import missing_thing, one_line
from .progress import BeginSample, unwatched
from .reader import Reader
from .seeding import GeneratorStates, derive
from .spec import BatchRequest, Job
from .watched_steps import StepReporter

RETRY_PAUSES_S = (0.05, 0.25, 1.0)
MAX_REPLACEMENTS = 64  # Tried for one bad sample.

Read = Callable[[Any, Sequence[int]], Any]  # Takes indices, and their positions in the epoch.


@dataclass(frozen=True)
class Attempt:
    """The caller's hooks for one try at a batch, and what it knows from earlier tries."""

    restart: Callable[[], None] = lambda: None  # Puts the generators back as they were when the batch began.
    steps: StepReporter | None = None  # Is told of each sample that is loaded singly.
    crashes: Mapping[int, str] = field(default_factory=dict)  # By suspect: how it killed a worker.
    begin_sample: BeginSample = unwatched


class _Loaded(NamedTuple):
    """A sample that was read singly, with its index and its position in the epoch."""

    sample_index: Any
    position: int
    loaded: Any


class ErrorPolicy:
    """Applies the loader's `on_error`, and retries, to the reading of one batch."""

    def __init__(self, job: Job, request: BatchRequest, attempt: Attempt) -> None:
        self.bad_samples: list[BadSample] = []
        self.missing: m.Missing | None = None
        self._job = job
        self._request = request
        self._attempt = attempt
        self._indices = request.indices if job.batched else [request.indices]
        self._divisible = hasattr(self._indices, "__len__")  # `__getitems__` takes anything: a slice, say.
        self.count = len(self._indices) if self._divisible else 1
        self._handled = sys.exc_info()[1]  # A trainer may loop inside `except OutOfMemoryError`.
        self._first_errors: dict[int, Exception] = {}
        self._may_have_redrawn = False  # Whether a retry may have drawn twice from a generator.

    def read(self, reader: Reader, read: Read, read_aside: Read) -> Any:
        """Call `read` under the policy. `read_aside` does the same without using the batch's memory."""
        attempt, start = self._attempt, self._request.position
        divisible = self._divisible and reader.can_repeat
        # Where single samples cannot be put together into the result, they are read only to find the bad.
        probe = None if reader.reads_one_by_one else read_aside
        is_first_try = not (attempt.crashes or (attempt.steps and attempt.steps.watched))
        if not divisible or is_first_try:
            try:
                return read(self._indices, range(start, start + self.count))
            except Exception as error:
                if not divisible or not (is_transient(error, self._handled) or self._may_skip(error)):
                    raise
                take_culprit(error)
            attempt.restart()
        good = self._read_singly(probe or read)
        # A generator that cannot be saved, such as MXNet's, is put right only by restarting the task.
        for _ in RETRY_PAUSES_S:
            if probe is None and self._may_have_redrawn:
                attempt.restart()
                good = self._read_singly(read)
        if attempt.steps:
            attempt.steps.end_samples()
        if probe is None:
            return [each.loaded[0] for each in good]
        attempt.restart()
        indices = [each.sample_index for each in good] if self.bad_samples else self._indices
        return self._with_retries(lambda: read(indices, [each.position for each in good]), attempt.restart)

    def _may_skip(self, error: Exception) -> bool:
        return self._job.on_error != "raise" and is_samples_fault(error, self._handled)

    def _read_singly(self, read: Read) -> list[_Loaded]:
        good = []
        self.bad_samples, self._first_errors, self._may_have_redrawn = [], {}, False
        for place, index in enumerate(self._indices):
            if loaded := self._read_one(read, place, 0, index):
                good.append(loaded)
            elif self._job.on_error == "replace":
                good.append(self._replacement(read, place))
        # An empty batch would cost this rank a step.
        return good or [self._replacement(read, place) for place in range(self.count)]

    def _replacement(self, read: Read, place: int) -> _Loaded:
        request = self._request
        spares = range(len(self._job.dataset)) if request.spares is None else request.spares
        for turn in range(1, MAX_REPLACEMENTS + 1):
            spare = spares[derive(request.key, "spare", request.position + place, turn) % len(spares)]
            if found := self._read_one(read, place, turn, spare):
                return found
        bad = self.bad_samples[list(self._first_errors).index(place)]
        raise RuntimeError(
            f"on_error={self._job.on_error!r} found nothing to replace {bad.sample}: {MAX_REPLACEMENTS} "
            f"others failed too, so the fault may lie elsewhere. Its error was {bad.error}"
        ) from self._first_errors[place]

    def _read_one(self, read: Read, place: int, turn: int, index: Any) -> _Loaded | None:
        """Read one sample for this `place` in the batch.

        Turn 0 is the sampler's own choice, the only one that is reported as bad. Later turns are spares.
        """
        # `suspect` numbers this read within the task, so that a crash can be traced to its sample.
        suspect, position = turn * self.count + place, self._request.position + place
        try:
            if suspect in self._attempt.crashes:
                raise RuntimeError(self._attempt.crashes[suspect])
            if self._attempt.steps:
                self._attempt.steps.begin_sample(suspect, index)
            undo = functools.partial(self._restore, GeneratorStates(undisturbed=True))
            return _Loaded(index, position, self._with_retries(lambda: read([index], [position]), undo))
        except Exception as error:
            blame(error, index)
            if not self._may_skip(error):
                raise
            self.missing = self.missing or missing_thing(error)
            if turn == 0:
                described = f"{type(error).__name__}: {_text_of(error)}"
                self.bad_samples.append(BadSample(one_line(culprit_of(error) or ""), one_line(described)))
                self._first_errors[place] = error
            take_culprit(error)
            return None

    def _restore(self, states: GeneratorStates) -> None:
        states.restore()
        self._may_have_redrawn |= not states.is_complete

    def _with_retries(self, read: Callable[[], Any], undo: Callable[[], None]) -> Any:
        for pause_s in RETRY_PAUSES_S:
            try:
                return read()
            except Exception as error:
                if not is_transient(error, self._handled):
                    raise
                take_culprit(error)
            time.sleep(pause_s)
            undo()
        return read()


def _text_of(error: Exception) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"
