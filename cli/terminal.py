"""Keeps text that came from users or peers from acting on a terminal."""

from __future__ import annotations

from rich.console import Console

from ..server.text import plain

__all__ = ["console", "plain"]


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)
