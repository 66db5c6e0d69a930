"""Reads the samples of indexed tar shards: the images as a byte source, and any other fields with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..paths import PathTable
from ..storage.base import FileChangedError
from ..storage.byte_source import PackedSamples, Read, Rows, digest
from ..storage.redaction import redacted
from .fields import AUDIO, SAMPLE_KEY, VIDEO, Encoded, Field
from .tar import BLOCK, header_crc

_MAX_GAP_BYTES = 1 << 16  # Reading past this much between two members costs less than another request.


@dataclass(frozen=True, eq=False)
class TarMembers(PackedSamples):
    """The images in tar shards. Each read includes the member's header, to check it against the index."""

    marks: NDArray[np.uint32]  # The CRC of each member's header.
    names: PathTable

    def read(self, rows: Rows) -> Sequence[Read]:
        return self.read_heads(rows, 2**32)

    def read_heads(self, rows: Rows, size: int) -> Sequence[Read]:
        """Like `read`, but for at most the first `size` bytes of each image."""
        ranges = [(file, offset, min(whole, BLOCK + size)) for file, offset, whole in self._ranges(rows)]
        begun = self.blocks.read(rows) if self.blocks else self.storage.read_ranges(ranges)
        reads = zip(ranges, self.marks[rows].tolist(), begun, strict=True)
        return [partial(_read_member, file, size, mark, read) for (file, _, size), mark, read in reads]

    def place(self, row: int) -> str:
        return f"{self._file_of(row)}, the member {self.names[row]}"

    def select(self, rows: Rows) -> TarMembers:
        """The members in `rows`, which must be in ascending order."""
        bounds, names = np.searchsorted(rows, self.bounds), self.names.select(rows)
        offsets, sizes, marks = self.offsets[rows], self.sizes[rows], self.marks[rows]
        return replace(self, bounds=bounds, offsets=offsets, sizes=sizes, marks=marks, names=names)


def _read_member(file: str, size: int, mark: int, read: Read) -> memoryview:
    return _content(file, size, mark, memoryview(read()))


def _content(file: str, size: int, mark: int, data: memoryview) -> memoryview:
    """What follows the header of the member with which `data` begins."""
    if len(data) < size or header_crc(data) != mark:
        raise FileChangedError(redacted(file))
    return data[BLOCK:size]


class _Member(NamedTuple):
    offset: int  # Of its header.
    size: int  # With its header. It is 0 if the sample has no such member.
    mark: int
    name: str | None  # The field's, or None for the image.


def _runs_of(members: list[_Member]) -> list[list[_Member]]:
    """Group the members that lie together, and so can share one read."""
    runs: list[list[_Member]] = []
    for member in sorted((each for each in members if each.size), key=lambda each: each.offset):
        if not runs or member.offset - runs[-1][-1].offset - runs[-1][-1].size > _MAX_GAP_BYTES:
            runs.append([])
        runs[-1].append(member)
    return runs


def _joined(members: list[_Member]) -> list[_Member]:
    """The members as a block holds them, which is end to end."""
    offsets = accumulate((each.size for each in members), initial=0)
    return [each._replace(offset=at) for each, at in zip(members, offsets, strict=False)]


@dataclass(eq=False)
class _SampleRead:
    """The reads of one sample. It keeps the fields' bytes, but not the image's, which may be large."""

    file: str
    runs: list[tuple[list[_Member], Read]]
    _kept: dict[str, bytes] | None = None

    def image(self) -> memoryview | None:
        contents: dict[str | None, memoryview] = {}
        for run, read in self.runs:
            data = memoryview(read())
            for offset, size, mark, name in run:
                if size:
                    contents[name] = _content(self.file, size, mark, data[offset - run[0].offset :])
        self._kept = {name: bytes(data) for name, data in contents.items() if name is not None}
        return contents.get(None)

    def fields(self) -> dict[str, bytes]:
        if self._kept is None:
            self.image()
        return self._kept or {}


