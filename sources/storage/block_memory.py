"""The shared memory in which a machine keeps the blocks of one dataset that it has lately read.

It is anonymous, so only its user's processes can open it, and it goes with the last of them. Blocks that do
not fit go to a second one, which is a deleted file on disk.

Layout: a table with one column for each block, and then the blocks. Locks on ranges of bytes protect them,
and the kernel releases those of a process that is killed. A reader shares the lock on a block's bytes, and a
writer holds it alone. Byte 0 is locked while room is found for a block, and byte `1 + n` while block `n` is
being read from its file.
"""

from __future__ import annotations

import logging
import mmap
import os
import shutil
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
_BEAT_S = 0.25  # A process notes the time this often while it reads a block, however long that takes.
_LOAD_PATIENCE_S, _COPY_PATIENCE_S = 5.0, 2.0  # After such a silence, a lock's holder is taken to be frozen.
_TABLE_ROWS = 8

# A block is kept while it is among the latest so many blocks, or the latest so many bytes. One that has rows
# left to serve is kept longer, since a worker that lags may yet ask for them.
_KEPT_IF_USED_UP, _KEPT_IF_IN_USE = (12, 64 << 20), (24, 512 << 20)
# A block that has served less than this share of its rows is a sign of random access, where any block may be
# the next. Such blocks may fill a part of the machine's memory, which a process's datasets divide.
_BARELY_USED, _SHARE_FOR_RANDOM_ACCESS = 1 / 16, 1 / 8

_opened: dict[bool, weakref.WeakSet[BlockMemory]] = {on_disk: weakref.WeakSet() for on_disk in (False, True)}


def room_for_blocks() -> int:
    """The most memory that one dataset's blocks may take. Pages are taken only as they are written."""
    return usable_memory() // 4


def room_on_disk() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free // 2


class Block(NamedTuple):
    data: memoryview
    serial: int  # It differs each time that the block is stored. It is 0 if the data is this process's own.


class Locks:
    """One thread's locks on the memory. They belong to a descriptor, so each thread opens its own."""

    def __init__(self, descriptor: int) -> None:
        import fcntl  # Windows has none.

        self._fcntl = fcntl
        self.descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def share(self, start: int, size: int) -> bool:
        return self._set(self._fcntl.F_RDLCK, start, size)

    def hold(self, start: int, size: int, patience_s: float) -> bool:
        began = time.monotonic()
        while not self._set(self._fcntl.F_WRLCK, start, size):
            if (waited_s := time.monotonic() - began) > patience_s:
                return False
            time.sleep(min(0.0002 + waited_s / 16, 0.02))
        return True

    def release(self, start: int = 0, size: int = 0) -> None:
        """Release these bytes, or by default all."""
        self._set(self._fcntl.F_UNLCK, start, size)

    def _set(self, kind: int, start: int, size: int) -> bool:
        try:
            self._fcntl.fcntl(self.descriptor, self._fcntl.F_OFD_SETLK, _LOCK.pack(kind, 0, start, size, 0))
        except BlockingIOError:
            return False
        return True


