"""A short cut for the one request that training repeats without end: a plain GET that succeeds.

A general HTTP client spends a third as much CPU on an image as decoding it does, and botocore more than
all of it. Even a task and a timer for each request cost a tenth, so this runs on callbacks. Any other answer
(a redirect, a refusal, a compressed or chunked body) is left to fsspec.
"""

from __future__ import annotations

import asyncio
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cached_property, lru_cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

from .direct_connection import NO_REPLY, Connection, Reply, Span
from .storage import StorageSilent

BUSY_STATUSES = (408, 425, 429)

_MAX_IDLE = 128
_MAX_IDLE_S = 30.0  # Firewalls forget a quiet connection, and tell neither end.
_CONNECT_TIMEOUT_S = 5.0
_SCRATCH_BYTES = 512 << 10
_ONE_FILES_STATUSES = (404, 410, 416)  # They say nothing of the next request.
_SILENT, _ABANDONED = -1, -2

Answer = bytes | OSError | None  # An error if the server is busy or silent. None if fsspec is to try instead.


class _Origin(NamedTuple):
    host: str
    port: int
    is_secure: bool


_ELSEWHERE = _Origin("", 0, False)  # For a request that only takes its turn here.


class _Request(NamedTuple):
    origin: _Origin
    start: bytes
    span: Span
    on_answer: Callable[[Answer], None]


