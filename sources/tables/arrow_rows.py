"""The rows of Parquet and Arrow files, which are read a block of row groups at a time."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...system.faults import is_samples_fault
from ..storage.base import Found
from ..storage.blocks import BLOCK_BYTES, Blocks, read_by_block, require_unchanged
from ..storage.byte_source import Rows, name_for, packed_bounds
from .arrow_files import GroupedFile, arrow
from .cells import Kind
from .rows import ReadRow, Row, TableRows

_Cells = Callable[[list[int]], list[Any]]  # Copies these rows' cells out of one column.


class _Part(NamedTuple):
    """Some neighbouring groups of one file, and the wanted columns that it has."""

    file: GroupedFile
    groups: Sequence[int]
    columns: tuple[str, ...]


class _Parsed(NamedTuple):
    """A part's sound groups as tables, and the first row, the length and the fault of each other."""

    tables: list[Any]
    faults: list[tuple[int, int, str]]


class _Opened(NamedTuple):
    columns: dict[str, _Cells]
    faults: list[tuple[int, int, str]]


class ArrowRows(TableRows):
    """Rows in Parquet or Arrow. They are mapped if every file allows it, or else read by the block."""

    def __init__(
        self,
        found: Found,
        files: Sequence[GroupedFile],
        held: Sequence[Iterable[str]],
        kinds: Mapping[str, Kind],
    ) -> None:
        super().__init__(found, [int(file.index["rows"].sum()) for file in files], kinds)
        self._grouped = files
        self._held = [tuple(name for name in names if name in kinds) for names in held]
        self._parts = [
            _Part(file, groups, columns)
            for file, columns in zip(files, self._held, strict=True)
            for groups in _merged(file.index["rows"].tolist(), file.index["sizes"].tolist())
        ]
        self.block_bounds = packed_bounds(
            [part.file.index["rows"][part.groups].sum() for part in self._parts]
        )
        self._blocks: _ArrowBlocks | None = None
        if all(file.is_mapped for file in files):
            self._group_bounds = packed_bounds(
                np.concatenate([file.index["rows"] for file in files]).tolist()
            )
            self._first_groups = packed_bounds([len(file.index["rows"]) for file in files])
        else:
            name = name_for(*found, sorted(kinds), self.block_bounds.tobytes())
            self._blocks = _ArrowBlocks(name, self.block_bounds, self._parts, tuple(kinds))

    def only(self, column: str) -> TableRows:
        found = Found(self.storage, self.files, self.infos)
        return ArrowRows(found, self._grouped, self._held, {column: self.kinds[column]})

    def lengths(self, column: str, block: int) -> list[int]:
        part = self._parts[block]
        if isinstance(self.kinds[column], list) and column in part.columns:
            tables, faults = _parse(part._replace(columns=(column,)))
            chunks = [getattr(chunk, "storage", chunk) for table in tables for chunk in table[column].chunks]
            if not faults and all(hasattr(chunk, "value_lengths") for chunk in chunks):
                return [length or 0 for chunk in chunks for length in chunk.value_lengths().to_pylist()]
        return super().lengths(column, block)

    def _start(self, rows: Rows) -> Sequence[ReadRow]:
        if self._blocks:
            return self._blocks.read(rows, self._explained)
        return read_by_block(self._group_bounds, rows, partial(self._take_mapped, set()), self._explained)

    def _take_mapped(self, checked: set[str], group: int, rows: list[int]) -> Sequence[Row | Exception]:
        number = int(self._first_groups.searchsorted(group, "right")) - 1
        require_unchanged(self.storage, self.files[number], checked)
        part = _Part(self._grouped[number], (group - int(self._first_groups[number]),), self._held[number])
        return _pick(_open_mapped(part, tuple(self.kinds)), rows)


@lru_cache(maxsize=1024)
def _open_mapped(part: _Part, names: tuple[str, ...]) -> _Opened:
    tables, faults = _parse(part)
    return _Opened(_columns_of(tables[0], names) if tables else {}, faults)


