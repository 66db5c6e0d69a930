"""Reads one lane's copy of a stream (an IterableDataset)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .blame import blame_on
from .datapipes import PipeRequest, PipeSetup
from .scopes import draws_of, scope_of
from .seeding import derive, seed_like_torch
from .spec import Job, Order

if TYPE_CHECKING:
    from collections.abc import Iterator


class StreamReader:
    def __init__(self, job: Job, lane: int) -> None:
        self._job = job
        self._lane = lane
        self._stream: Iterator[Any] | None = None
        self._last_position: int | None = None  # Of the latest order. None until the stream is opened.
        self._position = 0

    def open(self, shared_seed: int | None) -> None:
        self._stream, self._last_position, self._position = None, -1, 0
        if shared_seed is not None and isinstance(self._job.worker_init_fn, PipeSetup):
            self._job.worker_init_fn.seed(shared_seed)
        self._stream = iter(self._job.dataset)

    def read(self, order: Order) -> list[Any]:
        """Empty at the stream's end."""
        # Positions rise through a pass, and begin again in the next. Epochs' numbers may repeat.
        try:
            if self._last_position is None or order.position <= self._last_position:
                self._begin_pass(order)
        finally:
            self._last_position = order.position
        wanted = len(order.indices) if self._job.batched else 1
        samples: list[Any] = []
        with scope_of(self._job, derive(order.key, "lane", self._lane), 0):
            draws = draws_of(self._job)
            while self._stream is not None and len(samples) < wanted:
                draws.positions, draws.calls = (self._position,), {}
                self._position += 1
                try:
                    samples.append(next(self._stream))
                except StopIteration:
                    self._stream = None
                except Exception as error:
                    blame_on(error, f"item {self._position - 1} of the stream")
                    raise
        return [] if self._job.drop_last and len(samples) < wanted else samples

    def _begin_pass(self, order: Order) -> None:
        # Only `seed` makes these two equal. It promises the same draws when an epoch is repeated.
        if self._last_position is not None and order.key == order.base_seed:
            seed_like_torch(order.base_seed, self._lane)
        self.open(order.indices.shared_seed if isinstance(order.indices, PipeRequest) else None)
