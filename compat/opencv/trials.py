"""Compares a shortcut with the installed library, whose bits may depend on its release and the processor."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ...transforms.backends.choice import vector_level
from ...transforms.core.program import Array
from ..warning import warn

# The vector level while the hooks are active. It is found once a batch, as that reads the environment.
batch_level: ContextVar[str | None] = ContextVar("feedline_opencv_hooks", default=None)


class Declined(Exception):
    """Raised by a shortcut for a call that it leaves to the library."""


class Trials:
    """The trials of one function of a library. Each is made once, when it is first needed."""

    def __init__(self, path: str, original: Callable[..., Any], trial: Callable[..., bool]) -> None:
        self.original = original
        self._path, self._trial = path, trial
        self.forget()

    def forget(self) -> None:
        self._passed: dict[Hashable, bool] = {}
        self._has_warned = False

    def passes(self, *case: Hashable) -> bool:
        """Whether `trial(original, *case)` is true."""
        passed = self._passed  # Another thread may forget it.
        if case not in passed:
            try:
                passed[case] = self._trial(self.original, *case)
            except Exception:
                passed[case] = False
        return passed[case]

    def require(self, *case: Hashable) -> None:
        """Raise `Declined` unless the case passes."""
        if self.passes(*case):
            return
        if not self._has_warned:
            self._has_warned = True
            warn(f"Feedline does not match the pixels of the installed {self._path}, so it runs as written")
        raise Declined


def native_level() -> str:
    level = batch_level.get() or vector_level()
    if level is None:
        raise Declined
    return level


def noise(*shape: int) -> Array:
    """A made-up image, on which any difference in arithmetic soon shows."""
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def are_identical(ours: Array, theirs: Array) -> bool:
    layouts = [(type(each), each.dtype, each.shape, each.strides) for each in (ours, theirs)]
    return layouts[0] == layouts[1] and ours.tobytes() == theirs.tobytes()
