"""Serves ranges of a folder's files on loopback, each after a delay, for `storage.py`. It prints its URL.

It shares the cores with the loader, as real storage would not, so it does as little as HTTP allows.
"""

import asyncio
import mmap
import os
import re
import sys
from functools import cache
from pathlib import Path

import uvloop

FOLDER, DELAY_S = Path(sys.argv[1]), float(sys.argv[2]) / 1000


@cache
def contents(name: str) -> memoryview:
    with open(FOLDER / name, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._request = transport, b""

    def data_received(self, data: bytes) -> None:
        self._request += data
        if self._request.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(DELAY_S, self._answer, self._request.decode())
            self._request = b""

    def _answer(self, request: str) -> None:
        method, path, _ = request.split(" ", 2)
        try:
            status, body = "200 OK", contents(Path(path).name)
        except OSError:
            status, body = "404 Not Found", memoryview(b"")
        if body and (wanted := re.search(r"Range: bytes=(\d+)-(\d+)", request)):
            start, total, body = int(wanted[1]), len(body), body[int(wanted[1]) : int(wanted[2]) + 1]
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{start + len(body) - 1}/{total}"
        head = f"HTTP/1.1 {status}\r\nETag: {os.getpid()}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        if not self._transport.is_closing():
            self._transport.writelines([head, body] if method == "GET" else [head])


async def serve() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve())
