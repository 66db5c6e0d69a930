"""What a forked worker would inherit, and Feedline's would go without and raise no error."""

from __future__ import annotations

import functools
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

from PIL import Image

from ...job.recognise.nested.search import search
from ...job.shipping import bindings
from ...job.shipping.introspection import Names, names_in
from ...job.shipping.modules import is_library

# How far calls are followed into a library. ImageFolder's loader is two away from `Image.open`.
_DEPTH = 2
_CALLED = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_CHANNELS = ("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.connection")


class NeedsAFork(Exception):
    """Says why some code would do something else after a fresh import."""


def require_no_fork(*roots: object) -> None:
    """Raises NeedsAFork if their code uses a patched library, or a queue or lock that a module holds."""
    # Pillow's class is added, as code calls its methods without ever naming it.
    for holder, name, value in _looked_up([*search(*roots).reached, Image.Image]):
        home = holder.__name__ if isinstance(holder, ModuleType) else str(holder.__module__)
        binding = bindings.Binding(holder, name, value)
        if not is_library(home):
            if type(value).__module__ in _CHANNELS:
                raise NeedsAFork(f"only a forked worker can share {binding.label} (a {type(value).__name__})")
        elif _is_the_programs(value):
            raise NeedsAFork(
                f"the program has replaced {binding.label}, which only a forked worker would see"
            )


@contextmanager
def doubts_as_errors() -> Iterator[None]:
    """A worker warns where it finds that it differs from a fork, under the filters of the job's packing."""
    filters: Any = warnings.filters  # `catch_warnings` would make the program's warnings show again.
    filters.insert(0, strict := ("error", None, RuntimeWarning, bindings.__name__, 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # The program's sampler has reset them.
            filters.remove(strict)


def _looked_up(objects: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    """The members of modules and classes that these objects' code mentions, and so on from those."""
    seen: set[int] = set()
    mentioned, classes = set(_CALLED), list[tuple[type, int]]()
    told: set[tuple[int, str]] = set()
    waiting = deque((value, 0) for value in objects)

    def members(holder: Any, names: Any, depth: int) -> Iterator[tuple[Any, str, Any]]:
        for name in sorted(vars(holder).keys() & names):
            value = vars(holder)[name]
            if (id(holder), name) not in told:
                told.add((id(holder), name))
                yield holder, name, value
                waiting.append((_unwrapped(value), depth))

    while waiting:
        while waiting:
            value, depth = waiting.popleft()
            if id(value) in seen or depth > _DEPTH:
                continue
            seen.add(id(value))
            if type(value) is FunctionType:
                names = names_in(value.__code__)
                mentioned.update(names.attributes)
                for module, asked in _modules_of(value, names):
                    yield from members(module, asked, depth + 1)
            elif issubclass(type(value), type):
                classes.append((value, depth))
                waiting += ((base, depth) for base in value.__bases__)
            else:
                waiting.append((type(value), depth))
        for kind, depth in classes:
            yield from members(kind, mentioned, depth + 1)


def _modules_of(function: FunctionType, names: Names) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Its own module and those that it spells out, each with the names that it may look up there."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if getattr(home, "__dict__", None) is function.__globals__:
        yield home, names.globals
    values = [function.__globals__.get(name) for name in names.globals]
    modules: list[Any] = []
    for value in values:
        if issubclass(type(value), ModuleType) and value not in modules:
            modules.append(value)
            values += map(vars(value).get, names.attributes)
            yield value, names.attributes


def _unwrapped(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.func if type(value) is functools.partial else value


def _is_the_programs(value: Any) -> bool:
    code = _unwrapped(value)
    if type(code) is FunctionType:
        home = code.__globals__.get("__name__")  # `functools.wraps` would have copied `__module__`.
    else:
        home = code.__module__ if issubclass(type(code), type) else None
    return home in sys.modules and not is_library(home)
