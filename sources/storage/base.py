"""The interface through which sources read files, and its implementation for local ones."""

from __future__ import annotations

import glob
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from ...system.faults import NotSamplesFault, RetriesExhausted

ReadAt = Callable[[int, int], bytes]  # Takes an offset and a size, and gives less only at the file's end.
Range = tuple[str, int, int]  # A file's name, an offset and a size.
Listing = tuple[list[str], list[str]]  # The names of a folder's subfolders, and of its files.

MAX_DEPTH = 32  # A server that follows a link loop has no end of folders.
_MAX_OPEN_FILES = 64
_PROBE = [bytearray(1)]  # Its content is never used, so threads may share it.
_SCAN_BUFFER_BYTES = 8192  # Enough for the headers and small members between two images in a tar.


class FileInfo(NamedTuple):
    size: int
    version: str  # Changes when the file does. Empty if the storage does not say.


class StorageFailed(ConnectionError, RetriesExhausted):
    """The server refused the request, or kept on failing."""


class StorageSilent(TimeoutError, RetriesExhausted):
    """The server answered nothing for minutes."""


class Storage(ABC):
    """A place that holds files. It keeps nothing open between batches, so it survives pickling and forks."""

    identity = ""  # In storages with equal identities, a name means the same file.

    @abstractmethod
    def read_files(self, names: Sequence[str]) -> list[Callable[[], bytes]]:
        """Start reading files. Calling a result waits for that file's bytes, or raises that file's error."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[Callable[[], bytes]]:
        """Like `read_files`, for parts of files. A part that passes the end of its file comes back short."""

    @abstractmethod
    def look_up(self, names: Sequence[str]) -> list[FileInfo | None]:
        """The size and version of each file, or None for a name that is not a file's."""

    @abstractmethod
    def list_folders(self, folders: Sequence[str]) -> list[Listing]:
        """List each folder. A name that is not a folder's gives an empty listing."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def scan(self, name: str, size: int) -> AbstractContextManager[ReadAt]:
        """Open a file for many small reads, from its start to its end."""

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        return self.read_ranges([(name, offset, size)])[0]()

    def read_together(self, name: str, spans: Sequence[Sequence[int]], gap: int) -> list[memoryview]:
        """Read parts of a file, by offset and size. Those at most `gap` bytes apart share one request."""
        runs: list[list[int]] = []
        run_of = {}
        for offset, size in sorted((offset, size) for offset, size in spans if size):
            if not runs or offset > runs[-1][1] + gap:
                runs.append([offset, offset])
            runs[-1][1] = max(runs[-1][1], offset + size)
            run_of[offset] = len(runs) - 1
        reads = self.read_ranges([(name, start, end - start) for start, end in runs])
        data = [memoryview(read()) for read in reads]
        return [
            data[run_of[at]][at - runs[run_of[at]][0] :][:size] if size else memoryview(b"")
            for at, size in spans
        ]

    def with_versions(self, infos: Mapping[str, FileInfo]) -> Storage:
        """A storage in which these remote files count as missing, and fail to be read, once they change."""
        return self

    def look_up_optional(self, names: Sequence[str]) -> list[FileInfo | None]:
        """Like `look_up`, for files that a dataset can do without, so a refusal also counts as missing."""
        return self.look_up(names)

    def require_ranges(self, name: str) -> None:  # noqa: B027  Most storages can read ranges.
        """Raise if a part of this file cannot be read without the rest."""

    def join(self, folder: str, relative: str) -> str:
        return f"{folder.rstrip('/')}/{relative}"

    def split_suffix(self, name: str) -> tuple[str, str, str]:
        """What comes before the suffix, the suffix, and what follows it in a URL."""
        return *os.path.splitext(name), ""

    def is_pattern(self, name: str) -> bool:
        return any(mark in name for mark in "*?[")


class LocalStorage(Storage):
    """This machine's own file system."""

    def read_files(self, names: Sequence[str]) -> list[Callable[[], bytes]]:
        return [partial(_read_file, name) for name in names]

    def read_ranges(self, ranges: Sequence[Range]) -> list[Callable[[], bytes]]:
        read = _OpenFiles(ranges).read
        return [partial(read, *each) for each in ranges]

    def look_up(self, names: Sequence[str]) -> list[FileInfo | None]:
        return list(map(_look_up, names))

    def list_folders(self, folders: Sequence[str]) -> list[Listing]:
        return list(map(_list_folder, folders))

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    @contextmanager
    def scan(self, name: str, size: int) -> Iterator[ReadAt]:
        with open(name, "rb", buffering=_SCAN_BUFFER_BYTES) as file:

            def read_at(offset: int, count: int) -> bytes:
                file.seek(offset)
                return file.read(count)

            yield read_at


class _OpenFiles:
    """The files of one batch. They are closed when the last of its reads is dropped."""

    def __init__(self, ranges: Sequence[Range]) -> None:
        self._descriptors: dict[str, int] = {}
        for name in list(dict.fromkeys(name for name, _, _ in ranges))[:_MAX_OPEN_FILES]:
            with suppress(OSError):  # The read raises it later, for the right sample.
                self._descriptors[name] = os.open(name, os.O_RDONLY)
        if hasattr(os, "posix_fadvise"):
            self._fetch_ahead(ranges)

    def read(self, name: str, offset: int, size: int) -> bytes:
        if name in self._descriptors:
            return _read_range(self._descriptors[name], offset, size)
        with open(name, "rb", buffering=0) as file:
            return _read_range(file.fileno(), offset, size)

    def _fetch_ahead(self, ranges: Sequence[Range]) -> None:
        """Let the kernel fetch what it does not hold, for the whole batch at once."""
        for name, offset, size in ranges:
            descriptor = self._descriptors.get(name)
            # A range's ends share pages with its neighbours, so only its middle shows whether it is cached.
            if descriptor is not None and size and not _is_in_memory(descriptor, offset + size // 2):
                with suppress(OSError):
                    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for descriptor in self._descriptors.values():
            close(descriptor)


def _is_in_memory(descriptor: int, offset: int) -> bool:
    """Whether this byte is in the page cache. Asking is several times cheaper than needless advice."""
    try:
        return os.preadv(descriptor, _PROBE, offset, os.RWF_NOWAIT) > 0
    except (OSError, AttributeError, NotImplementedError):  # It is not cached, or this system cannot say.
        return False


def _read_range(descriptor: int, offset: int, size: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def _read_file(name: str) -> bytes:
    with open(name, "rb") as file:
        return file.read()


def _list_folder(folder: str) -> Listing:
    listing: Listing = [], []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            listing[0 if entry.is_dir() else 1].append(entry.name)
    return listing


def _look_up(name: str) -> FileInfo | None:
    try:
        status = os.stat(name)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return FileInfo(status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}")


class FileChangedError(OSError, NotSamplesFault):
    """A file was replaced or rewritten while a dataset held offsets into it."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has changed since the dataset was made from it, so the dataset's offsets and "
            "labels may not fit it: make the dataset again, and write new data under a new name"
        )


class Found(NamedTuple):
    """The files that a location stands for."""

    storage: Storage
    files: tuple[str, ...]
    infos: list[FileInfo]
