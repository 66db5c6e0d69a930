"""A short cut for the one request that training repeats without end: a plain GET that succeeds.

A general HTTP client spends a third as much CPU on an image as decoding it does, and botocore more than
all of it. Any other answer (a redirect, a refusal, a compressed or chunked body) is left to fsspec.
"""

from __future__ import annotations

import asyncio
import re
import ssl
import time
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, cast
from urllib.parse import urlsplit

BUSY_STATUSES = (408, 425, 429)

_MAX_HEAD_BYTES = 16 << 10
_MAX_BODY_BYTES = 1 << 30
_MAX_IDLE = 128
_MAX_IDLE_S = 30.0  # Firewalls forget a quiet connection, and tell neither end.
_CONNECT_TIMEOUT_S = 5.0
_ONE_FILES_STATUSES = (404, 410, 416)  # They say nothing of the next request.
_STATUS = re.compile(rb"http/1\.[01] (\d{3})\b")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,12}) *\r\n")
_RANGE_START = re.compile(rb"\r\ncontent-range: *bytes (\d{1,20})-")

Span = tuple[int, int] | None  # An offset and a size, or the whole file.


class _Origin(NamedTuple):
    host: str
    port: int
    is_secure: bool


class Connection(asyncio.BufferedProtocol):
    """One request at a time. Its answer is the body, or the status of any other reply, or 0 for none."""

    def __init__(self) -> None:
        self.is_open = True
        self.heard_at = 0.0
        self._answer: asyncio.Future[bytes | int] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._buffer, self._filled = bytearray(), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def ask(self, request: bytes, span: Span, silence_s: float) -> asyncio.Future[bytes | int]:
        self._span, self._answer = span, asyncio.get_running_loop().create_future()
        self._body: slice | None = None  # Where it lies in the buffer, once the head has come.
        self._buffer = bytearray(_MAX_HEAD_BYTES + (span[1] if span else 0))
        self._transport.write(request)
        self.heard_at = time.monotonic()
        self._watch(self._answer, silence_s)
        return self._answer

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer or bytearray(1))[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._answer is None:  # Nothing was asked.
            return self.close()
        self._filled += nbytes
        self.heard_at = time.monotonic()
        if self._body is None:
            self._read_head()
        if self._body is not None and self._answer is not None and self._filled >= self._body.stop:
            is_reusable = self._stays_open and self._filled == self._body.stop
            self._finish(bytes(memoryview(self._buffer)[self._body]), reuse=is_reusable)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def close(self) -> None:
        self._finish(0, reuse=False)

    def _watch(self, answer: asyncio.Future[bytes | int], silence_s: float) -> None:
        """A slow link may take any time over a body, as long as some of it keeps coming."""
        if (left_s := self.heard_at + silence_s - time.monotonic()) > 0:
            self._timer = answer.get_loop().call_later(left_s, self._watch, answer, silence_s)
        elif not answer.done():
            answer.set_exception(TimeoutError("the server did not answer in time"))

    def _read_head(self) -> None:
        end = self._buffer.find(b"\r\n\r\n", 0, min(self._filled, _MAX_HEAD_BYTES))
        if end < 0:
            return self.close() if self._filled >= _MAX_HEAD_BYTES else None
        head = bytes(self._buffer[: end + 2]).lower()
        status = int(found[1]) if (found := _STATUS.match(head)) else 0
        size = self._plain_body_size(status, head)
        if size is None:
            return self._finish(status, reuse=False)
        self._body = slice(end + 4, end + 4 + size)
        self._stays_open = head.startswith(b"http/1.1") and b"close\r\n" not in head
        if self._body.stop > len(self._buffer):  # The transport may still hold a view of the old one.
            self._buffer = self._buffer + bytes(self._body.stop - len(self._buffer))

    def _plain_body_size(self, status: int, head: bytes) -> int | None:
        length = _LENGTH.search(head)
        if length is None or b"-encoding:" in head:
            return None
        size = int(length[1])
        if self._span is None:
            return size if status == 200 and size <= _MAX_BODY_BYTES else None
        start = _RANGE_START.search(head)
        return size if status == 206 and start and (int(start[1]), size) == self._span else None

    def _finish(self, answer: bytes | int, *, reuse: bool) -> None:
        waiting, self._answer, self._buffer, self._filled = self._answer, None, bytearray(), 0
        if self._timer is not None:
            self._timer.cancel()
        if self.is_open and not reuse:
            self.is_open = False
            self._transport.abort()
        if waiting is not None and not waiting.done():
            waiting.set_result(answer)


class DirectReader:
    """It belongs to one event loop."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        if "user-agent" not in map(str.lower, headers):  # Some sites turn away a client with no name.
            headers = {**headers, "User-Agent": "feedline"}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        self._idle: dict[_Origin, list[Connection]] = {}
        self._idle_count = 0
        self._proven: set[_Origin] = set()
        self._unfit: set[_Origin] = set()

    async def get(self, url: str, span: Span, silence_s: float) -> bytes | None:
        """None if fsspec is to try instead. Raises if the server is busy or silent."""
        origin, start = _parse(url)
        connection = None if origin in self._unfit else self._reused(origin) or await self._connect(origin)
        if connection is None:
            return None
        wanted = b"Range: bytes=%d-%d\r\n" % (span[0], sum(span) - 1) if span else b""
        try:
            answer = await connection.ask(b"%b%b%b\r\n" % (start, self._headers, wanted), span, silence_s)
        except BaseException:
            connection.close()
            raise
        if isinstance(answer, bytes):
            self._proven.add(origin)
            self._keep(origin, connection)
            return answer
        if answer >= 500 or answer in BUSY_STATUSES:
            raise ConnectionError(f"the server answered {answer}")
        if answer not in (0, 206, *_ONE_FILES_STATUSES):
            self._give_up_on(origin)
        return None

    def close_idle(self) -> None:
        for connections in self._idle.values():
            for connection in connections:
                connection.close()
        self._idle, self._idle_count = {}, 0

    def _give_up_on(self, origin: _Origin) -> None:
        if origin not in self._proven:
            self._unfit.add(origin)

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
        opening = asyncio.get_running_loop().create_connection(
            Connection, origin.host, origin.port, ssl=self._tls if origin.is_secure else None
        )
        try:
            return (await asyncio.wait_for(opening, _CONNECT_TIMEOUT_S))[1]
        except (OSError, asyncio.TimeoutError):  # fsspec may know of another certificate or route.
            self._give_up_on(origin)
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
