"""Reusable memory for batches. Faulting in fresh pages would cost as much as a batch's last step."""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

from ...protocol.memory import Bytes, aligned_empty

_WORTHWHILE_BYTES = 1 << 20
_MAX_SPARES = 4


class Recycler:
    """Hands out a block again once the last view of it is gone. Any thread may use it."""

    def __init__(self) -> None:
        self._spares: deque[Bytes] = deque(maxlen=_MAX_SPARES)  # Finalizers add to it at any moment.

    def allocate(self, size: int) -> Bytes:
        if size < _WORTHWHILE_BYTES:
            return aligned_empty(size)
        try:
            block = self._spares.pop()
        except IndexError:
            block = aligned_empty(size)
        if not size <= len(block) <= size + size // 4:
            block = aligned_empty(size)
        owner = _Owner(block[:size])
        weakref.finalize(owner, _give_back, weakref.ref(self), block).atexit = False
        return np.asarray(owner)


class _Owner:
    """The base of all arrays in one block, whose collection shows that the block is free.

    An array cannot serve, as NumPy skips a base that is itself a view.
    """

    def __init__(self, memory: Bytes) -> None:
        self._memory = memory
        self.__array_interface__ = memory.__array_interface__


def _give_back(recycler: weakref.ref[Recycler], block: Bytes) -> None:
    if alive := recycler():
        alive._spares.append(block)
