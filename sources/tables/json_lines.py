"""The rows of JSON Lines files. An index has each line's place, so a row is read and parsed by itself."""

from __future__ import annotations

import codecs
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.base import Found, Storage
from ..storage.byte_source import PackedSamples, Read, Rows
from ..storage.index_store import Arrays
from .arrow_files import arrow, as_file
from .cells import Kind, common_kind, parse_json
from .rows import ReadRow, Row, TableRows

_CHUNK_BYTES = 4 << 20
_LINES_JUDGED = 16
_KINDS = {int: "int", float: "float", type(None): "null"}
# Text in these forms can be read only from its start. Each is known by its first bytes.
_ENCODINGS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


def encoding_of(head: bytes) -> str:
    """How a file that begins so is encoded or compressed. It is empty for plain UTF-8."""
    return next((name for magic, name in _ENCODINGS.items() if head.startswith(magic)), "")


def _chunks(storage: Storage, name: str, size: int, encoding: str) -> Iterator[bytes]:
    """The file's text, in UTF-8."""
    with storage.scan(name, size) as read_at:
        if not encoding:
            yield from (read_at(offset, _CHUNK_BYTES) for offset in range(0, size, _CHUNK_BYTES))
            return
        file = as_file(read_at, size)
        if encoding == "utf-16":
            text = arrow().transcoding_input_stream(file, encoding, "utf-8")
        else:
            text = arrow().CompressedInputStream(file, encoding)
        yield from iter(partial(text.read, _CHUNK_BYTES), b"")


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    last = b""
    for chunk in chunks:
        if not last and chunk.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise ValueError(
                "it is a JSON array, and JSON Lines has one object on each line: `jq -c .[]` converts it"
            )
        if not last and (b"\0" in chunk[:64] or chunk.startswith(b"BZh")):
            raise ValueError(
                "it is not Parquet, Arrow or JSON Lines. If it is compressed, unpack it: only JSON Lines may "
                "be, and only with gzip or Zstandard"
            )
        *lines, last = (last + chunk).splitlines(keepends=True)
        yield from lines
    yield last


def _is_row(line: bytes) -> bool:
    return line.startswith(b"{") or bool(line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\f\v\x1a"))


def scan_lines(storage: Storage, name: str, size: int, encoding: str) -> tuple[dict[str, Kind], Arrays]:
    """Find the file's columns and its rows. A line that cannot be parsed is a row, which fails when read."""
    offsets, sizes, blanks, offset = array("q"), array("I"), array("q"), 0
    seen: dict[tuple[str, type], None] = {}
    faults: list[str] = []
    for line in _lines(_chunks(storage, name, size, encoding)):
        if not offsets and line.strip() == b"{":
            raise ValueError("it is indented JSON, and JSON Lines has one object on each line")
        if _is_row(line):
            try:
                row = _parse_line(line)
                seen.update(dict.fromkeys(zip(row, map(type, row.values()), strict=True)))
            except ValueError as error:
                if not seen:
                    faults.append(f"line {len(offsets) + len(blanks) + 1}: {error}")
                if len(faults) == _LINES_JUDGED:
                    break
            offsets.append(offset)
            sizes.append(len(line))
        else:
            blanks.append(len(offsets))
        offset += len(line)
    if faults and not seen:
        raise ValueError(
            f"it is not Parquet, Arrow or JSON Lines, with one object on each line. See {faults[0]}"
        )
    kinds: dict[str, Kind] = {}
    for column, held in seen:
        kinds[column] = common_kind(kinds.get(column, "null"), _KINDS.get(held, "any"))
    return kinds, {
        "offsets": np.array(offsets, np.int64),
        "sizes": np.array(sizes, np.uint32),
        "blanks": np.array(blanks, np.int64),
    }


def _parse_line(line: bytes) -> Row:
    row = parse_json(line)
    if not isinstance(row, dict):
        raise ValueError(f"it is not a JSON object: {line[:60]!r}")
    return row


@dataclass(frozen=True, eq=False)
class _Lines(PackedSamples):
    """The lines of some files. A file with an encoding is one block, and its offsets are in its text."""

    encodings: Sequence[str]
    file_sizes: Sequence[int]

    def read(self, rows: Rows) -> Sequence[Read]:
        return self._read(rows)

    def place(self, row: int) -> str:
        return f"{self._file_of(row)}, the line at byte {self.offsets[row]}"

    def _block_starts(self, number: int) -> NDArray[np.int64]:
        return super()._block_starts(number)[: 1 if self.encodings[number] else None]

    def _read_block(self, rows: Rows) -> Iterable[bytes | memoryview]:
        number = int(self.bounds.searchsorted(rows[0], "right")) - 1
        if not self.encodings[number]:
            return super()._read_block(rows)
        chunks = _chunks(self.storage, self.files[number], self.file_sizes[number], self.encodings[number])
        return filter(_is_row, _lines(chunks))


class JsonRows(TableRows):
    """Rows in JSON Lines. They are read by the block, or by the line if they are local and scattered."""

    def __init__(
        self, found: Found, indexes: Sequence[Arrays], encodings: Sequence[str], kinds: Mapping[str, Kind]
    ) -> None:
        super().__init__(found, [len(index["offsets"]) for index in indexes], kinds)
        offsets, sizes = (np.concatenate([index[key] for index in indexes]) for key in ("offsets", "sizes"))
        file_sizes = [info.size for info in self.infos]
        lines = _Lines(self.storage, self.files, self.bounds, offsets, sizes, encodings, file_sizes)
        self._lines = None if self.is_remote or any(encodings) else lines
        self._lines_in_blocks = lines.in_blocks(self.infos)
        self._blanks = [index["blanks"] for index in indexes]  # The number of rows before each blank line.
        self.block_bounds = lines.block_bounds()

    def only(self, column: str) -> TableRows:
        rows = copy(self)
        rows._choose({column: self.kinds[column]})
        return rows

    def place(self, row: int) -> str:
        number, row_in_file = self.locate(row)
        line = row_in_file + 1 + self._blanks[number].searchsorted(row_in_file, "right")
        return f"{super().place(row)} (line {line})"

    def _start(self, rows: Rows) -> Sequence[ReadRow]:
        blocks = set(self.block_bounds.searchsorted(rows, "right").tolist())
        lines = self._lines if self._lines and len(rows) < 2 * len(blocks) else self._lines_in_blocks
        return [partial(self._parsed, *each) for each in zip(rows.tolist(), lines.read(rows), strict=True)]

    def _parsed(self, row: int, read: Callable[[], Any]) -> Row:
        line = read()
        try:
            cells = _parse_line(line)
        except ValueError as error:
            raise self._explained(row, error) from None
        return {name: cells.get(name) for name in self.kinds}
