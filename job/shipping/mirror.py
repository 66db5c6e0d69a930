"""Shared memory that workers cannot map, as on another machine. They get a copy, which is kept current
and which they may not write to.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

import numpy as np

from ...protocol.memory import Bytes

_CARRIED_BYTES = 1 << 14
_ALWAYS_CHECKED_BYTES = 1 << 20
_WORK_PER_CHECK = 20


def carried(sizes: Sequence[int]) -> list[int]:
    """Which copies are small enough to be brought up to date by every order."""
    places, total = [], 0
    for place in sorted(range(len(sizes)), key=sizes.__getitem__):
        total += sizes[place]
        if total <= _CARRIED_BYTES:
            places.append(place)
    return places


class Mirror:
    """A worker's side. `copies` are what the job sees, and `expected` is a second mapping of them."""

    def __init__(self, copies: Sequence[Bytes] = (), expected: Sequence[Bytes] = ()) -> None:
        self._pairs = list(zip(copies, expected, strict=True))
        self._carried = carried([len(copy) for copy in copies])
        self._large_check_due = 0.0

    def update(self, values: Sequence[bytes]) -> None:
        for place, value in zip(self._carried, values, strict=True):
            for memory in self._pairs[place]:
                memory.data[:] = value

    def refuse_writes(self) -> None:
        if not self._pairs:
            return
        began = time.monotonic()
        check_large = began >= self._large_check_due
        for copy, expected in self._pairs:
            if (check_large or len(copy) <= _ALWAYS_CHECKED_BYTES) and any(_differences(copy, expected)):
                raise RuntimeError(
                    f"the dataset wrote to a value in shared memory ({len(copy):,} bytes), but these workers "
                    "have only a copy of it, so the trainer would never see the write: return the value with "
                    "the sample, or use a private pool (num_workers with no address) on Linux"
                )
        if check_large:
            self._large_check_due = began + (time.monotonic() - began) * _WORK_PER_CHECK


def _differences(first: Bytes, second: Bytes) -> Iterator[bool]:
    for start in range(0, len(first), _ALWAYS_CHECKED_BYTES):
        end = start + _ALWAYS_CHECKED_BYTES
        yield not np.array_equal(first[start:end], second[start:end])
