"""Reads a table's rows for a loader: as dicts, or a column at a time straight into the batch."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...job.reader import Output, RowSelection
from ...system.faults import NotSamplesFault
from ..dict_reader import DictReader
from ..formats.fields import Encoded
from ..storage.byte_source import ByteSource, Read, Rows
from .cell_files import files_in
from .rows import Once, ReadRow, Row, TableRows

# What the default collation makes of a column of each flat kind: an array of this type, or else a list.
_DTYPES = {"int": np.int64, "float": np.float64, "number": np.float64, "bool": np.bool_}
FLAT_KINDS = (*_DTYPES, "text", "bytes")


class CollationError(TypeError, NotSamplesFault):
    """A sound row cannot be part of a batch, so `on_error` does not skip it."""


@dataclass(frozen=True, eq=False)
class RowDicts:
    """Starts reading rows as dicts, in which the cells of audio and video are `Encoded`."""

    table: TableRows
    media: Sequence[str]
    needed: str | None  # The one of those columns in which a null is an error.

    def through(self, source: ByteSource, rows: Rows) -> Sequence[ReadRow]:
        """`source` is the table's rows, or a cache of them."""
        if isinstance(source, TableRows):
            return self.of(source.start, rows)
        return self.of(lambda rows: [partial(_unpickled, read) for read in source.read(rows)], rows)

    def of(self, start: Callable[[Rows], Sequence[ReadRow]], rows: Rows) -> Sequence[ReadRow]:
        if not self.media:
            return start(rows)
        reads = list(map(Once, start(rows)))
        files = [files_in(self.table, column, rows, reads) for column in self.media]
        return [partial(self._dict_of, *each) for each in zip(rows.tolist(), reads, *files, strict=True)]

    def _dict_of(self, row: int, read: ReadRow, *files: Read) -> Row:
        cells = read()
        return cells | {
            column: Encoded(file, f"the {column!r} of {self.table.name(row)}")
            for column, file in zip(self.media, files, strict=True)
            if cells[column] is not None or column == self.needed
        }


def _unpickled(read: Read) -> Any:
    return pickle.loads(read())


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnReader(DictReader):
    """Reads a table of numbers and texts that has no transform. Its batches need no dict for each row."""

    table: TableRows

    has_loose_fields = False

    @property
    def field_names(self) -> Sequence[str]:
        return list(self.table.kinds)

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        selection = self.started(selection)
        columns = self.table.columns_in(selection.reads)
        if not columns:  # There is a cache, or a bad row, which this names.
            samples = self.samples(selection)
            columns = {name: [sample[name] for sample in samples] for name in self.table.kinds}
        return [self._collated(name, cells, selection.rows) for name, cells in columns.items()]

    def _collated(self, name: str, cells: list[Any], rows: Rows) -> Any:
        dtype = _DTYPES.get(self.table.kinds[name])
        if dtype is None:
            return cells
        try:
            if None not in cells:
                return np.array(cells, dtype)
            at = cells.index(None)
        except OverflowError:
            at = cells.index(max(cells))
        raise CollationError(
            f"{name!r} is {cells[at]} in {self.table.name(int(rows[at]))}, which a batch of {dtype.__name__} "
            "cannot hold: leave it out with columns=[...], or pass a transform or a collate function"
        )
