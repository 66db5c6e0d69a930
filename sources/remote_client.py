"""One process's requests to one store: many in flight, each tried again while its trouble may pass."""

from __future__ import annotations

import asyncio
import errno
import os
import random
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import fsspec.asyn

from .direct import BUSY_STATUSES, Answer, DirectReader
from .direct_connection import Span
from .redaction import redacted
from .storage import StorageSilent

_Result = TypeVar("_Result")
_Try = Callable[[], Awaitable[_Result]]
_Request = tuple[str, _Try[_Result]]  # With its file's name.

IN_FLIGHT = 64  # Requests at once, from one process to one store.
TRIES = 8
FIRST_PAUSE_S = 0.1  # Each pause is about twice the one before.
SILENCE_S = 60.0
PATIENCE_S = 120.0  # For one request's tries, and for a store from which nothing but silence comes.

MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
GONE = (404, 410)
PAST_THE_END = 416
_SLOWEST_BYTES_PER_S = 16 << 10  # For one request of many, where its progress cannot be seen.


class _Outcome(Generic[_Result]):
    """A future with nothing but waiting, at a fifth of the cost."""

    __slots__ = ("_error", "_pending", "_value")

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def set_result(self, value: _Result) -> None:
        self._value = value
        self._pending.release()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self._pending.release()

    def result(self) -> _Result:
        with self._pending:
            if self._error is not None:
                raise self._error
            return self._value


