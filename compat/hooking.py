"""Puts hooks in the place of other libraries' functions, only while a batch is being made.

Several threads may make batches at once, so a hook stays until the last of them is done. Each kind of hook
has a context variable, and must do nothing where that is not set, as on any other thread.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..compiler.provenance import STANDS_FOR

lock = threading.Lock()  # Hold it while making hooks that are shared.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Hook:
    """Replaces one function of a class, a module or a dict, unless the user has."""

    def __init__(self, owner: Any, name: Any, function: Callable[..., Any], original: object) -> None:
        setattr(function, STANDS_FOR, (function, original))
        self._name, self._function, self._original = name, function, original
        self._members = members_of(owner)
        self._set = partial(setattr, owner) if isinstance(owner, type) else self._members.__setitem__
        self._users = 0

    def install(self) -> None:
        self._users += 1
        if self._users == 1 and self._members.get(self._name) is self._original:
            self._set(self._name, self._function)

    def uninstall(self) -> None:
        self._users -= 1
        if not self._users and self._members.get(self._name) is self._function:
            self._set(self._name, self._original)


def members_of(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})


class Hooked:
    """A context in which the hooks are in place, and `variable` has `value`.

    It is a class because `contextmanager` assigns to an exception that passes through, which may be frozen.
    """

    def __init__(self, hooks: Sequence[Hook], variable: ContextVar[Any], value: object) -> None:
        self._hooks, self._variable, self._value = hooks, variable, value

    def __enter__(self) -> None:
        with lock:
            for hook in self._hooks:
                hook.install()
        self._token = self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)
        with lock:
            for hook in self._hooks:
                hook.uninstall()
