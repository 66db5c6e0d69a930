"""Turns an order into a batch: read the samples, collate them, transform the batch."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..protocol.memory import Allocate, aligned_empty
from ..protocol.messages import ARRAYS, END, VALUE
from ..transforms.deferred import Deferred
from ..transforms.randomness import Draws, current_draws, sample_scope
from . import frameworks
from .blame import blame, blame_on, culprit_of
from .datapipes import PipeRequest, PipeSetup
from .fused import FusedDataset
from .seeding import derive, seed_like_torch
from .spec import Job, Order

if TYPE_CHECKING:
    from .devices.station import Station


def adopt_arrays(framework: str, arrays: Sequence[Any], *, for_device: bool = False) -> list[Any]:
    """A fused batch in the loader's own array type. `for_device` leaves what a GPU has, or is to finish."""
    adopt = frameworks.get(framework).adopt
    if for_device:
        return [adopt(part) if isinstance(part, np.ndarray) else part for part in arrays]
    return [adopt(part.finish(aligned_empty) if isinstance(part, Deferred) else part) for part in arrays]


def describe_indices(job: Job, indices: Any) -> str:
    if job.stream:
        return "a batch of the stream"
    if not job.batched:
        return f"sample {reprlib.repr(indices)}"
    shortener = reprlib.Repr()
    shortener.maxlist = 64
    with suppress(TypeError):  # `__getitems__` takes anything: a slice, say.
        indices = list(indices.tolist() if hasattr(indices, "tolist") else indices)
    return f"samples {shortener.repr(indices)}"


def _reads_in_bulk(dataset: Any) -> bool:
    if not getattr(dataset, "__getitems__", None):
        return False
    # Over a dataset that has none, Subset's only loops. Here each sample gets its draws and its name.
    if type(dataset) is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        return "__getitems__" in vars(dataset) or _reads_in_bulk(dataset.dataset)
    return True


class Fetcher:
    def __init__(self, job: Job, lane: int = 0, station: Station | None = None) -> None:
        self._job = job
        self._lane = lane
        self._station = station
        self._renderer = station.renderer if station else None
        self._stacks_natively = job.stacks_natively
        self._stream: Iterator[Any] | None = None
        self._last_position: int | None = None  # Of the stream's latest order. None until it is opened.
        self._stream_position = 0

    def fetch(
        self, order: Order, allocate: Allocate | None = None, *, defer: bool = False
    ) -> tuple[str, Any]:
        """The kind of result and its value.

        Memory from `allocate` goes to the trainer and is then reused, so users' code never sees it.
        With `defer`, a fused batch leaves its last step to `adopt_arrays`.
        """
        try:
            return self._fetch(order, allocate, defer or self._job.defers)
        except Exception as error:
            if self._station is not None:
                self._station.raise_if_out_of_memory(error)
            blame_on(error, describe_indices(self._job, order.indices))
            if isinstance(error, StopIteration):  # It would end the trainer's loop without a word.
                raise RuntimeError(f"StopIteration was raised while loading {culprit_of(error)}") from error
            raise

    def _fetch(self, order: Order, allocate: Allocate | None, defer: bool) -> tuple[str, Any]:
        job = self._job
        if job.batch_transform is not None:
            allocate, defer = None, False
        if self._stacks_natively:
            positions = range(order.position, order.position + len(order.indices))
            arrays = job.dataset.batch(
                order.indices,
                order.key,
                positions,
                allocate=allocate or aligned_empty,
                defer=defer,
                renderer=self._renderer,
                keep_on_device=self._station is not None and job.batch_transform is not None,
            )
            if job.batch_transform is None:
                return ARRAYS, arrays
            batch = adopt_arrays(job.framework, arrays, for_device=self._station is not None)
        else:
            samples = self._read_stream(order) if job.stream else self._read_indexed(order)
            if job.stream and not samples:
                return END, None
            batch = self._collate(samples if job.batched else samples[0], order, allocate)
        if job.batch_transform is not None:
            with self._scope(derive(order.key, "batch"), order.position):
                if self._station is None:
                    batch = job.batch_transform(batch)
                else:
                    seed = derive(order.key, "device", order.position)
                    batch = self._station.transform(job.batch_transform, batch, job.framework, seed)
        return VALUE, batch

    def _scope(self, key: int, position: int) -> AbstractContextManager[Any]:
        # Under torch's loader, Feedline's steps follow the global generators.
        return nullcontext() if self._job.match_torch else sample_scope(key, position)

    def _collate(self, samples: Any, order: Order, allocate: Allocate | None) -> Any:
        if self._job.collate_fn is not None:
            with self._scope(derive(order.key, "collate"), order.position):
                return self._job.collate_fn(samples)
        framework = frameworks.get(self._job.framework)
        return framework.collate(samples, allocate) if self._job.batched else framework.convert(samples)

    def _read_indexed(self, order: Order) -> Any:
        dataset = self._job.dataset
        indices = order.indices if self._job.batched else [order.indices]
        if isinstance(dataset, FusedDataset):
            positions = range(order.position, order.position + len(indices))
            return dataset.samples(indices, order.key, positions, renderer=self._renderer)
        with self._scope(order.key, order.position):
            if self._job.batched and _reads_in_bulk(dataset):
                return dataset.__getitems__(indices)
            draws, samples = self._draws(), []
            for position, index in enumerate(indices, order.position):
                draws.positions, draws.calls = (position,), {}
                try:
                    samples.append(dataset[index])
                except Exception as error:
                    blame(error, index)
                    raise
            return samples

    def _draws(self) -> Draws:
        """The open scope's. Moving them on to the next sample costs a tenth of opening another."""
        return Draws(None, ()) if self._job.match_torch else current_draws()

    def open_stream(self, shared_seed: int | None) -> None:
        self._stream, self._last_position, self._stream_position = None, -1, 0
        if shared_seed is not None and isinstance(self._job.worker_init_fn, PipeSetup):
            self._job.worker_init_fn.seed(shared_seed)
        self._stream = iter(self._job.dataset)

    def _begin_pass(self, order: Order) -> None:
        # Only `seed` makes these two equal. It promises the same draws when an epoch is repeated.
        if self._last_position is not None and order.key == order.base_seed:
            seed_like_torch(order.base_seed, self._lane)
        self.open_stream(order.indices.shared_seed if isinstance(order.indices, PipeRequest) else None)

    def _read_stream(self, order: Order) -> list[Any]:
        """Empty at the stream's end."""
        # Positions rise through a pass, and begin again in the next. Epochs' numbers may repeat.
        try:
            if self._last_position is None or order.position <= self._last_position:
                self._begin_pass(order)
        finally:
            self._last_position = order.position
        wanted = len(order.indices) if self._job.batched else 1
        samples: list[Any] = []
        with self._scope(derive(order.key, "lane", self._lane), 0):
            draws = self._draws()
            while self._stream is not None and len(samples) < wanted:
                draws.positions, draws.calls = (self._stream_position,), {}
                self._stream_position += 1
                try:
                    samples.append(next(self._stream))
                except StopIteration:
                    self._stream = None
                except Exception as error:
                    blame_on(error, f"item {self._stream_position - 1} of the stream")
                    raise
        return [] if self._job.drop_last and len(samples) < wanted else samples
