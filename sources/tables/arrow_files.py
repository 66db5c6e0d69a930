"""Parquet files and Arrow's two formats. Each holds groups of rows, which pyarrow reads one at a time.

Nothing here uses pyarrow's pool of computing threads, since a loader has a process for each core already.
"""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..storage.base import LocalStorage, Storage
from ..storage.index_store import Arrays

ReadGroup = Iterable[Any]  # Parses a group's record batches, which may have further columns.

_GAP_BYTES = 1024  # Writers put a few bytes of metadata between the columns.
_PARQUET_TRAILER_BYTES = 8
_PIECE_BYTES, _PIECE_ROWS = 32 << 20, 1 << 16  # A larger row group is parsed in pieces.
_FETCHED_BYTES, _BUFFER_BYTES = 128 << 20, 8 << 20  # A larger row group is also fetched in pieces.


def arrow() -> Any:
    """Import pyarrow."""
    try:
        import pyarrow.ipc
    except ImportError as error:
        raise ImportError(
            f"cannot read this table: {error}: install Feedline with its `tables` extra"
        ) from error
    return pyarrow


def _parquet() -> Any:
    arrow()
    import pyarrow.parquet

    return pyarrow.parquet


class _Ranges:
    """As much of a Python file as pyarrow needs, on top of a function that reads by offset and size."""

    closed = False

    def __init__(self, read_at: Callable[[int, int], bytes | memoryview], size: int) -> None:
        self._read_at, self._size, self._position = read_at, size, 0

    def read(self, size: int) -> bytes | memoryview:
        size = min(size, self._size - self._position)
        data = self._read_at(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self._size)[whence]

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        return


def as_file(read_at: Callable[[int, int], bytes | memoryview], size: int) -> Any:
    return arrow().PythonFile(_Ranges(read_at, size), "r")


def _mapped(name: str) -> Any:
    with arrow().memory_map(name) as file:
        return file.read_buffer()  # The mapping lasts as long as this buffer, and keeps no descriptor.


@dataclass(frozen=True, eq=False)
class GroupedFile(ABC):
    """A file of row groups or record batches. Its `index` has the `rows` and `sizes` of each."""

    storage: Storage
    name: str
    size: int
    index: Arrays

    def __post_init__(self) -> None:
        arrow()  # A stored index needs no pyarrow, and each forked worker would then have to import it.

    @classmethod
    @abstractmethod
    def scan(cls, storage: Storage, name: str, size: int) -> tuple[Any, Arrays]:
        """Find the file's schema and its index."""

    @abstractmethod
    def groups(self, numbers: Sequence[int], columns: Sequence[str]) -> list[ReadGroup]:
        """Fetch these groups' bytes. Each is parsed only as it is iterated, so that damage costs no other."""

    @property
    def is_mapped(self) -> bool:
        """Whether its groups are views of the page cache, so that any row is cheap to read."""
        return bool(self.index.get("is_mapped", False))


