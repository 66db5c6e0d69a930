"""Serves ranges of a folder's files on loopback, each after a delay, for `storage.py`. It prints its URL.

It shares the cores with the loader, as real storage would not, so it does as little as HTTP allows.
"""

import asyncio
import contextlib
import math
import os
import re
import socket
import sys
from functools import cache
from pathlib import Path

import uvloop

FOLDER = Path(sys.argv[1])
DELAY_S = (math.ceil(float(sys.argv[2])) + 1) / 1000  # uvloop's timers may be a millisecond early.
RANGE = re.compile(r"Range: bytes=(\d+)-(\d+)")


@cache
def opened(name: str) -> tuple[int, int]:
    """A descriptor, and the file's size."""
    descriptor = os.open(FOLDER / name, os.O_RDONLY)
    return descriptor, os.fstat(descriptor).st_size


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._request = transport, b""
        self._socket = transport.get_extra_info("socket").dup()

    def connection_lost(self, error: Exception | None) -> None:
        self._socket.close()

    def data_received(self, data: bytes) -> None:
        self._request += data
        if self._request.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(DELAY_S, self._answer, self._request.decode())
            self._request = b""

    def _answer(self, request: str) -> None:
        if self._transport.is_closing():
            return
        method, path, _ = request.split(" ", 2)
        try:
            status, start, (file, size) = "200 OK", 0, opened(path.rpartition("/")[2])
        except OSError:
            status, start, file, size = "404 Not Found", 0, -1, 0
        if size and (wanted := RANGE.search(request)):
            start, end = int(wanted[1]), min(int(wanted[2]) + 1, size)
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{end - 1}/{size}"
            size = end - start
        head = f"HTTP/1.1 {status}\r\nETag: {os.getpid()}\r\nContent-Length: {size}\r\n\r\n".encode()
        if method != "GET" or not size:
            return self._transport.write(head)
        # The last reply has been read, so the socket has room for a head. sendfile saves a copy of the body.
        sent = 0
        with contextlib.suppress(OSError):
            self._socket.sendall(head, socket.MSG_MORE)
            sent = os.sendfile(self._socket.fileno(), file, start, size)
        if sent < size:
            self._transport.write(os.pread(file, size - sent, start + sent))


async def serve() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve())
