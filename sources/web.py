"""Plain HTTP: names are quoted, folders are pages of links, and not every server takes ranges."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from .direct_connection import Span
from .remote import RemoteStorage
from .remote_client import PAST_THE_END, SILENCE_S, Client, ranges_refused

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d*)")
_URLS_KEPT = 4096


class WebClient(Client):
    def __init__(self, filesystem: Any) -> None:
        import aiohttp

        super().__init__(filesystem)
        # aiohttp's own limit is on the whole request: too long for silence, too short for a slow link.
        limits = aiohttp.ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
        filesystem.client_kwargs = {"timeout": limits, **filesystem.client_kwargs}
        self._quoted = lru_cache(_URLS_KEPT)(self._quote)

    async def _read_with_library(self, name: str, span: Span) -> bytes:
        if span is None:
            body: bytes = await self.call("cat_file", name)
            return body
        data, (offset, size), is_last = b"", span, False
        while len(data) < size and not is_last:  # A server may send less than it was asked for.
            piece, is_last = await self._read_piece(name, offset + len(data), size - len(data))
            data += piece
        return data

    async def _read_piece(self, name: str, offset: int, size: int) -> tuple[bytes, bool]:
        """And whether the file ends there. fsspec would take any body for the range, even a whole file."""
        web = self.filesystem
        asked = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        options = {**web.kwargs, "headers": {**web.kwargs.get("headers", {}), **asked}}
        session = await web.set_session()
        async with session.get(web.encode_url(name), **options) as response:
            if response.status == PAST_THE_END:
                return b"", True
            response.raise_for_status()
            sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
            if sent is None:
                if offset or response.content_length is None or response.content_length > size:
                    raise ranges_refused(name)
                return await response.read(), True
            start, end = int(sent[1]), int(sent[2]) + 1
            if start == offset < end <= offset + size and len(piece := await response.read()) == end - start:
                return piece, str(end) == sent[3]
            raise ConnectionError(f"the answer to {asked['Range']} was cut short, or of other bytes")

    def _direct_headers(self) -> Mapping[str, str] | None:
        options = {name: value for name, value in self.filesystem.storage_options.items() if value}
        headers = options.pop("headers", {})
        is_plain = not options and all(f"{name}{value}".isprintable() for name, value in headers.items())
        return headers if is_plain and not {"host", "range"} & set(map(str.lower, headers)) else None

    def _ready_url(self, name: str) -> str | None:
        return self._quoted(name)

    def _quote(self, name: str) -> str | None:
        url = self.filesystem.encode_url(name)
        return None if url.user or url.password else str(url)


class WebStorage(RemoteStorage):
    _client_class = WebClient

    def join(self, folder: str, relative: str) -> str:
        return super().join(folder, quote(os.fsencode(relative)))

    def split_suffix(self, name: str) -> tuple[str, str, str]:
        path, mark, query = name.partition("?")
        return *os.path.splitext(path), mark + query

    def is_pattern(self, name: str) -> bool:
        return "*" in name.partition("?")[0]

    def require_ranges(self, name: str) -> None:
        self.read_range(name, 0, 1)

    async def _info(self, client: Client, name: str) -> Any:
        try:
            info = await client.call("info", name)
        except FileNotFoundError as error:  # fsspec says that of every failure, a busy server's too.
            raise error.__cause__ or error from None
        is_folder = info.get("url", name).partition("?")[0].endswith("/")
        return {**info, "type": "directory"} if is_folder else info

    def _plain(self, name: str) -> str:
        return unquote(name, errors="surrogateescape")

    def _name_in(self, folder: str, path: str) -> str:
        link = super()._name_in(folder, html.unescape(path).replace("/./", "/"))
        return "" if "?" in link or "#" in link else self._plain(link)
