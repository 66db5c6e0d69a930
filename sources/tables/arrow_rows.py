"""The rows of Parquet and Arrow files, which are read a block of row groups at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...system.faults import is_samples_fault
from ..storage.base import Found
from ..storage.blocks import BLOCK_BYTES, BlockReads, Blocks, require_unchanged
from ..storage.byte_source import Rows, name_for, packed_bounds
from .arrow_cells import Cells, cells_of
from .arrow_files import GroupedFile, arrow
from .cells import Kind
from .rows import ReadRow, Row, TableRows

_Fault = tuple[int, int, str]  # The first of some rows that cannot be read, their number, and why.


class _Part(NamedTuple):
    """Some neighbouring groups of one file, and the wanted columns that it has."""

    file: GroupedFile
    groups: Sequence[int]
    columns: tuple[str, ...]


class _Opened(NamedTuple):
    columns: dict[str, Cells]  # They leave out the rows that cannot be read.
    faults: list[_Fault]


class _Picked(Sequence[Row]):
    """Some rows, which are held as columns."""

    def __init__(self, opened: _Opened, rows: list[int]) -> None:
        self.columns = {name: cells(rows) for name, cells in opened.columns.items()}
        self._count = len(rows)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: Any) -> Any:
        return {name: cells[at] for name, cells in self.columns.items()}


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
            faults: list[_Fault] = []
            batches = _batches(part._replace(columns=(column,)), faults)
            chunks = [getattr(batch[column], "storage", batch[column]) for batch in batches]
            if not faults and all(hasattr(chunk, "value_lengths") for chunk in chunks):
                return [length or 0 for chunk in chunks for length in chunk.value_lengths().to_pylist()]
        return super().lengths(column, block)

    def columns_in(self, reads: Sequence[ReadRow]) -> dict[str, list[Any]]:
        taken = reads.by_block() if isinstance(reads, BlockReads) else []
        blocks = [each.columns for each in taken if isinstance(each, _Picked)]
        if not isinstance(reads, BlockReads) or len(blocks) < len(taken):
            return {}
        joined = {name: list(chain.from_iterable([each[name] for each in blocks])) for name in self.kinds}
        return {name: list(map(cells.__getitem__, reads.ranks)) for name, cells in joined.items()}

    def _start(self, rows: Rows) -> Sequence[ReadRow]:
        if self._blocks:
            return self._blocks.read(rows, self._explained)
        return BlockReads(self._group_bounds, rows, partial(self._take_mapped, set()), self._explained)

    def _take_mapped(self, checked: set[str], group: int, rows: list[int]) -> Sequence[Row | Exception]:
        number = int(self._first_groups.searchsorted(group, "right")) - 1
        require_unchanged(self.storage, self.files[number], checked)
        part = _Part(self._grouped[number], (group - int(self._first_groups[number]),), self._held[number])
        return _pick(_open_mapped(part, tuple(self.kinds)), rows)


@lru_cache(maxsize=1024)
def _open_mapped(part: _Part, names: tuple[str, ...]) -> _Opened:
    faults: list[_Fault] = []
    return _Opened(_columns_of(list(_batches(part, faults)), names), faults)


class _ArrowBlocks(Blocks):
    """Blocks that have been decompressed. Each is an Arrow stream, its faults as JSON, and their size."""

    def __init__(
        self, name: str, bounds: NDArray[np.int64], parts: Sequence[_Part], names: tuple[str, ...]
    ) -> None:
        super().__init__(parts[0].file.storage, name, bounds)
        self._parts, self._names = parts, names

    def _file_of(self, number: int) -> str:
        return self._parts[number].file.name

    def _load(self, number: int) -> Iterator[Any]:
        part, faults = self._parts[number], list[_Fault]()
        batches, sink, stream = _batches(part, faults), _Buffers(), None
        for batch in _joined(list(batches)) if len(part.groups) > 1 else batches:
            stream = stream or arrow().ipc.new_stream(arrow().PythonFile(sink, "w"), batch.schema)
            stream.write_batch(batch)
            yield from sink
            sink.clear()
        noted = json.dumps(faults).encode()
        yield noted + len(noted).to_bytes(8, "little")

    def _open(self, data: memoryview) -> _Opened:
        end = len(data) - 8 - int.from_bytes(data[-8:], "little")
        batches = list(arrow().ipc.open_stream(arrow().py_buffer(data[:end]))) if end else []
        return _Opened(_columns_of(batches, self._names), json.loads(bytes(data[end:-8])))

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


def _batches(part: _Part, faults: list[_Fault]) -> Iterator[Any]:
    """A part's record batches. The rows that are left out, as they are damaged, are added to `faults`."""
    end, groups = 0, part.file.groups(part.groups, part.columns) if part.columns else []
    for group, batches in zip(part.groups, groups, strict=False):
        first, end = end, end + int(part.file.index["rows"][group])
        try:
            for whole in batches:
                batch = whole.select(part.columns)
                batch.validate()
                if first + batch.num_rows > end:
                    raise ValueError("it has too many rows")
                first += batch.num_rows
                yield batch
            if first < end:
                raise ValueError("it has too few rows")
        except (ValueError, OSError, arrow().ArrowException) as error:
            if getattr(error, "errno", None) or not is_samples_fault(error):
                raise
            faults.append((first, end - first, f"its row group, number {group}, is damaged: {error}".strip()))


def _joined(batches: list[Any]) -> list[Any]:
    """Small batches as one. It is only for speed, and not all dictionaries join."""
    if batches and sum(batch.get_total_buffer_size() for batch in batches) < 16 * BLOCK_BYTES:
        with suppress(arrow().ArrowException):
            return list(arrow().Table.from_batches(batches).combine_chunks().to_batches())
    return batches


def _columns_of(batches: list[Any], names: Iterable[str]) -> dict[str, Cells]:
    held = set(batches[0].schema.names if batches else ())
    return {name: cells_of([batch[name] for batch in batches if name in held]) for name in names}


def _pick(opened: _Opened, rows: list[int]) -> Sequence[Row | Exception]:
    if not opened.faults:
        try:
            return _Picked(opened, rows)
        except (ValueError, OverflowError):  # The bad rows are found below.
            pass
    return [_pick_one(opened, row) for row in rows]


def _pick_one(opened: _Opened, row: int) -> Row | Exception:
    if fault := next((text for first, count, text in opened.faults if 0 <= row - first < count), None):
        return ValueError(fault)
    left_out = sum(count for first, count, _ in opened.faults if first < row)
    try:
        picked: Row = _Picked(opened, [row - left_out])[0]
    except (ValueError, OverflowError) as error:
        return error
    return picked
