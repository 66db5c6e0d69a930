"""Names the steps of a task that is suspected of killing pools, and asks the trainer before each one.

The trainer then knows what a worker was doing, even if the whole pool dies at that moment. A step
here is a part of a task, such as loading one sample, and not a transform.
"""

from __future__ import annotations

import hashlib
import pickle
import reprlib
from collections.abc import Callable
from numbers import Integral
from typing import Any

from ..protocol import messages as m
from ..samplers.mix_epoch import index_text
from .failures import one_line
from .progress import NO_SAMPLE, BeginSample
from .spec import BatchRequest, Job, describe_indices

Ask = Callable[[m.Loading], str]  # Waits for the answer: why the step is refused, or nothing.

START = m.Loading(None, m.TaskStep("start", "starting a worker, or running worker_init_fn"))


def _key_of(index: Any, request: BatchRequest) -> str:
    """A key for a sample that is the same in every epoch and on every rank, and unique to its index."""
    if isinstance(index, Integral):
        return str(int(index))
    try:
        return hashlib.sha256(pickle.dumps(index)).hexdigest()
    except Exception:
        return f"{request.key}/{request.position}/{reprlib.repr(index)}"


class StepReporter:
    """Reports the steps of one try at a task, if the task is watched or holds a suspected sample."""

    def __init__(self, job: Job, request: BatchRequest, worker: int, work: m.Work, ask: Ask) -> None:
        self._job = job
        self._request = request
        self._worker = worker
        self._ask = ask
        self._suspects = frozenset(work.suspects)
        self.watched = work.watched or (bool(self._suspects) and self._holds_suspect())

    def _holds_suspect(self) -> bool:
        indices = self._request.indices if self._job.batched else [self._request.indices]
        if self._job.stream or not hasattr(indices, "__len__"):
            return False
        return any(_key_of(index, self._request) in self._suspects for index in indices)

    def begin_batch(self) -> None:
        if self.watched:
            self._batch_step("before", "opening the stream" if self._job.stream else None)

    def begin_sample(self, suspect: int, index: Any) -> None:
        """Raise if the sample is known to kill its pool. `suspect` numbers the read within the task."""
        if self.watched or self._suspects:
            key = _key_of(index, self._request)
            self.watched |= key in self._suspects  # It may be a replacement for a bad sample.
            if self.watched:
                step = m.TaskStep(key, one_line(f"loading sample {index_text(index)}"), is_sample=True)
                if refusal := self._ask(m.Loading(suspect, step)):
                    raise RuntimeError(refusal)

    def end_samples(self) -> None:
        if self.watched:
            self._batch_step("after", None)

    def watching_items(self, begin_sample: BeginSample) -> BeginSample:
        """Wrap `begin_sample` to report a stream's items as steps, since a stream has no indices."""
        if not (self.watched and self._job.stream):
            return begin_sample

        def begin_item(item: int) -> None:
            begin_sample(item)
            if item == NO_SAMPLE:
                self.end_samples()
            else:
                doing = f"reading item {item} of worker {self._worker}'s stream"
                self._ask(m.Loading(None, m.TaskStep(f"item/{self._worker}/{item}", doing)))

        return begin_item

    def _batch_step(self, when: str, doing: str | None) -> None:
        request = self._request
        doing = doing or one_line(f"making one batch of {describe_indices(self._job, request.indices)}")
        self._ask(m.Loading(None, m.TaskStep(f"{when}/{request.key}/{request.position}", doing)))
