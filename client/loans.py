"""A pool's shared memory, borrowed for as long as any view of the batch in it lives."""

from __future__ import annotations

import os
import weakref
from queue import SimpleQueue

import numpy as np

from ..protocol import messages as m
from ..protocol import segments
from ..protocol.memory import Bytes, Mapping, aligned_empty

# A trainer that keeps more batches than this gets copies, so that the pool's descriptors are bounded.
MAX_KEPT = 32

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class Loans:
    def __init__(self) -> None:
        # Filled by finalizers, on any thread and at any moment, which a SimpleQueue allows.
        self.releases: SimpleQueue[m.Release] = SimpleQueue()
        self.kept: weakref.WeakSet[Loan] = weakref.WeakSet()
        self._mappings: dict[int, Mapping] = {}

    def borrow(self, slot: int, descriptor: int, size: int) -> Loan:
        mapping = self._mappings.get(slot)
        if mapping is None or mapping.size < segments.size_of(descriptor):
            mapping = self._mappings[slot] = Mapping(descriptor)
        return Loan(self, slot, mapping, size)

    def forget(self, slot: int) -> None:
        self._mappings.pop(slot, None)

    def close(self) -> None:
        self._mappings.clear()


class Loan:
    """The base of every array and tensor in one batch, so it is collected after the last of them."""

    def __init__(self, loans: Loans, slot: int, mapping: Mapping, size: int) -> None:
        self._loans = loans
        self._mapping = mapping
        weakref.finalize(self, _release, loans.releases, slot, _forks).atexit = False
        self.__array_interface__ = {**mapping.__array_interface__, "shape": (size,)}

    def memory(self) -> Bytes:
        borrowed: Bytes = np.asarray(self)
        if len(self._loans.kept) < MAX_KEPT:
            self._loans.kept.add(self)
            return borrowed
        copy = aligned_empty(len(borrowed))
        copy[:] = borrowed
        return copy


def _release(releases: SimpleQueue[m.Release], slot: int, forks_when_lent: int) -> None:
    # A child forked meanwhile may still hold a view.
    releases.put(m.Release(slot, reusable=forks_when_lent == _forks))
