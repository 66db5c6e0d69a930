"""A table's column of encoded images as a byte source, which also gives each row's other fields."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

from ..storage.base import LocalStorage
from ..storage.byte_source import ByteSource, Read, Rows, digest
from ..storage.locations import locate, scheme_of
from .rows import ReadRow, Row, TableRows


class TableImages(ByteSource):
    """The images in one column. A cell is the bytes, a path, or Hugging Face's struct of one or both."""

    def __init__(self, rows: TableRows, column: str) -> None:
        self.rows, self.column, self.storage = rows, column, rows.storage
        self._begun: WeakValueDictionary[int, ReadRow] = WeakValueDictionary()  # The reads that batches hold.
        self._cached: dict[
            int, bytes
        ] = {}  # The fields that a cache has just served, until they are asked for.

    def __reduce__(self) -> tuple[Any, ...]:
        return TableImages, (self.rows, self.column)

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, row: int) -> str:
        return self.rows.place(row)

    def stamps(self, rows: Rows) -> list[bytes | None]:
        return [stamp and digest(stamp, self.column) for stamp in self.rows.stamps(rows)]

    def read(self, rows: Rows) -> Sequence[Read]:
        numbers, reads = rows.tolist(), list(map(cache, self.rows.start(rows)))
        self._begun.update(zip(numbers, reads, strict=True))
        # Once the first image is asked for, any files that the batch's cells name are all read together.
        begun = cache(lambda: list(map(self._begin, numbers, reads)))
        return [partial(_result, begun, at) for at in range(len(numbers))]

    def fields(self, rows: Rows) -> list[ReadRow]:
        """Start reading rows without their images. It costs no read if `read` has just been given them."""
        numbers = rows.tolist()
        cached = {row: self._cached.pop(row, None) for row in set(numbers)}
        begun = {row: self._begun.get(row) for row in cached if not cached[row]}
        if unread := [at for at, row in enumerate(numbers) if not cached[row] and not begun[row]]:
            begun.update(zip(rows[unread].tolist(), self.rows.start(rows[unread]), strict=True))
        return [partial(self._unpickled, cached[row], begun.get(row)) for row in numbers]

    def metadata_of(self, row: int) -> bytes:
        read = self._begun.get(row)
        return self._note(read) if read else b""

    def restore_metadata(self, notes: Mapping[int, bytes]) -> None:
        self._cached.update(notes)

    def _note(self, read: ReadRow) -> bytes:
        return pickle.dumps({**read(), self.column: None})

    def _unpickled(self, note: bytes | None, read: Any) -> Row:
        fields: Row = pickle.loads(note or self._note(read))  # A row that is sampled twice shares nothing.
        return fields

    def _begin(self, row: int, read: ReadRow) -> Read:
        try:
            cell = read()[self.column]
            if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
                cell = cell.get("bytes") or cell.get("path")
            if isinstance(cell, bytes):
                return lambda: cell
            if not cell or not isinstance(cell, str):
                raise OSError(
                    f"cannot read {self.name(row)}: its {self.column!r} is no image, but {cell!r:.60}"
                )
            return partial(self._named, row, self._begin_file(row, cell))
        except Exception as error:
            return partial(_raise, error)

    def _begin_file(self, row: int, path: str) -> Read:
        table = self.rows.files[self.rows.locate(row)[0]]
        folder = self.storage.split_suffix(table)[0].rpartition("/")[0]
        if scheme_of(path):  # The table's credentials go only to its own server or bucket.
            is_beside = path.split("/")[:3] == folder.split("/")[:3]
            storage, name = (self.storage, path) if is_beside else locate(path, None)
        elif not os.path.isabs(path):
            storage, name = self.storage, self.storage.join(folder, path)
        elif isinstance(self.storage, LocalStorage):
            storage, name = self.storage, path
        else:
            raise OSError(f"cannot read {self.name(row)}: its image is {path}, on the machine that wrote it")
        return storage.read_files([name])[0]

    def _named(self, row: int, read: Read) -> bytes | memoryview:
        try:
            return read()
        except FileNotFoundError as error:
            raise FileNotFoundError(f"cannot read the image of {self.name(row)}: {error}") from None


def _result(begun: Callable[[], list[Read]], at: int) -> bytes | memoryview:
    return begun()[at]()


def _raise(error: Exception) -> bytes:
    raise error
