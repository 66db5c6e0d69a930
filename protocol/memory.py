"""Batch memory seen as NumPy bytes: aligned allocations, and mappings of shared segments."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from . import segments
from .limits import check_batch

ALIGNMENT = 64

Bytes = npt.NDArray[np.uint8]
Allocate = Callable[[int], Bytes]


def address_of(array: npt.NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def align(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def aligned_empty(size: int) -> Bytes:
    spacious = np.empty(size + ALIGNMENT, np.uint8)
    start = -address_of(spacious) % ALIGNMENT
    return spacious[start : start + size]


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    library.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return library


class Mapping:
    """A whole segment, mapped until the last array over it is gone: `np.asarray(mapping)`.

    Python's own mmap would keep a descriptor open for each batch that a trainer holds.
    """

    def __init__(self, descriptor: int, *, copy_on_write: bool = False) -> None:
        self.size = segments.size_of(descriptor)
        # One call that maps every page is far cheaper than a fault for each.
        flags = mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        address = libc().mmap(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise MemoryError(f"cannot map {self.size:,} bytes: {os.strerror(ctypes.get_errno())}")
        self.address: int = address
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (address, False),
        }
        weakref.finalize(self, libc().munmap, address, self.size).atexit = False


class Arena:
    """Lays one batch out in a slot, growing the slot as needed."""

    def __init__(self, descriptor: int, mapping: Mapping | None) -> None:
        self._descriptor = descriptor
        # Arrays handed out before a growth lie in an older mapping of the same pages.
        self._mappings = [mapping] if mapping else []
        self._used = 0

    @property
    def mapping(self) -> Mapping | None:
        return self._mappings[-1] if self._mappings else None

    def reserve(self, size: int) -> tuple[int, Bytes]:
        """The offset and the memory of `size` more bytes."""
        start = align(self._used)
        check_batch(start + size)
        end = self._used = start + size
        if not self._mappings or self._mappings[-1].size < end:
            held = segments.size_of(self._descriptor)
            if held < end:
                segments.grow(self._descriptor, max(end, held + held // 4))
            self._mappings.append(Mapping(self._descriptor))
        return start, np.asarray(self._mappings[-1])[start:end]

    def rewind(self) -> None:
        """Begin the batch again. Whatever was reserved so far will be overwritten."""
        self._used = 0

    def offset_of(self, data: Bytes) -> int | None:
        address = address_of(data)
        for mapping in self._mappings:
            if 0 <= address - mapping.address < mapping.size:
                return address - mapping.address
        return None
