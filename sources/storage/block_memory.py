"""The shared memory in which a machine keeps the blocks of one dataset that it has lately read.

It is anonymous, so only its user's processes can open it, and it goes with the last of them.

Layout: a table with one column for each block, and then the blocks. Locks on ranges of bytes protect them,
and the kernel releases those of a process that is killed. A reader shares the lock on a block's bytes, and a
writer holds it alone. Byte 0 is locked while room is found for a block, and byte `1 + n` while block `n` is
being read from its file.
"""

from __future__ import annotations

import logging
import mmap
import os
import struct
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...protocol.memory import ALIGNMENT, align
from ...system import caches
from ...transforms.decode.memory import usable_memory

log = logging.getLogger("feedline")

WINDOW_BLOCKS = 8  # A shuffle draws from this many blocks at a time.

_LAYOUT_VERSION = 1  # Part of the memory's name, as other releases may run on the machine.
_LOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`.
_LOAD_PATIENCE_S, _COPY_PATIENCE_S = 60.0, 2.0  # After this long, a lock's holder is taken to be frozen.

# A block is kept while it is among the latest so many blocks, or the latest so many bytes. One that has rows
# left to serve is kept longer, since a worker that lags may yet ask for them.
_KEPT_IF_USED_UP, _KEPT_IF_IN_USE = (12, 64 << 20), (24, 512 << 20)
# A block that has served less than this share of its rows is a sign of random access, where any block may be
# the next. Such blocks may fill a part of the machine's memory, which a process's datasets divide.
_BARELY_USED, _SHARE_FOR_RANDOM_ACCESS = 1 / 16, 1 / 8

Load = Callable[[], Sequence[Any]]  # Reads a block, as buffers that are to be joined.

_opened: weakref.WeakSet[BlockMemory] = weakref.WeakSet()


def room_for_blocks() -> int:
    """The most memory that one dataset's blocks may take. Pages are taken only as they are written."""
    return usable_memory() // 4


class Block(NamedTuple):
    data: memoryview
    serial: int  # It differs each time that the block is stored. It is 0 if the data is this process's own.


class Locks:
    """One thread's locks on the memory. They belong to a descriptor, so each thread opens its own."""

    def __init__(self, descriptor: int) -> None:
        import fcntl  # Windows has none.

        self._fcntl = fcntl
        self.descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)

    def __enter__(self) -> Locks:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.release(0, 0)  # Closing is not enough if a fork has a copy of the descriptor.
        finally:
            os.close(self.descriptor)

    def share(self, start: int, size: int) -> bool:
        return self._set(self._fcntl.F_RDLCK, start, size)

    def hold(self, start: int, size: int, patience_s: float) -> bool:
        began = time.monotonic()
        while not self._set(self._fcntl.F_WRLCK, start, size):
            if (waited_s := time.monotonic() - began) > patience_s:
                return False
            time.sleep(min(0.0002 + waited_s / 16, 0.02))
        return True

    def release(self, start: int, size: int) -> None:
        self._set(self._fcntl.F_UNLCK, start, size)

    def _set(self, kind: int, start: int, size: int) -> bool:
        try:
            self._fcntl.fcntl(self.descriptor, self._fcntl.F_OFD_SETLK, _LOCK.pack(kind, 0, start, size, 0))
        except BlockingIOError:
            return False
        return True


class BlockMemory:
    """One process's access to the blocks called `name`, which have these numbers of rows."""

    def __init__(self, name: str, rows: NDArray[np.int64]) -> None:
        self._rows, self._start = rows, align(5 * rows.nbytes)
        self._handle = caches.find_or_create(
            f"blocks{_LAYOUT_VERSION}-{name}", lambda: self._start + room_for_blocks()
        )
        with self.locks() as locks:  # This fails at once on a system that has no such locks.
            locks.share(0, 1)
        self._memory = memoryview(mmap.mmap(self._handle.descriptor, 0))
        table = np.frombuffer(self._memory, np.int64, 5 * len(rows)).reshape(5, -1)
        # A block has a size once it has been given room, and a serial once it has been written there.
        self._offsets, self._sizes, self._serials, self._used_ns, self._served = table
        _opened.add(self)

    def locks(self) -> Locks:
        return Locks(self._handle.descriptor)

    def has(self, number: int) -> bool:
        return bool(self._serials[number])

    def get(self, locks: Locks, number: int, rows: int, load: Load) -> Block:
        """Get a block to serve that many rows from. Its data stays as it is until `locks` are released."""
        block = self._pinned(locks, number)
        if block is None:
            if not locks.hold(1 + number, 1, _LOAD_PATIENCE_S):
                return own_block(load())
            block = self._pinned(locks, number) or self._store(locks, number, load())
            locks.release(1 + number, 1)
        # These two only guide eviction, so a count that is lost in a race does no harm.
        self._used_ns[number] = time.monotonic_ns()
        self._served[number] += rows
        return block

    def _pinned(self, locks: Locks, number: int) -> Block | None:
        serial = int(self._serials[number])
        offset, size = int(self._offsets[number]), int(self._sizes[number])
        if not serial or not size or not locks.share(offset, size):
            return None
        if self._serials[number] != serial:
            locks.release(offset, size)
            return None
        return Block(self._memory[offset : offset + size].toreadonly(), serial)

    def _store(self, locks: Locks, number: int, parts: Sequence[Any]) -> Block:
        size = sum(memoryview(part).nbytes for part in parts)
        offset = self._reserve(locks, number, size)
        if offset is None:
            return own_block(parts)
        try:  # A write reports a shortage of memory, where a store to the mapping would be a bus error.
            with open(locks.descriptor, "wb", closefd=False) as file:
                file.seek(offset)
                file.writelines(parts)
        except OSError:
            return own_block(parts)
        locks.share(offset, size)
        serial = self._serials[number] = time.monotonic_ns()
        return Block(self._memory[offset : offset + size].toreadonly(), serial)

    def _reserve(self, locks: Locks, number: int, size: int) -> int | None:
        """Find and lock room for a block, and evict the blocks that lie there."""
        if self._start + size > len(self._memory):
            _warn_of_large_blocks()
            return None
        if not locks.hold(0, 1, _COPY_PATIENCE_S):
            return None
        try:
            self._serials[number] = self._sizes[number] = 0  # A writer that was killed may have left a size.
            offset = self._first_fit(size)
            if not locks.hold(offset, size, _COPY_PATIENCE_S):
                return None
            evicted = np.flatnonzero((self._offsets < offset + size) & (self._offsets + self._sizes > offset))
            self._serials[evicted] = self._sizes[evicted] = 0
            self._offsets[number], self._sizes[number] = offset, size
            self._used_ns[number], self._served[number] = time.monotonic_ns(), 0
            return offset
        finally:
            locks.release(0, 1)

    def _first_fit(self, size: int) -> int:
        """The lowest offset that spares the blocks worth keeping, or else as many of the latest as it can."""
        kept = self._worth_keeping()
        while True:
            in_order = kept[np.argsort(self._offsets[kept])]
            starts = np.append(self._start, self._offsets[in_order] + self._sizes[in_order])
            starts += -starts % ALIGNMENT
            ends = np.append(self._offsets[in_order], len(self._memory))
            if len(fits := np.flatnonzero(ends - starts >= size)):
                return int(starts[fits[0]])
            kept, lost = kept[: len(kept) * 7 // 8], kept[-1]
            if len(kept) < WINDOW_BLOCKS - 1 and self._served[lost] < self._rows[lost]:
                _warn_of_large_blocks()

    def _worth_keeping(self) -> NDArray[np.intp]:
        """The blocks that may well be asked for again, the latest first."""
        held = np.flatnonzero(self._sizes)
        held = held[np.argsort(-self._used_ns[held])]
        share, bytes_so_far = self._served[held] / self._rows[held], np.cumsum(self._sizes[held])

        def is_among(count: int, size: float) -> NDArray[np.bool_]:
            return (np.arange(len(held)) < count) | (bytes_so_far <= size)

        for_random_access = usable_memory() * _SHARE_FOR_RANDOM_ACCESS / len(_opened)
        is_kept = is_among(*_KEPT_IF_USED_UP) | (share < 1) & is_among(*_KEPT_IF_IN_USE)
        return held[is_kept | (share < _BARELY_USED) & is_among(0, for_random_access)]


@cache
def _warn_of_large_blocks() -> None:
    log.warning(
        "A shuffle needs %d row groups or compressed files in memory at once, and these do not fit in %d MB, "
        "so they are read many times. Choose fewer columns, or write a smaller row_group_size.",
        WINDOW_BLOCKS,
        room_for_blocks() >> 20,
    )


def own_block(parts: Sequence[Any]) -> Block:
    return Block(memoryview(b"".join(parts)), 0)
