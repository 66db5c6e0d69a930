"""The one interface to a dataset's encoded samples, wherever and however they are stored."""

from __future__ import annotations

import hashlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from ..paths import PathTable
from .base import FileInfo, LocalStorage, Storage
from .blocks import PackedBlocks, even_blocks
from .redaction import redacted

Rows = NDArray[np.int64]  # Never negative.
Read = Callable[[], bytes | memoryview]

_BLOCK_ROWS = 256  # A block has at least this many samples, unless they are huge or its file has fewer.
_GAP_BYTES, _GAP_SAMPLES = 16 << 10, 4  # A gap up to either size is read, to save a request.


class ByteSource(ABC):
    """A numbered sequence of samples' bytes, of any kind of data. The cache and read-ahead work with any."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Rows) -> Sequence[Read]:
        """Start reading these samples, all at once, and return without waiting.

        Calling a result waits for that sample's bytes, or raises that sample's own error. It may be called
        again, and from any thread.
        """

    @abstractmethod
    def place(self, row: int) -> str:
        """Where the sample is stored. This includes any secret in its URL, so use `name` in messages."""

    def name(self, row: int) -> str:
        """Where the sample is stored, with secrets removed."""
        return redacted(self.place(row))

    @abstractmethod
    def stamps(self, rows: Rows) -> list[bytes | None]:
        """A 16-byte key for each sample, equal in every process, that changes with its location or its file.

        A key is None if the file is missing or its storage has no versions. The storage is asked once for
        each distinct file, and for all at once.
        """

    @property
    def is_remote(self) -> bool:
        """Whether a read waits long enough to be worth starting a batch ahead."""
        return not isinstance(getattr(self, "storage", None), LocalStorage | None)

    def metadata_of(self, row: int) -> bytes:
        """Anything else that was just read with this sample, such as its label, for a cache to keep too."""
        return b""

    def restore_metadata(self, notes: Mapping[int, bytes]) -> None:  # noqa: B027  Most sources make no notes.
        """Take back what `metadata_of` gave for these rows, which a cache is serving in place of a read."""


def stamps_at(storage: Storage, files: Sequence[str], offsets: Sequence[int]) -> list[bytes | None]:
    distinct = list(dict.fromkeys(files))
    found = dict(zip(distinct, storage.look_up(distinct), strict=True))
    return [
        digest(file, offset, *info) if (info := found[file]) and info.version else None
        for file, offset in zip(files, offsets, strict=True)
    ]


def digest(*values: object) -> bytes:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).digest()


def name_for(storage: Storage, files: Sequence[str], infos: Sequence[FileInfo], *more: object) -> str:
    """A name that is equal for datasets of the same files. Files with no version are like no others."""
    unique = "" if all(info.version for info in infos) else secrets.token_hex(16)
    return digest(storage.identity, files, infos, unique, *more).hex()


@dataclass(frozen=True, eq=False)
class WholeFiles(ByteSource):
    """A byte source with one file for each sample."""

    paths: PathTable
    storage: Storage = LocalStorage()  # noqa: RUF009  It has no state.

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, rows: Rows) -> Sequence[Read]:
        return self.storage.read_files(self._names(rows))

    def place(self, row: int) -> str:
        return self.paths[row]

    def stamps(self, rows: Rows) -> list[bytes | None]:
        return stamps_at(self.storage, self._names(rows), [0] * len(rows))

    def _names(self, rows: Rows) -> list[str]:
        return list(map(self.place, rows.tolist()))


def packed_bounds(counts: Sequence[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *counts], dtype=np.int64)


@dataclass(frozen=True, eq=False)
class PackedSamples(ByteSource):
    """A byte source with many samples in each of a few files."""

    storage: Storage
    files: tuple[str, ...]
    bounds: NDArray[np.int64]  # Each file's first row, and then the number of rows.
    offsets: NDArray[np.int64]
    sizes: NDArray[np.uint32]  # The size of the first read at each offset.
    blocks: PackedBlocks | None = field(default=None, kw_only=True)  # If set, reads are served from these.

    def __len__(self) -> int:
        return len(self.offsets)

    def stamps(self, rows: Rows) -> list[bytes | None]:
        return stamps_at(self.storage, self._files_of(rows), self.offsets[rows].tolist())

    def in_blocks(self, infos: Sequence[FileInfo]) -> Self:
        """The same samples, read by the block. `infos` are those of the files."""
        bounds = self.block_bounds()
        layout = hashlib.sha256(bounds.tobytes())
        for start, stop in pairwise(bounds):
            layout.update(self._spans(np.arange(start, stop)).tobytes())
        name = name_for(self.storage, self.files, infos, layout.digest())
        blocks = PackedBlocks(self.storage, name, bounds, self._files_of(bounds[:-1]), self._read_block)
        return replace(self, blocks=blocks)

    def block_bounds(self) -> NDArray[np.int64]:
        """Each block's first row, and then the number of rows. No block has rows of two files."""
        starts = [first + self._block_starts(number) for number, first in enumerate(self.bounds[:-1])]
        return np.concatenate([*starts, self.bounds[-1:]])

    def _block_starts(self, number: int) -> NDArray[np.int64]:
        """Where blocks start among the samples of the file with this number."""
        spans = self._spans(np.arange(self.bounds[number], self.bounds[number + 1]))
        return even_blocks(len(spans), int(spans[..., 1].sum()), _BLOCK_ROWS)

    def _spans(self, rows: Rows) -> NDArray[np.int64]:
        """For each row, the offset and the size of each of its parts. A block holds a row's parts joined."""
        return np.stack([self.offsets[rows], self.sizes[rows]], axis=-1)[:, None]

    def _read(self, rows: Rows) -> Sequence[Callable[[], bytes]]:
        """Start reading each row's range of its file."""
        return self.blocks.read(rows) if self.blocks else self.storage.read_ranges(self._ranges(rows))

    def _read_block(self, rows: Rows) -> Iterable[bytes | memoryview]:
        """Read all the parts of a block's rows, in order."""
        spans = self._spans(rows)
        gap = max(_GAP_BYTES, _GAP_SAMPLES * int(spans[..., 1].sum()) // len(rows))
        return self.storage.read_together(self._file_of(rows[0]), spans.reshape(-1, 2).tolist(), gap)

    def _reduced(self) -> tuple[Any, ...]:
        """A `__reduce__` for subclasses, which leaves out the fields that are no arguments."""
        arguments = (getattr(self, each.name) for each in fields(self) if each.init and not each.kw_only)
        return type(self), tuple(arguments), {"blocks": self.blocks}

    def _files_of(self, rows: Rows) -> list[str]:
        return [self.files[number - 1] for number in np.searchsorted(self.bounds, rows, "right").tolist()]

    def _file_of(self, row: int) -> str:
        return self._files_of(np.array([row]))[0]

    def _ranges(self, rows: Rows) -> list[tuple[str, int, int]]:
        columns = self._files_of(rows), self.offsets[rows].tolist(), self.sizes[rows].tolist()
        return list(zip(*columns, strict=True))
