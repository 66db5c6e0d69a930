"""Cells that are encoded files. Such a cell is the bytes, a path, or Hugging Face's struct of one or both."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache, partial

from ..storage.base import LocalStorage
from ..storage.byte_source import Read, Rows
from ..storage.locations import locate, scheme_of
from .rows import ReadRow, TableRows


def files_in(table: TableRows, column: str, rows: Rows, reads: Sequence[ReadRow]) -> list[Read]:
    """Read one column's files. Once the first is asked for, any that the cells name are all read together."""
    begun = cache(lambda: list(map(partial(_begin, table, column), rows.tolist(), reads)))
    return [partial(_result, begun, at) for at in range(len(rows))]


def _begin(table: TableRows, column: str, row: int, read: ReadRow) -> Read:
    try:
        cell = read()[column]
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return lambda: cell
        if not cell or not isinstance(cell, str):
            raise OSError(
                f"cannot read {table.name(row)}: its {column!r} is no file or path, but {cell!r:.60}"
            )
        return partial(_named, table, column, row, _begin_file(table, row, cell))
    except Exception as error:
        return partial(_raise, error)


def _begin_file(table: TableRows, row: int, path: str) -> Read:
    storage, name = table.storage, path
    folder = storage.split_suffix(table.files[table.locate(row)[0]])[0].rpartition("/")[0]
    if scheme_of(path):
        if path.split("/")[:3] != folder.split("/")[:3]:  # Credentials go only to the table's own server.
            storage, name = locate(path, None)
    elif not os.path.isabs(path):
        name = storage.join(folder, path)
    elif not isinstance(storage, LocalStorage):
        raise OSError(f"cannot read {table.name(row)}: it names {path}, on the machine that wrote it")
    return storage.read_files([name])[0]


def _named(table: TableRows, column: str, row: int, read: Read) -> bytes | memoryview:
    try:
        return read()
    except FileNotFoundError as error:
        raise FileNotFoundError(f"cannot read the {column!r} of {table.name(row)}: {error}") from None


def _result(begun: Callable[[], list[Read]], at: int) -> bytes | memoryview:
    return begun()[at]()


def _raise(error: Exception) -> bytes:
    raise error