class BlockMemory:
    """One process's access to the blocks called `name`, which have these numbers of rows."""

    def __init__(self, name: str, rows: NDArray[np.int64], *, on_disk: bool = False) -> None:
        self._rows, self._start, self._on_disk = rows, align(_TABLE_ROWS * rows.nbytes), on_disk
        name = f"blocks{_LAYOUT_VERSION}-{name}"
        if on_disk:
            self._handle = caches.find_or_create(
                f"disk-{name}", lambda: self._start + room_on_disk(), on_disk=True
            )
        else:
            self._handle = caches.find_or_create(name, lambda: self._start + room_for_blocks())
        os.posix_fallocate(self._handle.descriptor, 0, self._start)  # A full disk would be a bus error.
        self._thread = threading.local()
        self.locks.release()  # This fails at once on a system that has no such locks.
        self._memory = memoryview(mmap.mmap(self._handle.descriptor, 0))
        table = np.frombuffer(self._memory, np.int64, _TABLE_ROWS * len(rows)).reshape(_TABLE_ROWS, -1)
        # A block has a size once it has been given room, and a serial once it has been written there.
        self._offsets, self._sizes, self._serials, self._used_ns, self._served, self._beat_ns = table[:-2]
        # Whether each block belongs on disk, and whether it is known to be read at random.
        self.moved, self.is_random = table[-2:]
        _opened[on_disk].add(self)

    @property
    def locks(self) -> Locks:
        """This thread's locks."""
        locks: Locks = getattr(self._thread, "locks", None) or Locks(self._handle.descriptor)
        self._thread.locks = locks
        return locks

    def has(self, number: int) -> bool:
        return bool(self._serials[number])

    def was_wasted(self, number: int) -> bool:
        """Whether a block that is now absent was evicted when it had barely been used."""
        return bool(0 < self._served[number] < self._rows[number] * _BARELY_USED)

    def pinned(self, number: int, rows: int) -> Block | None:
        """The block, to serve that many rows from. Its data stays as it is until `locks` are released."""
        serial, offset, size = (
            self._serials.item(number),
            self._offsets.item(number),
            self._sizes.item(number),
        )
        if not serial or not size or not self.locks.share(offset, size):
            return None
        if self._serials.item(number) != serial:
            self.locks.release(offset, size)
            return None
        # These two only guide eviction, so a count that is lost in a race does no harm.
        self._used_ns[number], self._served[number] = time.monotonic_ns(), self._served.item(number) + rows
        return Block(self._memory[offset : offset + size].toreadonly(), serial)

    @contextmanager
    def loading(self, number: int) -> Iterator[bool]:
        """Be the only one to read a block from its file. It yields False if another is, and is frozen."""
        while not self.locks.hold(1 + number, 1, _BEAT_S):
            if time.monotonic_ns() - self._beat_ns.item(number) > _LOAD_PATIENCE_S * 1e9:
                yield False
                return
        self._beat_ns[number], done = time.monotonic_ns(), threading.Event()

        def beat() -> None:
            while not done.wait(_BEAT_S):
                self._beat_ns[number] = time.monotonic_ns()

        heart = threading.Thread(target=beat, name="feedline-blocks", daemon=True)
        try:
            heart.start()
            yield True
        finally:
            done.set()
            self.locks.release(1 + number, 1)
        heart.join()

    def store(self, number: int, parts: Sequence[Any]) -> None:
        """Write a block, if there is room, and leave it pinned."""
        size = sum(map(len, parts))
        offset = self._reserve(number, size)
        if offset is None:
            return
        try:  # A write reports a shortage of room, where a store to the mapping would be a bus error.
            with open(self.locks.descriptor, "wb", closefd=False) as file:
                file.seek(offset)
                file.writelines(parts)
        except OSError:
            return
        self.locks.share(offset, size)
        self._serials[number] = time.monotonic_ns()

    def _reserve(self, number: int, size: int) -> int | None:
        """Find and lock room for a block, and evict the blocks that lie there."""
        if self._start + size > len(self._memory):
            _warn_of_large_blocks()
            return None
        if not self.locks.hold(0, 1, _COPY_PATIENCE_S):
            return None
        try:
            self._serials[number] = self._sizes[number] = 0  # A writer that was killed may have left a size.
            for patience_s in (0, 0, 0, _COPY_PATIENCE_S):
                offset = self._first_fit(size)
                there = np.flatnonzero(
                    (self._offsets < offset + size) & (self._offsets + self._sizes > offset)
                )
                if self.locks.hold(offset, size, patience_s):
                    self._serials[there] = self._sizes[there] = 0
                    self._offsets[number], self._sizes[number] = offset, size
                    self._used_ns[number], self._served[number] = time.monotonic_ns(), 0
                    return offset
                self._used_ns[there] = time.monotonic_ns()  # One is in use, so the next fit spares them.
            return None
        finally:
            self.locks.release(0, 1)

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

        room = len(self._memory) if self._on_disk else usable_memory() * _SHARE_FOR_RANDOM_ACCESS
        for_random_access = room / len(_opened[self._on_disk])
        is_kept = is_among(*_KEPT_IF_USED_UP) | (share < 1) & is_among(*_KEPT_IF_IN_USE)
        is_random = (share < _BARELY_USED) | (self.is_random[held] > 0)
        return np.extract(is_kept | is_random & is_among(0, for_random_access), held)


@cache
def _warn_of_large_blocks() -> None:
    log.warning(
        "A shuffle needs %d row groups or compressed files at once. These fit neither in memory nor in %s, "
        "so they are read many times. Set TMPDIR to a larger disk, or write a smaller row_group_size.",
        WINDOW_BLOCKS,
        tempfile.gettempdir(),
    )
