"""Turns an order into a batch: read the samples, collate them, transform the batch."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..protocol.memory import Allocate, aligned_empty
from ..protocol.messages import ARRAYS, END, VALUE
from ..transforms.deferred import Deferred
from ..transforms.randomness import sample_scope
from . import frameworks
from .blame import blame, blame_on, culprit_of
from .fused import FusedDataset
from .seeding import derive
from .spec import Job, Order


def adopt_arrays(framework: str, arrays: Sequence[Any]) -> list[Any]:
    """A fused batch in the loader's own array type."""
    adopt = frameworks.get(framework).adopt
    return [adopt(part.finish(aligned_empty) if isinstance(part, Deferred) else part) for part in arrays]


def describe_indices(job: Job, indices: Any) -> str:
    if job.stream:
        return "a batch of the stream"
    if not job.batched:
        return f"sample {reprlib.repr(indices)}"
    shortener = reprlib.Repr()
    shortener.maxlist = 64
    return f"samples {shortener.repr(list(indices))}"


class Fetcher:
    def __init__(self, job: Job, lane: int = 0) -> None:
        self._job = job
        self._lane = lane
        self._stream: Iterator[Any] | None = None
        self._stream_epoch: int | None = None
        self._stream_position = 0

    def fetch(
        self, order: Order, allocate: Allocate | None = None, *, defer: bool = False
    ) -> tuple[str, Any]:
        """The kind of result and its value.

        Memory from `allocate` goes to the trainer and is then reused, so users' code never sees it.
        With `defer`, a fused batch leaves its last step to `adopt_arrays`.
        """
        try:
            return self._fetch(order, allocate, defer)
        except Exception as error:
            blame_on(error, describe_indices(self._job, order.indices))
            if isinstance(error, StopIteration):  # It would end the trainer's loop without a word.
                raise RuntimeError(f"StopIteration was raised while loading {culprit_of(error)}") from error
            raise

    def _fetch(self, order: Order, allocate: Allocate | None, defer: bool) -> tuple[str, Any]:
        job = self._job
        if job.batch_transform is not None:
            allocate, defer = None, False
        if job.stacks_natively:
            positions = range(order.position, order.position + len(order.indices))
            arrays = job.dataset.batch(
                order.indices, order.key, positions, allocate=allocate or aligned_empty, defer=defer
            )
            if job.batch_transform is None:
                return ARRAYS, arrays
            batch = adopt_arrays(job.framework, arrays)
        else:
            samples = self._read_stream(order) if job.stream else self._read_indexed(order)
            if job.stream and not samples:
                return END, None
            with self._scope(derive(order.key, "collate"), order.position):
                batch = self._collate(samples if job.batched else samples[0], allocate)
        if job.batch_transform is not None:
            with self._scope(derive(order.key, "batch"), order.position):
                batch = job.batch_transform(batch)
        return VALUE, batch

    def _scope(self, key: int, position: int) -> AbstractContextManager[Any]:
        # Under torch's loader, Feedline's steps follow the global generators.
        return nullcontext() if self._job.match_torch else sample_scope(key, position)

    def _collate(self, samples: Any, allocate: Allocate | None) -> Any:
        if self._job.collate_fn is not None:
            return self._job.collate_fn(samples)
        framework = frameworks.get(self._job.framework)
        return framework.collate(samples, allocate) if self._job.batched else framework.convert(samples)

    def _read_indexed(self, order: Order) -> Any:
        dataset = self._job.dataset
        indices = order.indices if self._job.batched else [order.indices]
        if isinstance(dataset, FusedDataset):
            return dataset.samples(indices, order.key, range(order.position, order.position + len(indices)))
        if self._job.batched and getattr(dataset, "__getitems__", None):
            with self._scope(order.key, order.position):
                return dataset.__getitems__(indices)
        samples = []
        for position, index in enumerate(indices, order.position):
            try:
                with self._scope(order.key, position):
                    samples.append(dataset[index])
            except Exception as error:
                blame(error, index)
                raise
        return samples

    def open_stream(self, epoch: int) -> None:
        self._stream, self._stream_epoch, self._stream_position = None, epoch, 0
        self._stream = iter(self._job.dataset)

    def _read_stream(self, order: Order) -> list[Any]:
        """Empty at the stream's end."""
        if order.epoch != self._stream_epoch:
            self.open_stream(order.epoch)
        wanted = len(order.indices) if self._job.batched else 1
        key = derive(order.key, "lane", self._lane)
        samples: list[Any] = []
        while self._stream is not None and len(samples) < wanted:
            self._stream_position += 1
            try:
                with self._scope(key, self._stream_position):
                    samples.append(next(self._stream))
            except StopIteration:
                self._stream = None
            except Exception as error:
                blame_on(error, f"item {self._stream_position - 1} of the stream")
                raise
        return [] if self._job.drop_last and len(samples) < wanted else samples
