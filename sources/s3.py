"""S3 through s3fs, which signs a URL so that most reads need nothing more of it."""

from __future__ import annotations

import time
import urllib.request
from collections.abc import Mapping
from typing import Any

import fsspec.config

from .remote import RemoteStorage
from .remote_client import IN_FLIGHT, Client

S3_SCHEMES = ("s3", "s3a")

_SIGN_AGAIN_AFTER_S = 300.0  # botocore renews temporary credentials at least 10 minutes before they end.


def with_s3_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """s3fs would have 10 connections, and ask for an object's size before it reads all of it."""
    configured = {**fsspec.config.conf.get("s3", {}), **settings}.get("config_kwargs") or {}
    return {
        "max_concurrency": 1,
        **settings,
        "config_kwargs": {"max_pool_connections": IN_FLIGHT, **configured},
    }


class S3Client(Client):
    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._signed: dict[str, tuple[float, str]] = {}

    def _direct_headers(self) -> Mapping[str, str] | None:
        s3 = self.filesystem
        has_own_tls = "verify" in s3.client_kwargs or "client_cert" in s3.config_kwargs
        has_proxy = {"http", "https"} & set(
            s3.config_kwargs.get("proxies", urllib.request.getproxies()) or ()
        )
        return None if s3.req_kw or s3.s3_additional_kwargs or has_own_tls or has_proxy else {}

    def _ready_url(self, name: str) -> str | None:
        signed_at, url = self._signed.get(name, (0.0, None))
        return url if time.time() - signed_at <= _SIGN_AGAIN_AFTER_S else None

    async def _direct_url(self, name: str, *, is_reused: bool) -> str | None:
        if url := self._ready_url(name):
            return url
        await self._connect()
        signer = await self.filesystem.get_s3(self.filesystem.split_path(name)[0])
        signer.meta.events.register("choose-signer.s3.GetObject", _keep_version_4, unique_id=__name__)
        signed: str = await self.call("url", name)
        if is_reused:
            self._signed[name] = time.time(), signed
        return signed


class S3Storage(RemoteStorage):
    _client_class = S3Client


def _keep_version_4(signature_version: object, **_: object) -> object:
    """For URLs, botocore goes back to version 2 of the signature, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None