class DirectReader:
    """It belongs to one event loop."""

    def __init__(self, headers: Mapping[str, str], most_in_flight: int, silence_s: float) -> None:
        if "user-agent" not in map(str.lower, headers):  # Some sites turn away a client with no name.
            headers = {**headers, "User-Agent": "feedline"}
        self.silence_s = silence_s
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        self._places = most_in_flight  # Less those that are lent.
        self._scratch = bytearray(_SCRATCH_BYTES)
        self._waiting: deque[_Request] = deque()
        self._connecting: dict[asyncio.Task[Connection | None], _Request] = {}
        self._busy: set[Connection] = set()
        self._idle: dict[_Origin, list[Connection]] = {}
        self._idle_count = 0
        self._proven: set[_Origin] = set()
        self._failed = {_ELSEWHERE}
        self._watch: asyncio.TimerHandle | None = None

    def ask(self, url: str, span: Span, on_answer: Callable[[Answer], None]) -> None:
        """Requests are sent in the order of asking. `on_answer` is called once, on the loop."""
        self._waiting.append(_Request(*_parse(url), span, on_answer))
        self._send_waiting()

    async def get(self, url: str, span: Span) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.ask(url, span, lambda given: None if answer.done() else answer.set_result(given))
        return await answer

    @asynccontextmanager
    async def lend_place(self) -> AsyncIterator[None]:
        """So that a request made in another way counts against the limit too."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def take(_: Answer) -> None:
            if not turn.cancelled():
                self._places -= 1
                turn.set_result(None)

        self._waiting.appendleft(_Request(_ELSEWHERE, b"", None, take))
        self._send_waiting()
        try:
            await turn
            yield
        finally:
            if not turn.cancel() and not turn.cancelled():
                self._places += 1
                self._send_waiting()

    def abandon(self) -> None:
        """Answer every request with `StorageSilent`."""
        unsent = [*self._connecting.values(), *self._waiting]
        self._waiting.clear()
        for task in self._connecting:
            task.cancel()
        self._connecting = {}
        for connection in list(self._busy):
            connection.close(_ABANDONED)
        for request in unsent:
            request.on_answer(StorageSilent())

    def close_idle(self) -> None:
        for connections in self._idle.values():
            for connection in connections:
                connection.close()
        self._idle, self._idle_count = {}, 0

    def _send_waiting(self) -> None:
        while self._waiting and len(self._busy) + len(self._connecting) < self._places:
            request = self._waiting.popleft()
            if request.origin in self._failed and request.origin not in self._proven:
                request.on_answer(None)
            elif connection := self._reused(request.origin):
                self._send(connection, request)
            else:
                task = asyncio.ensure_future(self._connect(request.origin))
                self._connecting[task] = request
                task.add_done_callback(self._on_connected)

    def _on_connected(self, task: asyncio.Task[Connection | None]) -> None:
        request = self._connecting.pop(task, None)
        connection = None if task.cancelled() else task.result()
        if request is None:  # It was abandoned.
            if connection is not None:
                connection.close()
        elif connection is not None and connection.is_open:
            self._send(connection, request)
        else:
            request.on_answer(None)
            self._send_waiting()

    def _send(self, connection: Connection, request: _Request) -> None:
        span = request.span
        wanted = b"Range: bytes=%d-%d\r\n" % (span[0], sum(span) - 1) if span else b""
        text = b"%b%b%b\r\n" % (request.start, self._headers, wanted)
        self._busy.add(connection)
        connection.ask(text, span, partial(self._on_reply, connection, request))
        if self._watch is None:
            self._watch_for_silence()

    def _on_reply(self, connection: Connection, request: _Request, reply: Reply) -> None:
        self._busy.remove(connection)
        if not self._busy and self._watch is not None:
            self._watch.cancel()
            self._watch = None
        if isinstance(reply, bytes):
            self._proven.add(request.origin)
            self._keep(request.origin, connection)
            request.on_answer(reply)
        else:
            request.on_answer(self._trouble_in(reply, request.origin))
        self._send_waiting()

    def _trouble_in(self, status: int, origin: _Origin) -> OSError | None:
        if status == _ABANDONED:
            return StorageSilent()
        if status == _SILENT:
            return TimeoutError("the server did not answer in time")
        if status >= 500 or status in BUSY_STATUSES:
            return ConnectionError(f"the server answered {status}")
        if status not in (NO_REPLY, 206, *_ONE_FILES_STATUSES):
            self._failed.add(origin)
        return None

    def _watch_for_silence(self) -> None:
        """A slow link may take any time over a body, as long as some of it keeps coming."""
        self._watch = asyncio.get_running_loop().call_later(self.silence_s / 16, self._watch_for_silence)
        too_early = time.monotonic() - self.silence_s
        for connection in [each for each in self._busy if each.heard_at < too_early]:
            connection.close(_SILENT)

    def _reused(self, origin: _Origin) -> Connection | None:
        while self._idle.get(origin):
            self._idle_count -= 1
            connection = self._idle[origin].pop()
            if connection.is_open and time.monotonic() - connection.heard_at < _MAX_IDLE_S:
                return connection
            connection.close()
        return None

    def _keep(self, origin: _Origin, connection: Connection) -> None:
        if self._idle_count >= _MAX_IDLE:  # Those of servers that are never asked again would stay for good.
            self.close_idle()
        self._idle.setdefault(origin, []).append(connection)
        self._idle_count += 1

    async def _connect(self, origin: _Origin) -> Connection | None:
        try:
            opening = asyncio.get_running_loop().create_connection(
                partial(Connection, self._scratch),
                origin.host,
                origin.port,
                ssl=self._tls if origin.is_secure else None,
            )
            return (await asyncio.wait_for(opening, _CONNECT_TIMEOUT_S))[1]
        except Exception:  # fsspec may know of another certificate or route, or else will say what is wrong.
            self._failed.add(origin)
            return None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


@lru_cache(maxsize=4096)
def _parse(url: str) -> tuple[_Origin, bytes]:
    """Where to connect, and the start of a request. `url` is quoted already."""
    parts = urlsplit(url)
    is_secure = parts.scheme == "https"
    target = f"{parts.path or '/'}{'?' * bool(parts.query)}{parts.query}"
    start = f"GET {target} HTTP/1.1\r\nHost: {parts.netloc}\r\nAccept-Encoding: identity\r\n"
    return _Origin(parts.hostname or "", parts.port or (443 if is_secure else 80), is_secure), start.encode()
