"""The interface through which a table's rows are read, whatever their format."""

from __future__ import annotations

import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.base import Found
from ..storage.byte_source import ByteSource, Read, Rows, digest, packed_bounds, stamps_at
from .cells import Kind, decode_fields, decoder_for

Row = dict[str, Any]
ReadRow = Callable[[], Row]

_ROWS_AT_ONCE = 256


class Once:
    """A read that is made only once. `functools.cache` would take longer to set up than the read does."""

    def __init__(self, read: ReadRow) -> None:
        self._read = read
        self._row: Row | None = None

    def __call__(self) -> Row:
        if self._row is None:
            self._row = self._read()
        return self._row


class TableRows(ByteSource):
    """The rows of a table's files, with the wanted columns. As bytes, for a cache, a row is its pickle."""

    block_bounds: NDArray[np.int64]  # Each block's first row, and then the number of rows.
    media: dict[str, str]  # The kind of each column that the files show to be audio or video.

    def __init__(self, found: Found, counts: Sequence[int], kinds: Mapping[str, Kind]) -> None:
        self.storage, self.files, self.infos = found
        self.bounds = packed_bounds(counts)
        self._choose(kinds)

    def _choose(self, kinds: Mapping[str, Kind]) -> None:
        self.kinds = dict(kinds)
        self._decoders = {name: decode for name, kind in kinds.items() if (decode := decoder_for(kind))}

    @abstractmethod
    def only(self, column: str) -> TableRows:
        """The same rows with just this column."""

    @abstractmethod
    def _start(self, rows: Rows) -> Sequence[ReadRow]:
        """Like `start`, but cells are left as they are stored."""

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def start(self, rows: Rows) -> Sequence[ReadRow]:
        """Start reading these rows. Calling a result waits for that row, or raises an error that names it."""
        reads = self._start(rows)
        if not self._decoders:
            return reads
        return [partial(self._decoded, *each) for each in zip(rows.tolist(), reads, strict=True)]

    def columns_in(self, reads: Sequence[ReadRow]) -> dict[str, list[Any]]:
        """Each column's cells in what `start` gave. It is empty if they must be read row by row."""
        return {}

    def _decoded(self, row: int, read: ReadRow) -> Row:
        cells = read()
        try:
            return decode_fields(self._decoders, cells)
        except (ValueError, OverflowError) as error:
            raise self._explained(row, error) from None

    def _explained(self, row: int, error: Exception) -> Exception:
        """An error in a row's data, with the row's name. The storage's own errors stay as they are."""
        if isinstance(error, ValueError | OverflowError):
            return OSError(f"cannot read {self.name(row)}: {error}")
        return error

    def in_order(self, start: int, stop: int) -> Iterator[Row]:
        """These rows, read many at a time. Each batch's reads are begun one batch ahead."""
        ahead: Sequence[ReadRow] = []
        for first in range(start, stop + _ROWS_AT_ONCE, _ROWS_AT_ONCE):
            due, ahead = ahead, self.start(np.arange(first, min(first + _ROWS_AT_ONCE, stop)))
            for read in due:
                yield read()

    def lengths(self, column: str, block: int) -> list[int]:
        """The length of each of one block's cells, or 0 for a null."""
        start, stop = self.block_bounds[block : block + 2].tolist()
        lengths: list[int] = []
        for cell in (row[column] for row in self.in_order(start, stop)):
            if not isinstance(cell, list | str | bytes | None):
                raise TypeError(
                    f"{column!r} has no length in {self.name(start + len(lengths))}: it is {cell!r}"
                )
            lengths.append(len(cell or ()))
        return lengths

    def read(self, rows: Rows) -> Sequence[Read]:
        return [partial(_pickled, read) for read in self.start(rows)]

    def locate(self, row: int) -> tuple[int, int]:
        """The number of the row's file, and the row's number in that file."""
        number = int(self.bounds.searchsorted(row, "right")) - 1
        return number, row - int(self.bounds[number])

    def place(self, row: int) -> str:
        number, row_in_file = self.locate(row)
        return f"{self.files[number]}, row {row_in_file}"

    def stamps(self, rows: Rows) -> list[bytes | None]:
        numbers = self.bounds.searchsorted(rows, "right") - 1
        stamps = stamps_at(
            self.storage, [self.files[each] for each in numbers], (rows - self.bounds[numbers]).tolist()
        )
        columns = ascii(self.kinds)  # A cache may be shared with a table of other columns.
        return [stamp and digest(stamp, columns) for stamp in stamps]


def _pickled(read: ReadRow) -> bytes:
    return pickle.dumps(read())