@dataclass(frozen=True, eq=False)
class TarSamples(TarMembers):
    """The images in tar shards, each read together with its sample's other fields. `names` are samples' keys.

    If no sample has an image, each reads as empty, so that its fields are still cached and read ahead.
    """

    fields: tuple[Field, ...]
    member_names: tuple[str, ...]
    members: NDArray[np.int64]  # For each sample and each of those names: an offset, a size and a CRC.
    has_images: bool
    # By row, what `read_fields` may take in place of a read of its own.
    _begun: WeakValueDictionary[int, _SampleRead] = field(default_factory=WeakValueDictionary, init=False)
    _cached: dict[int, bytes] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced()

    def read(self, rows: Rows) -> Sequence[Read]:
        begun = list(zip(rows.tolist(), self._start(rows), strict=True))
        self._begun.update(begun)
        return [partial(self._image, *each) for each in begun]

    def read_fields(self, rows: Rows) -> list[Callable[[], dict[str, Any]]]:
        """Start reading these samples' fields, which costs nothing straight after `read`."""
        reads = {row: self._raw_fields(row) for row in set(rows.tolist())}
        return [partial(self._decoded, row, reads[row]) for row in rows.tolist()]

    def place(self, row: int) -> str:
        return f"{self._file_of(row)}, the sample {self.names[row]}"

    def select(self, rows: Rows) -> TarMembers:
        return TarMembers.select(replace(self, members=self.members[rows]), rows)

    def stamps(self, rows: Rows) -> list[bytes | None]:
        """A cache keeps the fields too, so their places are part of the key."""
        places = zip(super().stamps(rows), self.members[rows].tolist(), strict=True)
        return [stamp and digest(stamp, self.member_names, members) for stamp, members in places]

    def metadata_of(self, row: int) -> bytes:
        return msgspec.msgpack.encode(self._raw_fields(row)())

    def restore_metadata(self, notes: Mapping[int, bytes]) -> None:
        self._cached.update(notes)

    def _spans(self, rows: Rows) -> NDArray[np.int64]:
        return np.concatenate([super()._spans(rows), self.members[rows][..., :2]], axis=1)

    def _start(self, rows: Rows) -> list[_SampleRead]:
        samples, ranges = [], []
        columns = self._ranges(rows), self.marks[rows].tolist(), self.members[rows].tolist()
        for (file, *image), mark, others in zip(*columns, strict=True):
            places = zip([[*image, mark], *others], [None, *self.member_names], strict=True)
            members = [_Member._make([*place, name]) for place, name in places]
            runs = [_joined(members)] if self.blocks else _runs_of(members)
            ranges += [(file, run[0].offset, run[-1].offset + run[-1].size - run[0].offset) for run in runs]
            samples.append((file, runs))
        reads = iter(self.blocks.read(rows) if self.blocks else self.storage.read_ranges(ranges))
        return [_SampleRead(file, [(run, next(reads)) for run in runs]) for file, runs in samples]

    def _image(self, row: int, sample: _SampleRead) -> bytes | memoryview:
        image = sample.image()
        if image is None and self.has_images:
            raise ValueError(f"{self.name(row)} has no image")
        return image or b""

    def _raw_fields(self, row: int) -> Callable[[], dict[str, bytes]]:
        if (note := self._cached.pop(row, None)) is not None:
            return partial(msgspec.msgpack.decode, note)
        return (self._begun.get(row) or self._start(np.array([row]))[0]).fields

    def _decoded(self, row: int, read: Callable[[], dict[str, bytes]]) -> dict[str, Any]:
        raw = read()
        return {each.key: self._value(row, each, raw) for each in self.fields}

    def _value(self, row: int, wanted: Field, raw: dict[str, bytes]) -> Any:
        if wanted.names == (SAMPLE_KEY,):
            return self.names[row]
        name = next((name for name in wanted.names if name in raw), None)
        if name is None:
            raise ValueError(f"{self.name(row)} has no field {';'.join(wanted.names)!r}")
        if wanted.kind in (AUDIO, VIDEO):
            return Encoded(partial(bytes, raw[name]), f"the field {name!r} of {self.name(row)}")
        try:
            return wanted.decode(raw[name])
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Each decoder has its own types.
            fault = f"cannot decode the field {name!r} of {self.name(row)} as {wanted.kind}"
            raise OSError(f"{fault}: {error}") from error
