"""Ties an exception to the sample that raised it, without changing its type or arguments."""

from __future__ import annotations

import reprlib

_ATTRIBUTE = "_feedline_culprit"


def blame(error: BaseException, index: object, name: str | None = None) -> None:
    """Record that `error` came from the sample at `index`, stored as `name` (a file, say)."""
    blame_on(error, f"sample {reprlib.repr(index)}" + (f" ({name!r})" if name else ""))


def blame_on(error: BaseException, culprit: str) -> None:
    """Record what was being loaded. The innermost record wins, being the most exact."""
    vars(error).setdefault(_ATTRIBUTE, culprit)  # Not setattr, which frozen classes refuse.


def culprit_of(error: BaseException) -> str | None:
    return vars(error).get(_ATTRIBUTE)


def take_culprit(error: BaseException) -> str | None:
    """Leave `error` as it was raised: the same object may be raised again for another sample."""
    culprit: str | None = vars(error).pop(_ATTRIBUTE, None)
    return culprit
