"""Keeps text that came from users or peers from acting on a terminal."""

from __future__ import annotations

from rich.console import Console


def plain(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)
