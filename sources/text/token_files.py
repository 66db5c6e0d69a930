"""Finds files of tokens, and reads them as one long run of tokens that is divided into documents."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage.base import FileChangedError, FileInfo, Found, Listing, LocalStorage, Range, Storage
from ..storage.byte_source import Rows, packed_bounds
from ..storage.index_store import index_each
from ..storage.locations import Location, StorageOptions, find_files
from ..storage.redaction import redacted, redacting_errors
from .layout import Int64s, Layout, flat_layout, require_size
from .megatron import indexed_layout

_SUFFIXES = (".bin", ".idx", ".npy")
_UNFINISHED = (".partial", ".replaced")  # `feedline tokenize` has these while it runs, or once it is killed.
_LARGEST_COPY_BYTES = 1 << 22


def find_token_files(pattern: Location | Iterable[Location], options: StorageOptions) -> Found:
    """The files of tokens, and after them the `.idx` of each `.bin` that has one."""
    storage, matched, infos = _find_with_prefixes(pattern, options)
    names = [name for name in matched if not name.endswith(_UNFINISHED)] or matched
    parts = list(map(storage.split_suffix, names))
    if odd := [name for name, part in zip(names, parts, strict=True) if part[1].lower() not in _SUFFIXES]:
        raise ValueError(
            f"{odd[0]} is not a .bin, .idx or .npy file: name only the files of tokens. "
            "`feedline tokenize` makes those from a table of text"
        )
    known = dict(zip(matched, infos, strict=True))
    pairs = [(f"{stem}.bin{rest}", f"{stem}.idx{rest}") for stem, end, rest in parts if end.lower() != ".npy"]
    others = [name for pair in pairs for name in pair if name not in known]
    found = zip(others, storage.look_up_optional(others), strict=True)
    beside = {name: info for name, info in found if info}
    files = []
    for name, (stem, suffix, rest) in zip(names, parts, strict=True):
        if suffix.lower() != ".idx":
            files.append(name)
        elif (tokens := f"{stem}.bin{rest}") in beside:
            files.append(tokens)
        elif tokens not in known:
            raise FileNotFoundError(f"{name} is an index, but its tokens, {tokens}, are missing")
    known |= beside
    files += dict.fromkeys(index for _, index in pairs if index in known)
    return Found(storage.with_versions(known), tuple(files), [known[name] for name in files])


def _find_with_prefixes(pattern: Location | Iterable[Location], options: StorageOptions) -> Found:
    """Megatron's tools name a pair of files by the part before the suffix."""
    given = list(map(os.fsdecode, [pattern] if isinstance(pattern, str | os.PathLike) else pattern))
    find = partial(find_files, suffix=".bin or .npy", options=options, choose=_files_in)
    try:
        return find(given)
    except FileNotFoundError:
        completed = [each if each.endswith(_SUFFIXES) else f"{each}.bin" for each in given]
        with suppress(FileNotFoundError):
            return find(completed)
        raise


def _files_in(storage: Storage, folder: str, listing: Listing) -> list[str]:
    files = {file for file in listing[1] if file.lower().endswith(_SUFFIXES) and file[0] != "."}
    return sorted(storage.join(folder, file) for file in files)


