"""The shared memory that one trainer's batches are written into.

A slot goes round: free, with a worker, lent to the trainer, free. It is reused only after the
trainer's explicit release. Any doubt drops it instead, and the kernel frees it with its last mapping.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol import segments

_IDLE_S = 20.0
# Each costs the pool a descriptor. Past this many, a slot is given away and not reused.
_MAX_LENT = 64
_ids = itertools.count()


@dataclass
class Slot:
    id: int
    descriptor: int
    freed_at: float = 0.0


class Slots:
    def __init__(self, on_drop: Callable[[int], None]) -> None:
        self._on_drop = on_drop
        self._free: list[Slot] = []
        self._lent: dict[int, Slot] = {}
        self._closed = False

    def take(self) -> Slot:
        # The most recently used, so that slots beyond the working set go idle and are dropped.
        return self._free.pop() if self._free else Slot(next(_ids), segments.create("batch"))

    def put_back(self, slot: Slot) -> None:
        if self._closed or len(self._free) >= _MAX_LENT:
            self.drop(slot)
        else:
            slot.freed_at = time.monotonic()
            self._free.append(slot)

    def lend(self, slot: Slot) -> None:
        if len(self._lent) < _MAX_LENT:
            self._lent[slot.id] = slot
        else:
            self.drop(slot)

    def release(self, slot_id: int, *, reusable: bool) -> None:
        if slot := self._lent.pop(slot_id, None):
            (self.put_back if reusable else self.drop)(slot)

    def drop(self, slot: Slot) -> None:
        os.close(slot.descriptor)
        self._on_drop(slot.id)

    def expire(self) -> None:
        while self._free and time.monotonic() - self._free[0].freed_at > _IDLE_S:
            self.drop(self._free.pop(0))

    def close(self) -> None:
        self._closed = True
        for slot in [*self._free, *self._lent.values()]:
            self.drop(slot)
        self._free.clear()
        self._lent.clear()
