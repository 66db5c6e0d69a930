"""Where the tokens of one file lie, and how that is found for a flat file, from its header if it has one."""

from __future__ import annotations

import io
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..storage.base import Storage

Int64s = NDArray[np.int64]

_HEAD_BYTES = 1 << 14  # More than the longest header that NumPy itself reads.
_LFS_POINTER = b"version https://git-lfs"
# llm.c's header is 256 int32 values, of which the first are a magic number, a version and the token count.
_LLM_C_START, _LLM_C_BYTES = struct.Struct("<3i"), 1024
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_MAGICS = tuple(struct.pack("<i", magic) for magic, _ in _LLM_C_DTYPES)


class Layout(NamedTuple):
    """A file's tokens, which follow one another from the end of its header to the end of the file."""

    dtype: np.dtype[Any]
    header_bytes: int
    starts: Int64s  # The number of tokens before each document, and then the number of all.


def flat_layout(storage: Storage, name: str, size: int, dtype: np.dtype[Any] | None) -> Layout:
    """The layout of a file with no index. Its content decides, as some `.npy` files have no header."""
    head = storage.read_range(name, 0, min(size, _HEAD_BYTES)) if size else b""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, header_bytes, count = _numpy_header(name, head)
    elif head.startswith(_LLM_C_MAGICS):
        dtype, header_bytes, count = _llm_c_header(name, head)
    elif head.startswith(_LFS_POINTER):
        raise ValueError(f"{name} only points to a file in Git LFS: fetch that with `git lfs pull`")
    elif dtype is None:
        raise ValueError(
            f"{name} has no header and no .idx beside it, so the type of its tokens is unknown: pass the "
            'dtype that it was written with, such as dtype="uint16" for nanoGPT\'s, or put its .idx back'
        )
    elif size % dtype.itemsize:
        raise ValueError(
            f"{name} has {size:,} bytes, which is not a whole number of {dtype.name} tokens: "
            "it is cut short, or has another dtype"
        )
    else:
        header_bytes, count = 0, size // dtype.itemsize
    require_size(name, size, header_bytes + count * dtype.itemsize, "its header")
    return Layout(dtype, header_bytes, np.array([0, count], np.int64))


def require_size(name: str, size: int, expected: int, witness: str) -> None:
    if size != expected:
        cause = "it is cut short" if size < expected else "it has grown"
        raise ValueError(
            f"{name} has {size:,} bytes, but {witness} describes {expected:,}: "
            f"{cause}, or the two do not belong together"
        )


def _numpy_header(name: str, head: bytes) -> tuple[np.dtype[Any], int, int]:
    file, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    except Exception as error:  # Python's own parser reads the header, and raises many types.
        raise ValueError(f"the NumPy header of {name} is damaged or cut short: {error}") from None
    if dtype.kind not in "iu" or len(shape) != 1:
        raise ValueError(
            f"{name} holds {dtype.name} of shape {shape}, and not a 1-D array of integers. "
            'If its rows are documents, give Packed numpy.load(path, mmap_mode="r") itself'
        )
    return dtype, file.tell(), shape[0]


def _llm_c_header(name: str, head: bytes) -> tuple[np.dtype[Any], int, int]:
    if len(head) < _LLM_C_BYTES:
        raise ValueError(f"{name} is cut short within its llm.c header")
    magic, version, count = _LLM_C_START.unpack_from(head)
    if (magic, version) not in _LLM_C_DTYPES:
        raise ValueError(f"{name} has version {version} of llm.c's header {magic}, which is unknown")
    return np.dtype(_LLM_C_DTYPES[magic, version]), _LLM_C_BYTES, count