class TokenFiles:
    """The tokens of several files, numbered through all of them.

    Tokens are copied out by reads, and not through a mapping, which would kill the process if its file were
    cut short. A pickle holds only the files' names and versions, and the indexes are read again from those.
    """

    @redacting_errors()
    def __init__(self, found: Found, dtype: np.dtype[Any] | None) -> None:
        self._arguments, self._storage = (found, dtype), found.storage
        self._is_local = isinstance(found.storage, LocalStorage)
        self._infos = dict(zip(found.files, found.infos, strict=True))
        split = found.storage.split_suffix
        self.names = tuple(name for name in found.files if split(name)[1] != ".idx")
        layouts = index_each(Found(found.storage, self.names, found.infos[: len(self.names)]), self._layout)
        self._dtypes = [each.dtype for each in layouts]
        self._widths = np.array([each.dtype.itemsize for each in layouts])
        self._header_bytes = np.array([each.header_bytes for each in layouts])
        common = np.result_type(*{each.dtype.newbyteorder("=") for each in layouts})
        self.dtype = common if common.kind in "iu" else np.dtype(np.int64)

        # The number of documents and of tokens before each file, and of tokens before each document.
        self._first_rows = packed_bounds([len(each.starts) - 1 for each in layouts])
        self._first_tokens = packed_bounds([each.starts[-1] for each in layouts])
        for each, before in zip(layouts[1:], self._first_tokens[1:], strict=False):
            each.starts[:] += before
        parts = [layouts[0].starts, *(each.starts[1:] for each in layouts[1:])]
        self.starts: Int64s = np.concatenate(parts) if len(parts) > 1 else parts[0]

    def __reduce__(self) -> tuple[object, ...]:
        return TokenFiles, self._arguments

    def _layout(self, name: str, info: FileInfo) -> Layout:
        stem, suffix, rest = self._storage.split_suffix(name)
        index, wanted = f"{stem}.idx{rest}", self._arguments[1]
        if suffix.lower() == ".bin" and index in self._infos:
            layout = indexed_layout(self._storage, index, self._infos[index].size)
            require_size(name, info.size, int(layout.starts[-1]) * layout.dtype.itemsize, index)
        else:
            layout = flat_layout(self._storage, name, info.size, wanted)
        if wanted is not None and wanted.name != layout.dtype.name:
            raise ValueError(
                f"the tokens of {name} are recorded as {layout.dtype.name}, but dtype is {wanted.name}: "
                "leave dtype out, as it is only for files with no header or index"
            )
        return layout

    def __len__(self) -> int:
        return len(self.starts) - 1

    def name(self, row: int) -> str:
        file = np.searchsorted(self._first_rows, row, "right") - 1
        return f"document {row - self._first_rows[file]} of {redacted(self.names[file])}"

    def documents(self, rows: Rows) -> list[NDArray[Any]]:
        """Whole documents. A long local one is mapped, as a flat file may be larger than memory."""
        starts = self.starts[rows]
        counts = self.starts[rows + 1] - starts
        is_long = counts * self.dtype.itemsize > _LARGEST_COPY_BYTES
        is_mapped = is_long & self._is_local
        is_read = (counts > 0) & ~is_mapped
        read = self._read(starts[is_read], counts[is_read])
        return [
            self._mapped(start, count) if mapped else np.array(next(read) if count else (), self.dtype)
            for start, count, mapped in zip(starts.tolist(), counts.tolist(), is_mapped.tolist(), strict=True)
        ]

    def copy(self, starts: Int64s, counts: Int64s, targets: Int64s, out: Int64s) -> None:
        """Copy each run of tokens to its target in `out`. No run may be empty, or span two files."""
        # Runs that follow one another, both in a file and in `out`, take one read.
        files = self._files_at(starts)
        is_first = np.ones(len(starts), np.bool_)
        is_first[1:] = (
            (starts[1:] != starts[:-1] + counts[:-1])
            | (targets[1:] != targets[:-1] + counts[:-1])
            | (files[1:] != files[:-1])
        )
        firsts = np.flatnonzero(is_first)
        runs = self._read(starts[firsts], np.add.reduceat(counts, firsts))
        for target, tokens in zip(targets[firsts].tolist(), runs, strict=True):
            out[target : target + len(tokens)] = tokens

    def _files_at(self, starts: Int64s) -> Int64s:
        return np.searchsorted(self._first_tokens, starts, "right") - 1

    def _ranges(self, starts: Int64s, counts: Int64s) -> tuple[list[Range], list[np.dtype[Any]]]:
        """Where these runs of tokens are stored, and as which types."""
        files = self._files_at(starts)
        offsets = self._header_bytes[files] + (starts - self._first_tokens[files]) * self._widths[files]
        numbers, sizes = files.tolist(), counts * self._widths[files]
        ranges = zip([self.names[each] for each in numbers], offsets.tolist(), sizes.tolist(), strict=True)
        return list(ranges), [self._dtypes[each] for each in numbers]

    def _read(self, starts: Int64s, counts: Int64s) -> Iterator[NDArray[Any]]:
        ranges, dtypes = self._ranges(starts, counts)
        # A batch may take hundreds of small reads, so local files are checked once, after all of them.
        storage = LocalStorage() if self._is_local else self._storage
        with self._checking({name for name, _, _ in ranges} if self._is_local else ()):
            runs = [read() for read in storage.read_ranges(ranges)]
        for (name, _, size), run in zip(ranges, runs, strict=True):
            if len(run) != size:
                raise FileChangedError(redacted(name))
        return map(np.frombuffer, runs, dtypes)

    def _mapped(self, start: int, count: int) -> NDArray[Any]:
        [(name, offset, _)], [dtype] = self._ranges(np.array([start]), np.array([count]))
        with self._checking([name]):
            return np.asarray(np.memmap(name, dtype, "r", offset, count))

    @contextmanager
    def _checking(self, names: Iterable[str]) -> Iterator[None]:
        """At the end, raise if a file has changed or gone. That is then the cause of any other error too."""
        try:
            yield
        finally:
            for name in names:
                if self._storage.look_up([name]) == [None]:
                    raise FileChangedError(name)
