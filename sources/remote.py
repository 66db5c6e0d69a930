"""Files behind an fsspec URL."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from .remote_client import GONE, MISSING, Client, status_of
from .storage import MAX_DEPTH, FileInfo, Listing, Range, ReadAt, Storage

_Result = TypeVar("_Result")

_SCAN_BLOCK_BYTES, _SCAN_BLOCKS_AHEAD = 4 << 20, 3
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "mtime",
    "created",
)


class RemoteStorage(Storage):
    _client_class = Client

    def __init__(self, filesystem: Any) -> None:
        # The class, and not a protocol's name, so that a template imports its library for all workers.
        self._kind, self._arguments = type(filesystem), filesystem.storage_args
        self._options: Mapping[str, Any] = filesystem.storage_options
        self.identity = repr((self._kind, self._arguments, self._options))

    def read_files(self, names: Sequence[str]) -> list[Callable[[], bytes]]:
        return self._client().start_reads([(name, None) for name in names])

    def read_ranges(self, ranges: Sequence[Range]) -> list[Callable[[], bytes]]:
        return self._client().start_reads([(name, (offset, size)) for name, offset, size in ranges])

    def look_up(self, names: Sequence[str]) -> list[FileInfo | None]:
        return self._for_each(self._look_up, names)

    def look_up_optional(self, names: Sequence[str]) -> list[FileInfo | None]:
        # Whoever may read one object, by a signed URL say, is refused its neighbours, there or not.
        return self._for_each(partial(self._look_up, absent=(*GONE, 401, 403)), names)

    def list_folders(self, folders: Sequence[str]) -> list[Listing]:
        return self._for_each(self._list, folders)

    def glob(self, pattern: str) -> list[str]:
        """fsspec's own would leave out, in silence, a folder whose listing failed."""
        head, *parts = re.split(r"(?<![:/])/", pattern)
        while parts[1:] and not self.is_pattern(parts[0]):
            head = f"{head}/{parts.pop(0)}"
        found, level = set(), {(head, 0)}  # Folders, each with the part that is to match in it.
        for _ in range(MAX_DEPTH):
            level |= {(folder, at + 1) for folder, at in level if parts[at] == "**" and parts[at + 1 :]}
            places, level = list(level), set()
            listings = self.list_folders([self.join(folder, "") for folder, _ in places])
            for (folder, at), (folders, files) in zip(places, listings, strict=True):
                part, is_last = self._plain(parts[at]), at == len(parts) - 1
                if is_last:
                    found |= {self.join(folder, name) for name in _matching(files, part)}
                if part == "**" or not is_last:
                    level |= {
                        (self.join(folder, name), at + (part != "**")) for name in _matching(folders, part)
                    }
            if not level:
                return list(found)
        raise OSError(f"{pattern} leads {MAX_DEPTH} folders deep: is there a link loop?")

    @contextmanager
    def scan(self, name: str, size: int) -> Iterator[ReadAt]:
        yield _Blocks(self, name, size).read_at

    def _client(self) -> Client:
        key = os.getpid(), self.identity
        if key not in _clients:
            filesystem = self._kind(*self._arguments, **{**self._options, "skip_instance_cache": True})
            _clients.setdefault(key, self._client_class(filesystem))
        return _clients[key]

    def _for_each(
        self, request: Callable[[Client, str], Awaitable[_Result]], names: Sequence[str]
    ) -> list[_Result]:
        client = self._client()
        return [wait() for wait in client.start([(name, partial(request, client, name)) for name in names])]

    async def _look_up(self, client: Client, name: str, absent: tuple[int, ...] = GONE) -> FileInfo | None:
        try:
            info = await self._info(client, name)
        except Exception as error:
            if isinstance(error, MISSING) or status_of(error) in absent:
                return None
            raise
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return FileInfo(int(info["size"] or 0), version) if info["type"] == "file" else None

    async def _info(self, client: Client, name: str) -> Any:
        return await client.call("info", name)

    async def _list(self, client: Client, folder: str) -> Listing:
        try:
            entries = await client.call("ls", folder, detail=True)
        except MISSING:
            return [], []
        subfolders: list[str] = []
        files: list[str] = []
        for entry in entries:
            if name := self._name_in(client.path_of(folder).rstrip("/") + "/", entry["name"]):
                (subfolders if entry["type"] == "directory" else files).append(name)
        return subfolders, files

    def _plain(self, name: str) -> str:
        """A part of a URL, as the name of a file."""
        return name

    def _name_in(self, folder: str, path: str) -> str:
        """Empty for what is not directly in the folder, such as the object that stands for the folder."""
        folder, path = folder.lstrip("/"), path.lstrip("/")
        name = path.removeprefix(folder).rstrip("/")
        return name if path.startswith(folder) and "/" not in name else ""


def _matching(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern) and not name.startswith(".")]


# By process id. A child keeps its parent's clients and never uses them: collecting one would close
# connections that the parent still has.
_clients: dict[tuple[int, str], Client] = {}


class _Blocks:
    """Serves small reads that move forward through a file from a few large ones, started ahead of them."""

    def __init__(self, storage: Storage, name: str, size: int) -> None:
        self._storage, self._name, self._size = storage, name, size
        self._blocks: dict[int, Callable[[], bytes]] = {}

    def read_at(self, offset: int, size: int) -> bytes:
        pieces, end = [], min(offset + size, self._size)
        while offset < end:
            skipped = offset % _SCAN_BLOCK_BYTES
            pieces.append(self._block_at(offset - skipped)[skipped : skipped + end - offset])
            offset += _SCAN_BLOCK_BYTES - skipped
        return b"".join(pieces)

    def _block_at(self, start: int) -> bytes:
        step = _SCAN_BLOCK_BYTES
        wanted = range(start, min(start + (1 + _SCAN_BLOCKS_AHEAD) * step, self._size), step)
        if missing := [each for each in wanted if each not in self._blocks]:
            ranges = [(self._name, each, min(step, self._size - each)) for each in missing]
            self._blocks = {each: read for each, read in self._blocks.items() if each >= start - step}
            self._blocks.update(zip(missing, self._storage.read_ranges(ranges), strict=True))
        return self._blocks[start]()
