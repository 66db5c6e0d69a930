"""Finds the sizes of a byte source's images from their headers, and keeps them with the stored indexes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..system.faults import is_samples_fault
from ..transforms.decode.orientation import orientation_of
from ..transforms.decode.pillow_decode import open_image
from .formats.records import OpenedRecord, Records, open_record
from .formats.tar_members import TarMembers
from .storage.base import FileInfo
from .storage.byte_source import ByteSource, PackedSamples, Read, Rows, WholeFiles, digest
from .storage.index_store import Arrays, cached_scan

log = logging.getLogger("feedline")

_FORMAT_VERSION = 1
_HEAD_BYTES = 1 << 15
_ROWS_STORED_TOGETHER, _ROWS_READ_TOGETHER = 1 << 14, 256
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"


def image_sizes(source: ByteSource, *, exif_rotation: bool = False) -> NDArray[np.int64]:
    """Each image's height and width as it is decoded, in an (N, 2) array.

    An image that cannot be read has the size (0, 0), so that a loader's `on_error` can deal with it.
    """
    purpose = "image sizes", _FORMAT_VERSION, exif_rotation
    sizes = stored_measures(source, purpose, lambda rows: _measure(source, rows, exif_rotation)).astype(
        np.int64
    )
    if len(unknown := np.flatnonzero(sizes[:, 0] == 0)):
        first = source.name(int(unknown[0]))
        if len(unknown) == len(sizes):
            raise ValueError(f"no sample has an image whose size can be read, and the first is {first}")
        log.warning(
            "%d images cannot be read, and have the size (0, 0). The first is %s", len(unknown), first
        )
    return sizes


def stored_measures(
    source: ByteSource, purpose: tuple[object, ...], measure: Callable[[Rows], NDArray[Any]]
) -> NDArray[Any]:
    """A row of numbers for each sample, kept with the indexes. Zeros mean that a sample cannot be read."""

    def scan(rows: Rows) -> Arrays:
        return {"sizes": measure(rows)}

    parts = [measure(np.arange(0))]
    for rows, content, stamps in _parts(source):
        info = FileInfo(len(rows), digest(stamps).hex() if any(stamps) else "")
        stored = cached_scan((*purpose, content), source.place(int(rows[0])), info, partial(scan, rows))
        parts.append(stored["sizes"])
    values = np.concatenate(parts)
    # These are tried again, as a setting such as Pillow's limit on pixels may have changed.
    unknown = np.flatnonzero(values[:, 0] == 0)
    values[unknown] = measure(unknown)
    return values


def _parts(source: ByteSource) -> Iterator[tuple[Rows, object, list[bytes | None]]]:
    """The rows that are stored together, what tells them from others, and stamps that change with them."""
    if isinstance(source, PackedSamples):
        for start, end in pairwise(np.unique(source.bounds).tolist()):
            rows = np.arange(start, end)
            yield rows, digest(source._spans(rows).tobytes()), source.stamps(rows[:1])
        return
    for start in range(0, len(source), _ROWS_STORED_TOGETHER):
        rows = np.arange(start, min(start + _ROWS_STORED_TOGETHER, len(source)))
        yield rows, source.place(int(rows[-1])), source.stamps(rows)


def _measure(source: ByteSource, rows: Rows, exif_rotation: bool) -> NDArray[np.int32]:
    sizes = np.zeros((len(rows), 2), np.int32)
    # Other formats may keep their size at their end, and a PNG may keep its orientation there.
    told_by_head = (_JPEG,) if exif_rotation else (_JPEG, _PNG)
    for start in range(0, len(rows), _ROWS_READ_TOGETHER):
        chosen, left = rows[start : start + _ROWS_READ_TOGETHER], []
        heads = _read_heads(source, chosen)
        for at in range(len(chosen)):
            if heads and (size := _size_of(heads[at], exif_rotation, told_by_head)):
                sizes[start + at] = size
            else:
                left.append(at)
        for at, read in zip(left, source.read(chosen[left]) if left else (), strict=True):
            sizes[start + at] = _size_of(read, exif_rotation) or 0
    return sizes


def _size_of(read: Read, exif_rotation: bool, starts: tuple[bytes, ...] = (b"",)) -> tuple[int, int] | None:
    """The size in the header that `read` gives, if it is sound and begins with one of `starts`."""
    try:
        if not (data := bytes(read())).startswith(starts):
            return None
        width, height = open_image(data).size
    except Exception as error:  # Pillow raises many types.
        if not is_samples_fault(error):
            raise
        return None
    return (width, height) if exif_rotation and orientation_of(data) >= 5 else (height, width)


def _read_heads(source: ByteSource, rows: Rows) -> Sequence[Read] | None:
    """Start reading the first bytes of each image, if the source can."""
    if isinstance(source, TarMembers):
        return source.read_heads(rows, _HEAD_BYTES) if source.sizes[rows].all() else None
    if isinstance(source, Records):
        ranges = [(name, offset, 2 * _HEAD_BYTES) for name, offset, _ in source._ranges(rows)]
        reads = zip(ranges, source.storage.read_ranges(ranges), strict=True)
        return [partial(_head_of_record, partial(open_record, source.storage, *each)) for each in reads]
    if isinstance(source, WholeFiles):
        names = list(map(source.place, rows.tolist()))
        with suppress(OSError, ValueError):
            source.storage.require_ranges(names[0])
            return source.storage.read_ranges([(name, 0, _HEAD_BYTES) for name in names])
    return None


def _head_of_record(open_: Callable[[], OpenedRecord]) -> bytes | memoryview:
    header, extent, read_at = open_()
    return extent.read(read_at, header.size, header.size + _HEAD_BYTES)
