"""The images and labels in RecordIO files. A label lies in its record, so it is read with its image."""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..storage.base import Range, Storage
from ..storage.byte_source import PackedSamples, Read, Rows
from .recordio import Extent, Header, Label, MalformedRecord, ReadAt, find_record, plain_image

_HEAD_BYTES = 256  # One read of this size has the header, unless the record has dozens of labels.
_PROBES = 64
_MAX_NOTED_LABELS = 8192
_LONE_LABEL = struct.Struct("<fx")  # The pad byte gives it a size that no vector of labels has.


class OpenedRecord(NamedTuple):
    """A record whose header has been read, with a function that reads the rest."""

    header: Header
    extent: Extent
    read_at: ReadAt

    @property
    def has_image(self) -> bool:
        return self.header.size < self.extent.size


def open_record(storage: Storage, first: Range, read: Callable[[], bytes]) -> OpenedRecord:
    """Open the record at the start of the range `first`, which `read` gives. The rest is read on demand."""
    name, start, _ = first
    data = memoryview(read())

    def read_at(offset: int, size: int) -> bytes | memoryview:
        end = offset - start + size
        return data[offset - start : end] if end <= len(data) else storage.read_range(name, offset, size)

    extent = find_record(read_at, start)
    return OpenedRecord(extent.header(read_at), extent, read_at)


def open_heads(storage: Storage, locations: Sequence[tuple[str, int]]) -> list[Callable[[], OpenedRecord]]:
    """Start reading the headers of the records at these offsets of these files."""
    ranges = [(name, offset, _HEAD_BYTES) for name, offset in locations]
    reads = zip(ranges, storage.read_ranges(ranges), strict=True)
    return [partial(open_record, storage, *each) for each in reads]


@dataclass(frozen=True)
class LabelForm:
    """The type and shape that a dataset gives to its records' labels."""

    number: type[int] | type[float] = float  # The type of a label that is a single number.
    first_only: bool = False  # Whether a vector gives only its first value.
    shape: tuple[int, ...] | None = ()  # The shape of the labels seen so far, or None if they differ.

    @property
    def dtype(self) -> type[np.generic]:
        return np.float32 if self.shape else np.int64 if self.number is int else np.float64

    def convert(self, label: Label) -> Any:
        if isinstance(label, np.ndarray):
            if not self.first_only:
                return label
            label = float(label[0])
        if self.number is int and not (label.is_integer() and abs(label) < 2**63):
            raise MalformedRecord(f"its label, {label:g}, is not a whole number: pass label_type=float")
        return self.number(label)


@dataclass(frozen=True, eq=False)
class Records(PackedSamples):
    """The images in RecordIO files as a byte source, which can also give their labels."""

    form: LabelForm = LabelForm()
    # The raw labels of images that have just been read, by row, kept until `labels` is asked for them.
    _noted: dict[int, Label] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced()

    def read(self, rows: Rows) -> Sequence[Read]:
        self._forget_old_labels()
        reads = zip(rows.tolist(), self._ranges(rows), self._read(rows), strict=True)
        return [partial(self._image, *each) for each in reads]

    def place(self, row: int) -> str:
        return f"{self._file_of(row)}, the record at byte {self.offsets[row]}"

    def metadata_of(self, row: int) -> bytes:
        label = self._noted.get(row)
        if label is None:
            return b""
        return label.tobytes() if isinstance(label, np.ndarray) else _LONE_LABEL.pack(label)

    def restore_metadata(self, notes: Mapping[int, bytes]) -> None:
        self._forget_old_labels()
        for row, note in notes.items():
            is_lone = len(note) == _LONE_LABEL.size
            self._noted[row] = _LONE_LABEL.unpack(note)[0] if is_lone else np.frombuffer(note, "f4").copy()

    def labels(self, rows: Rows) -> list[Any]:
        """The labels of these rows. They cost no further read if the images have just been read."""
        noted = {row: self._noted.pop(row, None) for row in set(rows.tolist())}  # A sampler may repeat a row.
        labels = [copy.copy(noted[row]) for row in rows.tolist()]
        unknown = [at for at, label in enumerate(labels) if label is None]
        heads = dict(zip(unknown, self._heads(rows[unknown]), strict=True)) if unknown else {}
        converted = []
        for at, label in enumerate(labels):
            try:
                converted.append(self.form.convert(heads[at]().header.label if label is None else label))
            except MalformedRecord as error:
                raise self._damaged(rows[at], error) from None
        return converted

    def fitted(self, number: type[int] | type[float] | None, *, first_only: bool) -> Records:
        """A copy whose label form and size of first reads are fitted to a few evenly spread records.

        With `number=None`, single labels are ints if all those of the sampled records are whole.
        """
        rows = np.unique(np.linspace(0, len(self) - 1, _PROBES).astype(np.int64))
        probed, faults = [], []
        for row, head in zip(rows.tolist(), self._heads(rows), strict=True):
            try:
                probed.append(head())
            except MalformedRecord as error:
                faults.append(f"cannot read {self.name(row)}: {error}")
        # A few damaged records fail when they are read. If most do, the index is probably another file's.
        if len(faults) > len(probed):
            raise ValueError(f"{faults[0]}. Is it RecordIO of images, with its own .idx?")
        labels = [each.header.label for each in probed]
        shapes = {()} if first_only else set(map(np.shape, labels))
        if number is None:
            number = int if all(label.is_integer() for label in labels if isinstance(label, float)) else float
        # An .idx may name only some of the records, and the gaps between those are not worth reading.
        limit = 2 * max(each.extent.end - each.extent.parts[0][0] for each in probed) + _HEAD_BYTES
        is_sparse = sum(self.sizes[rows] > limit) > len(rows) // 4
        return replace(
            self,
            sizes=np.minimum(self.sizes, np.uint32(limit)) if is_sparse else self.sizes,
            form=LabelForm(number, first_only, shapes.pop() if len(shapes) == 1 else None),
        )

    def _forget_old_labels(self) -> None:
        if len(self._noted) > _MAX_NOTED_LABELS:
            self._noted.clear()

    def _heads(self, rows: Rows) -> list[Callable[[], OpenedRecord]]:
        return open_heads(self.storage, [each[:2] for each in self._ranges(rows)])

    def _image(self, row: int, first: Range, read: Callable[[], bytes]) -> bytes | memoryview:
        data = read()
        if plain := plain_image(data):
            self._noted[row], image = plain
            return image
        try:
            header, extent, read_at = open_record(self.storage, first, lambda: data)
            self._noted[row] = header.label
            return extent.read(read_at, header.size)
        except MalformedRecord as error:
            raise self._damaged(row, error) from None

    def _damaged(self, row: int, error: MalformedRecord) -> OSError:
        return OSError(f"cannot read {self.name(row)}: {error}")
