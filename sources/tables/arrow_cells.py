"""Copies cells out of Arrow's arrays, as Python values.

Most of a table's time would go on pyarrow's scalars, so the usual types are taken from their buffers.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

Cells = Callable[[list[int]], list[Any]]  # Copies these rows, which ascend, out of one column.

# Python's code for each type of number, and for the offsets of each type whose cells vary in length.
_NUMBERS = {
    **{f"int{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{f"uint{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    "float": "f",
    "double": "d",
}
_OFFSETS = {
    **dict.fromkeys(["string", "binary", "list"], "i"),
    **dict.fromkeys(["large_string", "large_binary", "large_list"], "q"),
}


def cells_of(pieces: Sequence[Any]) -> Cells:
    """The cells of a column that these arrays make. If there are none, every cell is None."""
    if len(pieces) < 2:
        return _cells_in(pieces[0]) if pieces else lambda rows: [None] * len(rows)
    return partial(_across, [0, *accumulate(map(len, pieces))], list(map(_cells_in, pieces)))


def _across(bounds: list[int], pieces: list[Cells], rows: list[int]) -> list[Any]:
    cells: list[Any] = []
    while (start := len(cells)) < len(rows):
        piece = bisect_right(bounds, rows[start]) - 1
        first, stop = bounds[piece], bisect_left(rows, bounds[piece + 1], start)
        cells += pieces[piece]([row - first for row in rows[start:stop]])
    return cells


def _cells_in(array: Any) -> Cells:
    if numbers := _numbers_in(array):
        return lambda rows: [numbers[row] for row in rows]
    name = str(array.type).partition("<")[0]
    if name == "struct" and array.type.num_fields and not array.null_count:
        keys, fields = [each.name for each in array.type], list(map(_cells_in, array.flatten()))
        return partial(_structs, keys, fields)
    if name not in _OFFSETS or array.null_count or not len(array):
        return partial(_by_pyarrow, array)
    ends = _view(array, _OFFSETS[name], len(array) + 1)
    if name.endswith("list"):
        if items := _numbers_in(array.values):
            return lambda rows: [items[ends[row] : ends[row + 1]].tolist() for row in rows]
        return partial(_by_pyarrow, array)
    data = memoryview(array.buffers()[2] or b"")
    if name.endswith("binary"):
        return lambda rows: [bytes(data[ends[row] : ends[row + 1]]) for row in rows]
    return lambda rows: [str(data[ends[row] : ends[row + 1]], "utf-8") for row in rows]


def _structs(keys: list[str], fields: list[Cells], rows: list[int]) -> list[Any]:
    columns = [cells(rows) for cells in fields]
    return [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]


def _numbers_in(array: Any) -> Any:
    code = _NUMBERS.get(str(array.type))
    return _view(array, code, len(array)) if code and len(array) and not array.null_count else None


def _view(array: Any, code: Any, count: int) -> Any:
    size = struct.calcsize(code)
    return memoryview(array.buffers()[1]).cast("B")[array.offset * size :][: count * size].cast(code)


def _by_pyarrow(array: Any, rows: list[int]) -> list[Any]:
    is_run = len(rows) > 1 and rows == list(range(rows[0], rows[0] + len(rows)))
    return array.slice(rows[0], len(rows)).to_pylist() if is_run else [array[row].as_py() for row in rows]
