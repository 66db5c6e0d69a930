"""A connection of the short cut in `direct.py`. It takes a plain GET's body, and understands no more."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable
from typing import cast

NO_REPLY = 0

_MAX_HEAD_BYTES = 16 << 10
_MAX_BODY_BYTES = 1 << 30
_STATUS = re.compile(rb"http/1\.[01] (\d{3})\b")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,12}) *\r\n")
_RANGE_START = re.compile(rb"\r\ncontent-range: *bytes (\d{1,20})-")

Span = tuple[int, int] | None  # An offset and a size, or the whole file.
Reply = bytes | int  # The body, or the status of any other reply, or NO_REPLY.


class Connection(asyncio.BufferedProtocol):
    """One request at a time."""

    def __init__(self, scratch: bytearray) -> None:
        """A loop's connections may share `scratch`, which so stays in the processor's cache."""
        self.is_open = True
        self.heard_at = 0.0
        self._scratch, self._view = scratch, memoryview(scratch)
        self._on_reply: Callable[[Reply], None] | None = None
        self._pieces: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def ask(self, request: bytes, span: Span, on_reply: Callable[[Reply], None]) -> None:
        self._span, self._on_reply = span, on_reply
        self._head: bytes | None = b""  # What has come of it, until it is whole.
        self.heard_at = time.monotonic()
        self._transport.write(request)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._view

    def buffer_updated(self, nbytes: int) -> None:
        if self._on_reply is None:  # Nothing was asked.
            return self.close()
        self.heard_at = time.monotonic()
        start = 0 if self._head is None else self._read_head(self._head, nbytes)
        if start is None:
            return None
        end = min(nbytes, start + self._bytes_left)
        self._pieces.append(self._view[start:end].tobytes())
        self._bytes_left -= end - start
        if not self._bytes_left:
            self._finish(b"".join(self._pieces), reuse=self._stays_open and end == nbytes)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def close(self, reply: int = NO_REPLY) -> None:
        self._finish(reply, reuse=False)

    def _read_head(self, earlier: bytes, nbytes: int) -> int | None:
        """Where the body starts in the scratch, if it has started and is wanted."""
        data = earlier + self._view[:nbytes] if earlier else self._scratch
        arrived = len(earlier) + nbytes
        end = data.find(b"\r\n\r\n", 0, min(arrived, _MAX_HEAD_BYTES))
        if end < 0:
            self._head = bytes(data[:arrived])
            if arrived >= _MAX_HEAD_BYTES:
                self.close()
            return None
        head = bytes(data[: end + 2]).lower()
        status = int(found[1]) if (found := _STATUS.match(head)) else NO_REPLY
        size = self._plain_body_size(status, head)
        if size is None:
            self.close(status)
            return None
        self._head, self._bytes_left = None, size
        self._stays_open = head.startswith(b"http/1.1") and b"close\r\n" not in head
        return end + 4 - len(earlier)

    def _plain_body_size(self, status: int, head: bytes) -> int | None:
        length = _LENGTH.search(head)
        if length is None or b"-encoding:" in head:
            return None
        size = int(length[1])
        if self._span is None:
            return size if status == 200 and size <= _MAX_BODY_BYTES else None
        start = _RANGE_START.search(head)
        return size if status == 206 and start and (int(start[1]), size) == self._span else None

    def _finish(self, reply: Reply, *, reuse: bool) -> None:
        on_reply, self._on_reply, self._pieces = self._on_reply, None, []
        if self.is_open and not reuse:
            self.is_open = False
            self._transport.abort()
        if on_reply is not None:
            on_reply(reply)
