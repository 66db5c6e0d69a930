"""Tells whether a subclass of a known dataset loads its samples with that class's code and nothing else."""

from __future__ import annotations

import inspect
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any

from ..state.bytecode import names_in
from .provenance import Unfusable, member_of

# Loaders and the compiler call these.
_ENTRIES = ("__getitem__", "__getitems__", "__len__", "__feedline__", "_describe")
# Python calls these unasked: to find an attribute, or to make the copy that a fresh worker loads from.
_IMPLICIT = ("__getattr__", "__getattribute__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_METHODS = (FunctionType, staticmethod, classmethod)


def require_loading_of(base: type, dataset: object) -> None:
    """`dataset`, whose class is `base` or a subclass, must replace nothing that `base` loads a sample with.

    It may supply what that code reads, such as `samples` or `transform`, as the compiler reads the same. It
    may not do so by a property, which could give another value for each sample.
    """
    used = _names_used_by(base)
    for name in sorted(used.intersection(vars(dataset))):
        if isinstance(member_of(base, name), _METHODS):
            raise Unfusable(f"its {name} is overridden on the instance")
        value = vars(dataset)[name]
        if type(dataset) is not base and type(value) is MethodType and value.__self__ is dataset:
            raise Unfusable(f"its {name} is a method of its own, which may change it between samples")
    for added in (kind for kind in type(dataset).__mro__ if kind not in base.__mro__):
        for name, member in vars(added).items():
            if name in _ENTRIES or name in _IMPLICIT or (name in used and _runs_code(member, base, name)):
                owner = "it" if added is type(dataset) else added.__name__
                raise Unfusable(f"it is a subclass of {base.__name__}, and {owner} has its own {name}")


def _runs_code(member: object, base: type, name: str) -> bool:
    """Whether `member` takes the place of one of `base`'s methods or properties, or is itself a property."""
    is_property = hasattr(type(member), "__get__") and not isinstance(member, _METHODS)
    return is_property or hasattr(type(member_of(base, name)), "__get__")


def _names_used_by(base: type) -> set[str]:
    """The attributes that loading a sample may read, by way of any of the class's methods and properties."""
    used, waiting = set(_ENTRIES), list(_ENTRIES)
    while waiting:
        name = waiting.pop()
        for owner in base.__mro__:  # A method may call the one that it overrides.
            if function := _function_of(vars(owner).get(name)):
                new = set(names_in(function.__code__).attributes) - used
                used |= new
                waiting += new
    return used


def _function_of(member: Any) -> FunctionType | None:
    if isinstance(member, property | cached_property):
        member = member.fget if isinstance(member, property) else member.func
    function = inspect.unwrap(member) if isinstance(member, _METHODS) else None  # type: ignore[arg-type]
    return function if isinstance(function, FunctionType) else None
