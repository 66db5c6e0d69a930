"""Plain HTTP: names are quoted, folders are pages of links, and not every server takes ranges."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from .remote import RemoteStorage
from .remote_client import Client, ranges_refused


class WebClient(Client):
    def _direct_headers(self) -> Mapping[str, str] | None:
        options = {name: value for name, value in self.filesystem.storage_options.items() if value}
        headers = options.pop("headers", {})
        is_plain = not options and all(f"{name}{value}".isprintable() for name, value in headers.items())
        return headers if is_plain and not {"host", "range"} & set(map(str.lower, headers)) else None

    async def _direct_url(self, name: str, *, is_reused: bool) -> str | None:
        url = self.filesystem.encode_url(name)
        return None if url.user else str(url)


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
        # fsspec would find out only by downloading the whole file.
        self._for_each(_try_a_range, [name])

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


async def _try_a_range(client: Client, name: str) -> None:
    web = client.filesystem
    options = {**web.kwargs, "headers": {**web.kwargs.get("headers", {}), "Range": "bytes=0-0"}}
    session = await web.set_session()
    async with session.get(web.encode_url(name), **options) as response:
        response.raise_for_status()
        if response.status == 200 and response.content_length not in (0, 1):
            raise ranges_refused(name)
