"""Decides where a dataset's blocks are kept: in shared memory, on disk, or in this process alone."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .block_memory import WINDOW_BLOCKS, Block, BlockMemory, room_for_blocks

Load = Callable[[int], Iterable[Any]]  # Reads the block with this number, as buffers that are to be joined.

_MAX_OPENED_BLOCKS = 1024


class BlockAccess:
    """What one process holds of the blocks called `name`, which have these numbers of rows."""

    def __init__(self, name: str, rows: NDArray[np.int64]) -> None:
        self.pid, self._name, self._rows, self._room = os.getpid(), name, rows, room_for_blocks()
        self.memory: BlockMemory | None = None
        with suppress(OSError):  # Without shared memory, each process reads blocks for itself.
            self.memory = BlockMemory(name, rows) if sys.platform == "linux" else None
        self._disks: list[BlockMemory | None] = []  # If threads race to open it, all use the first.
        self.own: dict[int, tuple[int, Any]] = {}  # Each opened block that could not be shared, and its size.
        self._shared: dict[int, tuple[int, Any]] = {}  # Each other opened block, and the serial of its data.

    @property
    def disk(self) -> BlockMemory | None:
        if not self._disks:
            try:
                self._disks.append(BlockMemory(self._name, self._rows, on_disk=True))
            except OSError:
                self._disks.append(None)
        return self._disks[0]

    def has(self, number: int) -> bool:
        return number in self.own or bool(self.memory and self._home_of(number).has(number))

    def opened(self, number: int, rows: int, load: Load, open_: Callable[[memoryview], Any]) -> Any:
        """What `open_` makes of a block, to serve that many rows from. It is valid until `release`."""
        if own := self.own.get(number):
            return own[1]
        data, serial = self._get(number, rows, load)
        if not serial:
            opened = open_(data)
            self._keep(number, 0 if isinstance(data.obj, mmap.mmap) else len(data), opened)
            return opened
        known = self._shared.get(number)
        if known is None or known[0] != serial:
            if len(self._shared) >= _MAX_OPENED_BLOCKS:
                self._shared.clear()
            known = self._shared[number] = serial, open_(data)
        return known[1]

    def release(self) -> None:
        """Let others evict the block that this thread has opened."""
        for each in (self.memory, *self._disks[:1]):
            if each:
                each.locks.release()

    def _home_of(self, number: int) -> BlockMemory:
        assert self.memory
        return (self.memory.moved.item(number) and self.disk) or self.memory

    def _get(self, number: int, rows: int, load: Load) -> Block:
        if self.memory is None:
            return _own(self._gathered(load(number)))
        if block := self._home_of(number).pinned(number, rows):
            return block
        with self.memory.loading(number) as is_my_turn:
            if block := self._home_of(number).pinned(number, rows):
                return block
            parts = self._gathered(load(number))
            if not is_my_turn:
                return _own(parts)
            # A block that comes back for a single row shows random access to more than the memory holds.
            is_random = rows == 1 and self.memory.was_wasted(number)
            if is_random or isinstance(parts[0], mmap.mmap):
                self.memory.moved[number] = True
                self._home_of(number).is_random[number] = is_random
            self._home_of(number).store(number, parts)
            return self._home_of(number).pinned(number, rows) or _own(parts)

    def _gathered(self, parts: Iterable[Any]) -> list[Any]:
        """A block's buffers or, if a window of such blocks would not fit in memory, one mapped file."""
        room = self._room // min(2 * len(self._rows), WINDOW_BLOCKS * 3 // 2)
        held, rest = [], iter(parts)
        for part in rest:
            held.append(part)
            if (room := room - len(part)) < 0:
                with tempfile.TemporaryFile() as file:
                    file.writelines(held)
                    held.clear()
                    file.writelines(rest)
                    file.flush()
                    return [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)]
        return held

    def _keep(self, number: int, size: int, opened: Any) -> None:
        """Keep a block that could not be shared, and as many of the latest others as there is room for."""
        latest = [(number, (size, opened)), *reversed(self.own.copy().items())][: 2 * WINDOW_BLOCKS]
        count = sum(total <= self._room for total in accumulate(size for _, (size, _) in latest))
        self.own = dict(reversed(latest[: count or 1]))


def _own(parts: Sequence[Any]) -> Block:
    return Block(memoryview(parts[0] if isinstance(parts[0], mmap.mmap) else b"".join(parts)), 0)
