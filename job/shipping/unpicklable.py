"""Finds the attribute that keeps a job from being pickled."""

from __future__ import annotations

import contextlib
import dis
import functools
import pickle
import reprlib
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..spec import Job
from .pickler import JobPickler

_PARTS = ("dataset", "collate_fn", "worker_init_fn", "batch_transform")
_PLAIN = (str, bytes, int, float, bool, type(None))


class UnpicklableError(pickle.PicklingError, TypeError):
    """Both types that pickle raises for this, so that either `except` catches it."""


def explain_failure(job: Job, error: Exception) -> UnpicklableError:
    roots = [(name, getattr(job, name)) for name in _PARTS]
    path, culprit = _search(roots, _signature(error)) or ("the job", job)
    return UnpicklableError(
        f"{path} (a {type(culprit).__qualname__}) cannot be sent to the workers: {error}. "
        "Create it on first use or in worker_init_fn, leave it out in __getstate__, or use num_workers=0"
    )


def _signature(error: Exception) -> str:
    """Tells one pickling failure from another."""
    return f"{type(error).__name__}: {error}"


def _search(candidates: Iterable[tuple[str, Any]], signature: str) -> tuple[str, Any] | None:
    """Walk down through whatever fails in the same way. The last such thing is the culprit."""
    seen: dict[int, Any] = {}
    found = None
    while deeper := next((pair for pair in candidates if _fails(pair[1], signature, seen)), None):
        path, value = found = deeper
        seen[id(value)] = value
        candidates = [(path + step, part) for step, part in _parts_of(value)]
    return found


class _Prober(JobPickler):
    """Does not follow references back to what is already known to fail."""

    def __init__(self, seen: dict[int, Any]) -> None:
        super().__init__(lambda data: None)
        self._seen = seen

    def persistent_id(self, value: Any) -> str | None:
        return "" if id(value) in self._seen else None


def _fails(value: Any, signature: str, seen: dict[int, Any]) -> bool:
    if type(value) in _PLAIN or id(value) in seen:
        return False
    try:
        _Prober(seen).dump(value)
    except Exception as error:
        return _signature(error) == signature
    return False


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.MethodType):
        yield from [(".__self__", value.__self__), ("", value.__func__)]
    elif isinstance(value, functools.partial):
        yield from [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif isinstance(value, dict):
        yield from ((f"[{reprlib.repr(key)}]", item) for key, item in value.items())
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        yield from ((f"[{place}]", item) for place, item in enumerate(value))
    yield from ((f".{name}", item) for name, item in _attributes_of(value).items())
    yield from (("", base) for base in (value.__bases__ if isinstance(value, type) else [type(value)]))


def _attributes_of(value: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        state = value.__reduce_ex__(5)[2]
        return dict(state if isinstance(state, dict) else {**(state[0] or {}), **state[1]})
    return dict(getattr(value, "__dict__", {}))


def _parts_of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            yield f" -> closure variable {name}", cell.cell_contents
    for name in _global_names(function.__code__):
        if name in function.__globals__:
            yield f" -> global {name}", function.__globals__[name]
    yield from [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
