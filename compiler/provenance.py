"""Tells whether the code that would run is a library's own, without importing that library."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

# Feedline's wrapper of a method sets this attribute to (wrapper, method), and then counts as that method.
STANDS_FOR = "_feedline_stands_for"


class Unfusable(Exception):
    """The reason why a dataset or a transform must run as written."""


def require_own_methods(instance: object, names: Iterable[str]) -> None:
    """Each method must be the one written in its class, replaced neither there nor on the instance."""
    for name in names:
        if name in vars(instance):
            raise Unfusable(f"its {name} is overridden on the instance")
        owner = next((cls for cls in type(instance).__mro__ if name in vars(cls)), None)
        if owner is not None and not is_own_method(owner, name):
            raise Unfusable(f"{owner.__name__}.{name} has been replaced")


def member_of(kind: type, name: str) -> object:
    """What the class or a base defines under that name, or None. It runs no descriptor."""
    return next((vars(owner)[name] for owner in kind.__mro__ if name in vars(owner)), None)


def unhooked(function: Any) -> Any:
    """The function that a wrapper of Feedline's stands for. Anything else is returned as it is."""
    if type(function) is not FunctionType:
        return function
    hook, original = getattr(function, STANDS_FOR, (None, None))
    return original if hook is function else function


def is_own_method(owner: type, name: str) -> bool:
    method = unhooked(vars(owner).get(name))
    return _was_written_in(getattr(method, "__func__", method), owner.__module__, f"{owner.__qualname__}.")


def require_own_functions(module: str, names: Iterable[str]) -> None:
    namespace = vars(sys.modules[module])
    for name in names:
        function = unhooked(namespace.get(name))
        if not _was_written_in(function, module, name):
            raise Unfusable(f"{module}.{name} has been replaced")


def _was_written_in(function: object, module: str, name_start: str) -> bool:
    # functools.wraps copies a function's names, but it cannot copy its globals.
    return (
        isinstance(function, FunctionType)
        and function.__globals__ is getattr(sys.modules.get(module), "__dict__", None)
        and function.__qualname__.startswith(name_start)
    )
