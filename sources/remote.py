"""Files behind an fsspec URL: many requests in flight, each tried again while its trouble may pass."""

from __future__ import annotations

import asyncio
import errno
import fnmatch
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import fsspec.asyn

from .storage import MAX_DEPTH, FileInfo, Listing, Range, ReadAt, Storage

_Result = TypeVar("_Result")

IN_FLIGHT = 64  # Requests at once, from one process to one store.
TRIES = 8
FIRST_PAUSE_S = 0.1  # Each pause is about twice the one before.
READ_TIMEOUT_S = 60.0
PATIENCE_S = 120.0  # No try starts later than this after the first.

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
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_GONE = (404, 410)
_BUSY_STATUSES = (408, 425, 429)
_PAST_THE_END = 416


class RemoteStorage(Storage):
    def __init__(self, filesystem: Any) -> None:
        # The class, and not a protocol's name, so that a template imports its library for all workers.
        self._kind, self._arguments = type(filesystem), filesystem.storage_args
        self._options: Mapping[str, Any] = filesystem.storage_options
        self._key = repr((self._kind, self._arguments, self._options))

    def read_files(self, names: Sequence[str]) -> list[Callable[[], bytes]]:
        client = self._client()
        return [client.start(name, partial(client.read, name)) for name in names]

    def read_ranges(self, ranges: Sequence[Range]) -> list[Callable[[], bytes]]:
        client = self._client()
        return [client.start(each[0], partial(client.read_range, *each)) for each in ranges]

    def look_up(self, names: Sequence[str]) -> list[FileInfo | None]:
        return self._for_each(self._look_up, names)

    def look_up_optional(self, names: Sequence[str]) -> list[FileInfo | None]:
        # Whoever may read one object, by a signed URL say, is refused its neighbours, there or not.
        return self._for_each(partial(self._look_up, absent=(*_GONE, 401, 403)), names)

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
        key = os.getpid(), self._key
        if key not in _clients:
            filesystem = self._kind(*self._arguments, **{**self._options, "skip_instance_cache": True})
            _clients.setdefault(key, Client(filesystem))
        return _clients[key]

    def _for_each(
        self, request: Callable[[Client, str], Awaitable[_Result]], names: Sequence[str]
    ) -> list[_Result]:
        client = self._client()
        return [wait() for wait in [client.start(name, partial(request, client, name)) for name in names]]

    async def _look_up(self, client: Client, name: str, absent: tuple[int, ...] = _GONE) -> FileInfo | None:
        try:
            info = await self._info(client, name)
        except Exception as error:
            if isinstance(error, _MISSING) or _status_of(error) in absent:
                return None
            raise
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return FileInfo(int(info["size"] or 0), version) if info["type"] == "file" else None

    async def _info(self, client: Client, name: str) -> Any:
        return await client.call("info", name)

    async def _list(self, client: Client, folder: str) -> Listing:
        try:
            entries = await client.call("ls", folder, detail=True)
        except _MISSING:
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


class Client:
    """One process's connections to one store. Requests run on fsspec's event loop, in its own thread."""

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem
        self._is_async = filesystem.async_impl and filesystem.loop is not None
        self._loop = filesystem.loop if self._is_async else fsspec.asyn.get_loop()
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "feedline-storage")  # They start only if needed.
        self._places = asyncio.Semaphore(IN_FLIGHT)
        self._connecting, self._is_connected = asyncio.Lock(), False
        self._jitter = random.Random()  # The global generator's draws are the user's.

    def path_of(self, name: str) -> str:
        path: str = self.filesystem._strip_protocol(name)
        return path

    def start(self, name: str, request: Callable[[], Awaitable[_Result]]) -> Callable[[], _Result]:
        return asyncio.run_coroutine_threadsafe(self._persist(name, request), self._loop).result

    async def call(self, method: str, name: str, **options: Any) -> Any:
        if self._is_async:
            await self._connect()
            return await getattr(self.filesystem, f"_{method}")(self.path_of(name), **options)
        call = partial(getattr(self.filesystem, method), self.path_of(name), **options)
        return await self._loop.run_in_executor(self._threads, call)

    async def _connect(self) -> None:
        """Requests that start together would each make a session, which takes s3fs 0.1 s."""
        if not self._is_connected and hasattr(self.filesystem, "set_session"):
            async with self._connecting:
                await self.filesystem.set_session()
                self._is_connected = True

    async def read(self, name: str, **limits: int) -> bytes:
        data: bytes = await asyncio.wait_for(self.call("cat_file", name, **limits), READ_TIMEOUT_S)
        return data

    async def read_range(self, name: str, offset: int, size: int) -> bytes:
        try:
            data = await self.read(name, start=offset, end=offset + size) if size else b""
        except Exception as error:
            if _status_of(error) == _PAST_THE_END:
                return b""
            raise
        if len(data) > size:
            raise ranges_refused(name)
        return data

    async def _persist(self, name: str, request: Callable[[], Awaitable[_Result]]) -> _Result:
        tries, deadline = 0, None
        while True:
            try:
                async with self._places:
                    deadline = deadline or time.monotonic() + PATIENCE_S
                    return await request()
            except Exception as error:
                tries += 1
                if lasting := _lasting_error(name, error):
                    raise lasting from (error.__cause__ if lasting is error else error)
                if tries >= TRIES or time.monotonic() > (deadline or 0):
                    kind = (
                        TimeoutError
                        if isinstance(error, TimeoutError | asyncio.TimeoutError)
                        else ConnectionError
                    )
                    raise kind(f"gave up on {name} after {tries} tries: {_describe(error)}") from error
            await asyncio.sleep(FIRST_PAUSE_S * 2 ** (tries - 1) * self._jitter.uniform(0.5, 1.5))


# By process id. A child keeps its parent's clients and never uses them: collecting one would close
# connections that the parent still has.
_clients: dict[tuple[int, str], Client] = {}


class UnfitServer(ConnectionError):
    """It cannot serve a dataset, however often it is asked."""


def ranges_refused(name: str) -> UnfitServer:
    return UnfitServer(
        f"the server of {name} ignores range requests: use one that takes them, or download the file"
    )


def _lasting_error(name: str, error: Exception) -> Exception | None:
    """What to raise at once, if trying again cannot help."""
    status = _status_of(error)
    if isinstance(error, FileNotFoundError) or status in _GONE:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if isinstance(error, (*_MISSING, UnfitServer)):
        return error
    if status is not None and (status >= 500 or status in _BUSY_STATUSES):
        return None
    if "RequestTimeout" in repr(error.__cause__):
        return None  # S3 gives this one the status 400.
    refused = status is not None and status >= 400
    misused = isinstance(error, PermissionError | ValueError | TypeError | NotImplementedError)
    if refused or misused or "Credential" in type(error).__name__:
        # Not a PermissionError: with an expired token every sample would fail, and none is at fault.
        return ConnectionError(f"cannot read {name}: {_describe(error)}")
    return None


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, from where aiohttp, gcsfs or botocore keeps it."""
    for each in (error, error.__cause__ or error):
        fields = vars(each)
        response = fields.get("response")
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = fields.get("status", fields.get("code"))
        if isinstance(status, int) and status >= 100:
            return status
    return None


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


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
