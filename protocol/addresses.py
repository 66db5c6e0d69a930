"""Service addresses as people type them."""

from __future__ import annotations

import os
import re
import tempfile
from dataclasses import dataclass

DEFAULT_PORT = 7410
DEFAULT_ADDRESS = f"tcp://127.0.0.1:{DEFAULT_PORT}"
WILDCARD_HOSTS = ("*", "0.0.0.0", "[::]")

_TCP = re.compile(r"(?:tcp://)?(?P<host>\[[0-9A-Fa-f:.]+\]|\*|[\w.-]+)(?::(?P<port>\d{1,5}|\*))?/?")
_MAX_TEMP_FOLDER_BYTES = 60  # A Unix socket's whole path has about 100.


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0 binds to any free port.

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> Address:
        match = _TCP.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is not None:
            port = int((match["port"] or str(default_port)).replace("*", "0"))
            if port <= 65535:
                return cls(match["host"], port)
        raise ValueError(f"{text!r} is not a service address: write it as tcp://HOST:PORT")

    def __str__(self) -> str:
        return f"tcp://{self.host}:{self.port}"


def chosen_transport() -> str:
    transport = os.environ.get("FEEDLINE_TRANSPORT") or "auto"
    if transport not in ("auto", "tcp", "relay"):
        raise ValueError(f"FEEDLINE_TRANSPORT must be 'auto', 'tcp' or 'relay', not {transport!r}")
    return transport


def forces_tcp() -> bool:
    return chosen_transport() != "auto"


def make_socket_folder() -> str:
    """A new folder of mode 0700 whose path is short enough for Unix sockets."""
    too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMP_FOLDER_BYTES
    return tempfile.mkdtemp(prefix="feedline-", dir="/tmp" if too_long else None)
