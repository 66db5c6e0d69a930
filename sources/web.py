"""Plain HTTP: names are quoted, folders are pages of links, and not every server takes ranges."""

from __future__ import annotations

import html
import os
from typing import Any
from urllib.parse import quote, unquote

from .remote import Client, RemoteStorage, ranges_refused


class WebStorage(RemoteStorage):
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
