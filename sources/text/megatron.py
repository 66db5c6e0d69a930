"""Reads and writes the `.idx` of Megatron's indexed files, whose `.bin` holds nothing but tokens.

After its header, an index has each sequence's length (int32), each sequence's byte offset (int64), and each
document's first sequence followed by the number of sequences (int64). A multimodal one ends with a byte for
each sequence. Most documents are one sequence, but one that was split into sentences is several.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..storage.base import FileChangedError, Storage
from .layout import Int64s, Layout

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype, sequences, and entries in the list of documents.
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats.
_ENTRIES_AT_ONCE = 1 << 20


def indexed_layout(storage: Storage, name: str, size: int) -> Layout:
    """The layout of the `.bin` that the index `name` describes."""
    head = storage.read_range(name, 0, _HEADER.size) if size else b""
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise ValueError(f"{name} is not an index in Megatron's mmap format, which begins with MMIDIDX")
    if len(head) < _HEADER.size:
        raise ValueError(f"{name} is cut short within its header")
    _, version, code, sequences, entries = _HEADER.unpack(head)
    if version != _VERSION:
        raise ValueError(f"{name} has version {version} of Megatron's format, and only {_VERSION} is known")
    if code not in _DTYPES:
        raise ValueError(f"{name} has the dtype code {code}, which is none of Megatron's integer types")
    offsets_at = _HEADER.size + 4 * sequences
    documents_at = offsets_at + 8 * sequences
    if size - documents_at - 8 * entries not in (0, sequences):
        raise ValueError(
            f"{name} has {size:,} bytes, but its header describes {documents_at + 8 * entries:,}: "
            "it is cut short or damaged, or is not Megatron's"
        )

    def column(offset: int, dtype: str, count: int) -> Iterator[tuple[slice, NDArray[Any]]]:
        width = np.dtype(dtype).itemsize
        for first in range(0, count, _ENTRIES_AT_ONCE):
            part = slice(first, min(first + _ENTRIES_AT_ONCE, count))
            data = storage.read_range(name, offset + first * width, (part.stop - first) * width)
            if len(data) != (part.stop - first) * width:
                raise FileChangedError(name)
            yield part, np.frombuffer(data, dtype)

    dtype, starts = np.dtype(_DTYPES[code]), np.zeros(sequences + 1, np.int64)
    columns = column(_HEADER.size, "<i4", sequences), column(offsets_at, "<i8", sequences)
    for (part, lengths), (_, offsets) in zip(*columns, strict=True):
        starts[1:][part] = starts[part.start] + np.cumsum(lengths, dtype=np.int64)
        if (is_wrong := (lengths < 0) | (offsets != starts[part] * dtype.itemsize)).any():
            raise ValueError(
                f"{name} is damaged: its lengths and offsets disagree at sequence "
                f"{part.start + is_wrong.argmax()}"
            )
    if entries <= 1:  # Its writer ended no document, so each sequence is taken for one.
        return Layout(dtype, 0, starts)

    documents, last = np.full(entries + 1, starts[-1]), 0
    for part, firsts in column(documents_at, "<i8", entries):
        if (np.diff(firsts, prepend=last) < 0).any() or firsts.max() > sequences:
            raise ValueError(f"{name} is damaged: its documents are out of order, or name missing sequences")
        documents[part], last = starts[firsts], firsts[-1]
    if documents[0]:
        raise ValueError(f"{name} is damaged: its first document does not begin with its first sequence")
    # Sequences after the last document's end make one more, so that no token is lost.
    return Layout(dtype, 0, documents if last < sequences else documents[:-1])


def write_index(file: BinaryIO, dtype: np.dtype[Any], lengths: list[Int64s]) -> None:
    """Write the index of documents with these lengths, which come in parts. An empty one has no sequence."""
    code = next(code for code, name in _DTYPES.items() if np.dtype(name) == dtype)
    sequences = sum(int(np.count_nonzero(part)) for part in lengths)
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, sequences, sum(map(len, lengths)) + 1))
    for part in lengths:
        file.write(part[part > 0].astype("<i4").tobytes())
    tokens = 0
    for part in lengths:
        starts = tokens + np.cumsum(part) - part
        file.write((starts[part > 0] * dtype.itemsize).astype("<i8").tobytes())
        tokens += int(part.sum())
    file.write(bytes(8))
    sequences = 0
    for part in lengths:
        file.write((sequences + np.cumsum(part > 0)).astype("<i8").tobytes())
        sequences += int(np.count_nonzero(part))
