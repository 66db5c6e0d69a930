"""One pass over a sampler, as a sequence of orders."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ..job.seeding import derive, globals_seeded
from ..job.spec import Order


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

    def isolated(self, purpose: str, position: int) -> AbstractContextManager[None]:
        return globals_seeded(derive(self.key, purpose, position)) if self.seeded else nullcontext()

    def next_order(self) -> Order | None:
        try:
            with self.isolated("sampler", self.position):
                indices = next(self.entries)
        except StopIteration:
            return None
        if self.batched and not isinstance(indices, Sized):
            indices = list(indices)
        order = Order(self.number, self.base_seed, self.key, self.position, indices)
        self.position += max(len(indices), 1) if self.batched else 1
        return order