class Client:
    """Requests run on fsspec's event loop, in its own thread."""

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem
        self._is_async = filesystem.async_impl and filesystem.loop is not None
        self._loop = filesystem.loop if self._is_async else fsspec.asyn.get_loop()
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "feedline-storage")  # They start only if needed.
        self._places = asyncio.Semaphore(IN_FLIGHT)
        self._connecting, self._is_connected = asyncio.Lock(), False
        self._tasks: set[asyncio.Task[None]] = set()  # The loop does not keep them alive.
        self._silent_since: float | None = None  # The first time-out since anything else came of a request.
        headers = self._direct_headers()
        self._direct = None if headers is None else DirectReader(headers, IN_FLIGHT, SILENCE_S)
        self._jitter = random.Random()  # The global generator's draws are the user's.

    def path_of(self, name: str) -> str:
        path: str = self.filesystem._strip_protocol(name)
        return path

    def start(self, requests: Sequence[_Request[_Result]]) -> list[Callable[[], _Result]]:
        """Each result waits for one request's outcome."""
        outcomes: list[_Outcome[_Result]] = [_Outcome() for _ in requests]

        def begin() -> None:
            for (name, request), outcome in zip(requests, outcomes, strict=True):
                self._settle(outcome, name, partial(self._by_library, request))

        self._loop.call_soon_threadsafe(begin)
        return [outcome.result for outcome in outcomes]

    def start_reads(self, parts: Sequence[tuple[str, Span]]) -> list[Callable[[], bytes]]:
        """The same for reads, nearly all of which take the short cut and need no task."""
        outcomes: list[_Outcome[bytes]] = [_Outcome() for _ in parts]

        def begin() -> None:
            for (name, span), outcome in zip(parts, outcomes, strict=True):
                try:
                    if self._direct and (not span or span[1]) and (url := self._ready_url(name)):
                        self._direct.ask(url, span, partial(self._on_answer, outcome, name, span))
                        continue
                except Exception:  # A malformed URL, say. The long way meets it too, and reports it.
                    pass
                self._settle(outcome, name, partial(self._read, name, span))

        self._loop.call_soon_threadsafe(begin)
        return [outcome.result for outcome in outcomes]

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

    def _on_answer(self, outcome: _Outcome[bytes], name: str, span: Span, answer: Answer) -> None:
        if isinstance(answer, bytes):
            self._silent_since = None
            outcome.set_result(answer)
        elif isinstance(answer, StorageSilent) or (answer and self._abandons_all(answer)):
            outcome.set_exception(_abandoned(name))
        else:
            first = partial(self._completed, name, span, answer)
            self._settle(outcome, name, partial(self._read, name, span), first)

    async def _read(self, name: str, span: Span) -> bytes:
        if span and not span[1]:
            return b""
        answer = None
        if self._direct and (url := await self._direct_url(name, is_reused=span is not None)):
            answer = await self._direct.get(url, span)
        return await self._completed(name, span, answer)

    async def _completed(self, name: str, span: Span, answer: Answer) -> bytes:
        if isinstance(answer, OSError):
            raise answer
        if answer is None:
            return await self._by_library(partial(self._read_with_library, name, span))
        return answer

    async def _by_library(self, request: _Try[_Result]) -> _Result:
        async with self._direct.lend_place() if self._direct else nullcontext():
            return await request()

    async def _read_with_library(self, name: str, span: Span) -> bytes:
        limits = {"start": span[0], "end": sum(span)} if span else {}
        timeout_s = SILENCE_S + (span[1] / _SLOWEST_BYTES_PER_S if span else PATIENCE_S)
        try:
            body: bytes = await asyncio.wait_for(self.call("cat_file", name, **limits), timeout_s)
        except Exception as error:
            if status_of(error) == PAST_THE_END:
                return b""
            raise
        if span and len(body) > span[1]:
            raise ranges_refused(name)
        return body

    def _direct_headers(self) -> Mapping[str, str] | None:
        """What a plain GET must carry, or None if the store or its settings need more than that."""
        return None

    def _ready_url(self, name: str) -> str | None:
        """The URL for a plain GET, if it is known without waiting."""
        return None

    async def _direct_url(self, name: str, *, is_reused: bool) -> str | None:
        return self._ready_url(name)

    def _settle(
        self,
        outcome: _Outcome[_Result],
        name: str,
        request: _Try[_Result],
        first: _Try[_Result] | None = None,
    ) -> None:
        async def settle() -> None:
            try:
                outcome.set_result(await self._persist(redacted(name), request, first or request))
                self._silent_since = None
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # Whatever it is, the thread that waits must hear of it.
                outcome.set_exception(error)

        def end(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not self._tasks:
                self._silent_since = None
            if task.cancelled():  # Perhaps before it began.
                outcome.set_exception(_abandoned(name))

        task = self._loop.create_task(settle())
        self._tasks.add(task)
        task.add_done_callback(end)

    def _abandons_all(self, trouble: Exception) -> bool:
        """A silent store fails all its requests together. In turn, each 64 of them would wait a minute."""
        if not _is_silence(trouble):
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = time.monotonic()
        elif time.monotonic() - self._silent_since >= PATIENCE_S:
            self._silent_since = None
            for task in self._tasks - {asyncio.current_task()}:
                task.cancel()
            if self._direct:
                self._direct.abandon()
            return True
        return False

    async def _persist(self, name: str, request: _Try[_Result], first: _Try[_Result]) -> _Result:
        """Its errors show no cause, as a library's would give the URL in full."""
        tries, deadline = 0, None
        while True:
            try:
                async with self._places:
                    deadline = deadline or time.monotonic() + PATIENCE_S
                    return await (request if tries else first)()
            except Exception as error:
                tries += 1
                if self._abandons_all(error):
                    raise _abandoned(name) from None
                if lasting := _lasting_error(name, error):
                    raise lasting from None
                if tries >= TRIES or time.monotonic() > (deadline or 0):
                    kind = StorageSilent if _is_silence(error) else ConnectionError
                    raise kind(f"gave up on {name} after {tries} tries: {_describe(error)}") from None
            await asyncio.sleep(FIRST_PAUSE_S * 2 ** (tries - 1) * self._jitter.uniform(0.5, 1.5))


class UnfitServer(ConnectionError):
    """It cannot serve a dataset, however often it is asked."""


def ranges_refused(name: str) -> UnfitServer:
    return UnfitServer(
        f"the server of {redacted(name)} ignores range requests: use one that takes them, or download it"
    )


def _is_silence(error: Exception) -> bool:
    """By name, as neither botocore's time-outs nor those of Python 3.10's asyncio are the built-in one."""
    return any(kind.__name__.endswith("TimeoutError") for kind in type(error).__mro__)


def _abandoned(name: str) -> StorageSilent:
    return StorageSilent(f"gave up on {redacted(name)}: its server has answered nothing for minutes")


def _lasting_error(name: str, error: Exception) -> Exception | None:
    """What to raise at once, if trying again cannot help."""
    status = status_of(error)
    if isinstance(error, FileNotFoundError) or status in GONE:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if isinstance(error, (*MISSING, UnfitServer)):
        return error
    if status is not None and (status >= 500 or status in BUSY_STATUSES):
        return None
    if "RequestTimeout" in repr(error.__cause__):
        return None  # S3 gives this one the status 400.
    refused = status is not None and status >= 400
    misused = isinstance(error, PermissionError | ValueError | TypeError | NotImplementedError)
    if refused or misused or "Credential" in type(error).__name__:
        # Not a PermissionError: with an expired token every sample would fail, and none is at fault.
        return ConnectionError(f"cannot read {name}: {_describe(error)}")
    return None


def status_of(error: BaseException) -> int | None:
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
    return redacted(f"{type(error).__name__}: {error}") if str(error) else type(error).__name__
