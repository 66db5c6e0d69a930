"""A table's column of encoded images as a byte source, which also gives each row's other fields."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..storage.byte_source import ByteSource, Read, Rows, digest
from .cell_files import files_in
from .rows import Once, ReadRow, Row, TableRows


class TableImages(ByteSource):
    """The images in one column."""

    def __init__(self, rows: TableRows, column: str) -> None:
        self.rows, self.column, self.storage = rows, column, rows.storage
        self._begun: WeakValueDictionary[int, ReadRow] = WeakValueDictionary()  # The reads that batches hold.
        self._cached: dict[int, bytes] = {}  # The fields that a cache has just served.

    def __reduce__(self) -> tuple[Any, ...]:
        return TableImages, (self.rows, self.column)

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, row: int) -> str:
        return self.rows.place(row)

    def stamps(self, rows: Rows) -> list[bytes | None]:
        return [stamp and digest(stamp, self.column) for stamp in self.rows.stamps(rows)]

    def read(self, rows: Rows) -> Sequence[Read]:
        reads = list(map(Once, self.rows.start(rows)))
        self._begun.update(zip(rows.tolist(), reads, strict=True))
        return files_in(self.rows, self.column, rows, reads)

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