class ParquetFile(GroupedFile):
    """Parquet, whose footer gives the place of each column of each row group."""

    def __post_init__(self) -> None:
        _parquet()

    @classmethod
    def scan(cls, storage: Storage, name: str, size: int) -> tuple[Any, Arrays]:
        trailer = storage.read_range(name, max(size - _PARQUET_TRAILER_BYTES, 0), _PARQUET_TRAILER_BYTES)
        footer_size = int.from_bytes(trailer[:4], "little") + _PARQUET_TRAILER_BYTES
        if trailer[4:] != b"PAR1" or footer_size > size:
            raise ValueError("it does not end as Parquet does, so it is truncated or still being written")
        file = _parquet().ParquetFile(
            arrow().BufferReader(storage.read_range(name, size - footer_size, footer_size))
        )
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        rows, sizes = [group.num_rows for group in groups], [group.total_byte_size for group in groups]
        return file.schema_arrow, _index(rows, sizes, footer_size=footer_size)

    def groups(self, numbers: Sequence[int], columns: Sequence[str]) -> list[ReadGroup]:
        metadata, prefixes = _footer_of(self), tuple(f"{name}." for name in columns)
        paths = (metadata.schema.column(leaf).path for leaf in range(metadata.num_columns))
        leaves = [leaf for leaf, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
        chunks = [group.column(leaf) for group in map(metadata.row_group, numbers) for leaf in leaves]
        spans = [(_start_of(chunk), chunk.total_compressed_size) for chunk in chunks]
        is_huge = sum(size for _, size in spans) > _FETCHED_BYTES
        fetched = (
            {}
            if is_huge
            else dict(zip(spans, self.storage.read_together(self.name, spans, _GAP_BYTES), strict=True))
        )

        def read_at(offset: int, size: int) -> bytes | memoryview:
            return fetched.get((offset, size)) or self.storage.read_range(self.name, offset, size)

        file = _parquet().ParquetFile(
            as_file(read_at, self.size),
            metadata=metadata,
            buffer_size=_BUFFER_BYTES * is_huge,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        return [self._pieces(file, number, columns) for number in numbers]

    def _pieces(self, file: Any, number: int, columns: Sequence[str]) -> ReadGroup:
        rows, size = int(self.index["rows"][number]), int(self.index["sizes"][number])
        batch_size = min(-(-rows // (size // _PIECE_BYTES + 1)), _PIECE_ROWS)
        yield from file.iter_batches(batch_size, [number], columns, use_threads=False)


@lru_cache(maxsize=32)
def _footer_of(file: ParquetFile) -> Any:
    size = int(file.index["footer_size"])
    footer = file.storage.read_range(file.name, file.size - size, size)
    return _parquet().read_metadata(arrow().BufferReader(footer))


def _start_of(chunk: Any) -> int:
    start: int = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start


class ArrowFile(GroupedFile):
    """Arrow's file format, also called Feather, whose footer lists its batches."""

    @classmethod
    def scan(cls, storage: Storage, name: str, size: int) -> tuple[Any, Arrays]:
        is_local = isinstance(storage, LocalStorage)
        source = _mapped(name) if is_local else as_file(partial(storage.read_range, name), size)
        whole = arrow().ipc.open_file(source, options=_options())
        count = whole.num_record_batches
        is_mapped = is_local and all(_is_view(whole.get_batch(number)) for number in range(count))
        # Only a batch says how many rows it has, so a column of numbers is read if there is one.
        narrow = [at for at, field in enumerate(whole.schema) if arrow().types.is_primitive(field.type)]
        file = whole if is_mapped else arrow().ipc.open_file(source, options=_options(narrow[:1] or [0]))
        rows = [file.get_batch(number).num_rows for number in range(count)]
        return whole.schema, _index(
            rows, [size * each // max(sum(rows), 1) for each in rows], is_mapped=is_mapped
        )

    def groups(self, numbers: Sequence[int], columns: Sequence[str]) -> list[ReadGroup]:
        if self.is_mapped:
            file = arrow().ipc.open_file(_mapping_of(self), options=_options())
        else:
            source = as_file(partial(self.storage.read_range, self.name), self.size)
            file = arrow().ipc.open_file(source, options=_options())
            if len(columns) < len(file.schema):
                fields = list(map(file.schema.get_field_index, columns))
                file = arrow().ipc.open_file(source, options=_options(fields))
        return [map(file.get_batch, [number]) for number in numbers]


class ArrowStream(GroupedFile):
    """Arrow's stream format, which `datasets` saves. It has no footer, so it is read through once."""

    @classmethod
    def scan(cls, storage: Storage, name: str, size: int) -> tuple[Any, Arrays]:
        with _scanning(storage, name, size) as source:
            stream = arrow().ipc.open_stream(source, options=_options())
            bounds, rows, dictionaries = [source.tell()], [], [0]
            is_mapped = isinstance(storage, LocalStorage)
            for batch in stream:
                bounds.append(source.tell())
                rows.append(batch.num_rows)
                dictionaries.append(stream.stats.num_dictionary_batches)
                is_mapped = is_mapped and _is_view(batch)
            if source.tell() < size:
                raise ValueError(f"its stream ends at byte {source.tell()}, and something else follows")
        needed = np.flatnonzero(np.diff(dictionaries))  # Later batches need these ones' dictionaries.
        return stream.schema, _index(rows, np.diff(bounds), bounds=bounds, needed=needed, is_mapped=is_mapped)

    def groups(self, numbers: Sequence[int], columns: Sequence[str]) -> list[ReadGroup]:
        bounds, needed = self.index["bounds"], self.index["needed"].tolist()
        batches = sorted({*numbers, *(each for each in needed if each < numbers[-1])})
        spans = [
            (0, int(bounds[0])),
            *((int(bounds[at]), int(bounds[at + 1] - bounds[at])) for at in batches),
        ]
        if self.is_mapped:
            schema, *messages = (memoryview(_mapping_of(self))[offset:][:size] for offset, size in spans)
        else:
            schema, *messages = self.storage.read_together(self.name, spans, 0)
        data = dict(zip(batches, messages, strict=True))
        return [
            _last_batch([schema, *(data[each] for each in needed if each < number), data[number]])
            for number in numbers
        ]


def _last_batch(parts: list[memoryview]) -> ReadGroup:
    """Parse the stream that these parts make, without joining them. No message lies in two."""
    waiting = deque(parts)

    def read_on(offset: int, size: int) -> memoryview:
        data, rest = waiting[0][:size], waiting.popleft()[size:]
        waiting.extendleft([rest] if rest else [])
        return data

    stream = arrow().ipc.open_stream(as_file(read_on, sum(map(len, parts))), options=_options())
    batches = list(stream)
    if len(batches) != len(parts) - 1:
        raise ValueError("its record batch is damaged")
    yield batches[-1]


@lru_cache(maxsize=256)
def _mapping_of(file: GroupedFile) -> Any:
    return _mapped(file.name)


@contextmanager
def _scanning(storage: Storage, name: str, size: int) -> Iterator[Any]:
    if isinstance(storage, LocalStorage):
        yield arrow().BufferReader(_mapped(name))
    else:
        with storage.scan(name, size) as read_at:
            yield as_file(read_at, size)


def _is_view(batch: Any) -> bool:
    """Whether a batch from a mapped file lies in that file. One that was compressed has memory of its own."""
    buffers = (buffer for column in batch.columns for buffer in column.buffers())
    return not any(buffer.is_mutable for buffer in buffers if buffer is not None and buffer.size)


def _options(fields: list[int] | None = None) -> Any:
    return arrow().ipc.IpcReadOptions(use_threads=False, included_fields=fields)


def _index(rows: Iterable[int], sizes: Iterable[int], **more: Any) -> Arrays:
    return {
        name: np.array(values, np.int64) for name, values in {"rows": rows, "sizes": sizes, **more}.items()
    }