class _ArrowBlocks(Blocks):
    """Blocks that have been decompressed. Each is an Arrow stream, whose schema lists any damaged groups."""

    def __init__(
        self, name: str, bounds: NDArray[np.int64], parts: Sequence[_Part], names: tuple[str, ...]
    ) -> None:
        super().__init__(parts[0].file.storage, name, bounds)
        self._parts, self._names = parts, names

    def _file_of(self, number: int) -> str:
        return self._parts[number].file.name

    def _load(self, number: int) -> Sequence[Any]:
        tables, faults = _parse(self._parts[number])
        if len(tables) > 1 and sum(table.get_total_buffer_size() for table in tables) < 16 * BLOCK_BYTES:
            with suppress(arrow().ArrowException):  # It is only for speed, and not all dictionaries join.
                tables = [arrow().concat_tables(tables).combine_chunks()]
        schema = tables[0].schema if tables else arrow().schema([])
        sink, noted = _Buffers(), schema.with_metadata({"faults": json.dumps(faults)})
        with arrow().ipc.new_stream(arrow().PythonFile(sink, "w"), noted) as stream:
            for table in tables:
                stream.write_table(table)
        return sink

    def _open(self, data: memoryview) -> _Opened:
        table = arrow().ipc.open_stream(arrow().py_buffer(data)).read_all()
        return _Opened(_columns_of(table, self._names), json.loads(table.schema.metadata[b"faults"]))

    def _pick(self, opened: _Opened, rows: list[int]) -> Sequence[Row | Exception]:
        return _pick(opened, rows)


class _Buffers(list[Any]):
    """A file that keeps the buffers that are written to it, and so copies none."""

    closed = False
    write = list.append

    def close(self) -> None:
        return


def _merged(rows: list[int], sizes: list[int]) -> list[list[int]]:
    """The groups of each block. Small groups are joined, and no block can be less than a whole group."""
    blocks: list[list[int]] = []
    room = 0
    for group in (group for group, count in enumerate(rows) if count):
        if sizes[group] > room or not blocks:
            blocks.append([])
            room = BLOCK_BYTES
        blocks[-1].append(group)
        room -= sizes[group]
    return blocks


def _parse(part: _Part) -> _Parsed:
    parsed, first = _Parsed([], []), 0
    for group, read in zip(part.groups, part.file.groups(part.groups, part.columns), strict=True):
        count = int(part.file.index["rows"][group])
        try:
            table = read().select(part.columns)
            table.validate()
            if part.columns and table.num_rows != count:
                raise ValueError(f"it has {table.num_rows} rows, and should have {count}")
            is_batch = isinstance(table, arrow().RecordBatch)
            parsed.tables.append(arrow().Table.from_batches([table]) if is_batch else table)
        except (ValueError, OSError, arrow().ArrowException) as error:
            if getattr(error, "errno", None) or not is_samples_fault(error):
                raise
            parsed.faults.append(
                (first, count, f"its row group, number {group}, is damaged: {error}".strip())
            )
        first += count
    return parsed


def _pick(opened: _Opened, rows: list[int]) -> Sequence[Row | Exception]:
    if not opened.faults:
        try:
            return _dicts(opened.columns, rows)
        except (ValueError, OverflowError):  # The bad rows are found below.
            pass
    return [_pick_one(opened, row) for row in rows]


def _pick_one(opened: _Opened, row: int) -> Row | Exception:
    if fault := next((text for first, count, text in opened.faults if 0 <= row - first < count), None):
        return ValueError(fault)
    left_out = sum(count for first, count, _ in opened.faults if first < row)
    try:
        return _dicts(opened.columns, [row - left_out])[0]
    except (ValueError, OverflowError) as error:
        return error


def _dicts(columns: dict[str, _Cells], rows: list[int]) -> list[Row]:
    dicts: list[Row] = [{} for _ in rows]
    for name, cells in columns.items():
        for row, cell in zip(dicts, cells(rows), strict=True):
            row[name] = cell
    return dicts


def _columns_of(table: Any, names: Iterable[str]) -> dict[str, _Cells]:
    held = set(table.column_names)
    return {name: _cells_of(table[name]) if name in held else _nulls for name in names}


def _cells_of(column: Any) -> _Cells:
    """Most of a text table's time would go on pyarrow's scalars, so plain text is taken from its buffers."""
    width: Any = {"string": "i", "large_string": "q"}.get(str(column.type))
    if width and column.num_chunks == 1 and not column.null_count and not column.chunk(0).offset:
        _, offsets, text = column.chunk(0).buffers()
        size = (len(column) + 1) * struct.calcsize(width)
        return partial(_texts, memoryview(offsets)[:size].cast("B").cast(width), memoryview(text or b""))
    return partial(_values, column)


def _texts(offsets: Any, text: memoryview, rows: list[int]) -> list[Any]:
    return [str(text[offsets[row] : offsets[row + 1]], "utf-8") for row in rows]


def _values(column: Any, rows: list[int]) -> list[Any]:
    is_run = len(rows) > 1 and rows == list(range(rows[0], rows[0] + len(rows)))
    return column.slice(rows[0], len(rows)).to_pylist() if is_run else [column[row].as_py() for row in rows]


def _nulls(rows: list[int]) -> list[Any]:
    return [None] * len(rows)
