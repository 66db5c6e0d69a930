"""One pass over a sampler, as a sequence of orders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ..job.datapipes import PipeRequest
from ..job.seeding import derive, globals_seeded
from ..job.spec import Order

_AS_IT_IS = nullcontext()


@dataclass
class Epoch:
    number: int
    base_seed: int
    key: int
    entries: Iterator[Any]  # From the batch sampler, or from the sampler if there is no batching.
    batched: bool
    seeded: bool  # Whether users' code must draw from `key`, and not from the trainer's generators.
    length: Callable[[], int]
    on_yield: Callable[[int], None] | None = None  # Told how many batches have been yielded.
    position: int = 0
    sampler_draws: bool = True  # False spares a seeded epoch the cost of isolating each pull.
    shared_seed: int | None = None  # For the shufflers in every copy of an IterDataPipe.

    def isolated(self, purpose: str, position: int) -> AbstractContextManager[None]:
        return globals_seeded(derive(self.key, purpose, position)) if self.seeded else _AS_IT_IS

    def next_order(self) -> Order | None:
        with self.isolated("sampler", self.position) if self.sampler_draws else _AS_IT_IS:
            try:
                indices = next(self.entries)
            except StopIteration:
                return None
            count = 1
            if self.batched and (type(indices) is list or isinstance(indices, Iterable)):
                if not isinstance(indices, Sized):
                    indices = list(indices)
                count = len(indices) or 1
        if self.shared_seed is not None:
            indices = PipeRequest(count, self.shared_seed)
        order = Order(self.number, self.base_seed, self.key, self.position, indices)
        self.position += count
        return order
