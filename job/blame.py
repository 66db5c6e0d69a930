"""Ties an exception to the sample that raised it, without changing its type or arguments."""

from __future__ import annotations

import contextlib
import reprlib

_ATTRIBUTE = "_feedline_culprit"


def blame(error: BaseException, index: object, name: str | None = None) -> None:
    """Record that `error` came from the sample at `index`, stored as `name` (a file, say)."""
    blame_on(error, f"sample {reprlib.repr(index)}" + (f" ({name!r})" if name else ""))


def blame_on(error: BaseException, culprit: str) -> None:
    """Record what was being loaded. The innermost record wins, being the most exact."""
    if culprit_of(error) is None:
        with contextlib.suppress(AttributeError):  # Frozen exception classes take no attributes.
            setattr(error, _ATTRIBUTE, culprit)


def culprit_of(error: BaseException) -> str | None:
    return getattr(error, "__dict__", {}).get(_ATTRIBUTE)
