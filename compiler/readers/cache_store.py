"""A cache's memory: written once, never evicted, and read without a lock by any number of processes.

Under a shuffle each sample is wanted once an epoch, so evicting one to admit another gains nothing.

Layout: the count of bytes used, a table with one offset for each slot, and then records. A record is
published only when it is whole, and never changes, so a kill at any moment costs only its space.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import threading
from typing import NamedTuple

from ...protocol.memory import align
from ...system import caches, shared_memory
from ...transforms.decode.memory import usable_memory

LAYOUT_VERSION = 1  # Part of a cache's name, as other releases may run on the machine.

_OFFSET = struct.Struct("<Q")
_HEADER = struct.Struct("<16sQQIII")  # Key, row, the sizes of the data and the note, height and width.
_BYTES_PER_SLOT = 256  # Keeps the table to 3% of a cache that is small for its dataset.
_DEFAULT_SHARE_OF_MEMORY = 0.25
_REFUSALS_WHEN_FULL = 8


class Entry(NamedTuple):
    """One cached image, encoded or decoded, with its source's note on it."""

    data: bytes | memoryview
    note: bytes
    height: int = 0  # This and the width are 0 for encoded data.
    width: int = 0


class CacheStore:
    """One process's access to a cache's shared memory."""

    def __init__(self, name: str, rows: int, size: int | None) -> None:
        self._hold = caches.find_or_create(name, lambda: _default_size() if size is None else size)
        self._descriptor = self._hold.descriptor
        self._size = shared_memory.size_of(self._descriptor)
        self._slots = min(rows, self._size // _BYTES_PER_SLOT)
        self._first_record = align(_OFFSET.size * (1 + self._slots))
        mapped = mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ) if self._slots else b""
        self._memory = memoryview(mapped)
        self._writing = threading.Lock()
        self._refusals = 0 if self._slots else _REFUSALS_WHEN_FULL

    def get(self, row: int, key: bytes) -> Entry | None:
        if offset := self._record_in(row):
            found_key, _, size, note_size, height, width = _HEADER.unpack_from(self._memory, offset)
            if found_key == key:
                rest = self._memory[offset + _HEADER.size :]
                return Entry(rest[:size], bytes(rest[size : size + note_size]), height, width)
        return None

    def has_room_for(self, row: int) -> bool:
        """Whether the row may still be stored. Ask this before paying to decode a whole image."""
        if self._refusals >= _REFUSALS_WHEN_FULL:
            return False
        offset = self._record_in(row)
        return not offset or _HEADER.unpack_from(self._memory, offset)[1] == row

    def put(self, row: int, key: bytes, entry: Entry) -> None:
        if self.get(row, key):  # Another rank was quicker.
            return
        data, note, height, width = entry
        pieces = [_HEADER.pack(key, row, len(data), len(note), height, width), data, note]
        size = sum(map(len, pieces))
        offset = None
        with contextlib.suppress(OSError):  # The machine is short of memory.
            offset = self._reserve(size)
            if offset and os.pwritev(self._descriptor, pieces, offset) == size:
                os.pwrite(self._descriptor, _OFFSET.pack(offset), self._slot_at(row))
        self._refusals = 0 if offset else self._refusals + 1

    def _slot_at(self, row: int) -> int:
        return _OFFSET.size * (1 + row % self._slots)

    def _record_in(self, row: int) -> int:
        """The offset of the row's record, or 0. A half-written offset finds no record with the right key."""
        offset: int = _OFFSET.unpack_from(self._memory, self._slot_at(row))[0] if self._slots else 0
        return offset if offset + _HEADER.size <= self._size else 0

    def _reserve(self, size: int) -> int | None:
        with self._writing, caches.locked(self._descriptor) as has_lock:
            offset: int = _OFFSET.unpack_from(self._memory)[0] or self._first_record
            if not has_lock or offset + size > self._size:
                return None
            os.pwrite(self._descriptor, _OFFSET.pack(align(offset + size)), 0)
            return offset


def _default_size() -> int:
    return int(usable_memory() * _DEFAULT_SHARE_OF_MEMORY)
