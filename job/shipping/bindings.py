"""The globals and class attributes of the user's own modules that a job's code refers to.

A worker imports those modules afresh, so it would miss whatever the trainer has changed in them since.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import sys
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .modules import is_library, is_own
from .sameness import PLAIN, outline, same

_ABSENT = object()
_stale: list[str] = []


class Binding(NamedTuple):
    holder: Any  # A module, a class or a function.
    name: str
    value: Any

    @property
    def label(self) -> str:
        holder = self.holder
        is_module = isinstance(holder, types.ModuleType)
        return f"{holder.__name__ if is_module else f'{holder.__module__}.{holder.__qualname__}'}.{self.name}"


@dataclass(frozen=True)
class Unsent:
    """In place of a value that cannot be pickled."""

    outline: str


def rebind(_: object, bindings: list[Binding]) -> None:
    """In a worker. Its own value stays if it is equal, as other things may refer to it."""
    for binding in bindings:
        holder, name, value = binding
        own = getattr(holder, name) if name in _DEFAULTS else vars(holder).get(name, _ABSENT)
        if type(value) is not Unsent:
            if not same(own, value):
                setattr(holder, name, value)
        elif outline(own) != value.outline:
            _stale.append(binding.label)


def warn_of_stale_bindings() -> None:
    """Apart from `rebind`, so that the trainer's warning filters are in place."""
    for label in _stale:
        warnings.warn(
            f"{label} was changed after import and cannot be pickled, so the workers have it as it is on "
            "import: set it in worker_init_fn",
            RuntimeWarning,
            stacklevel=1,
        )


def hash_probe() -> int:
    """Equal in two processes if they hash strings alike."""
    return hash(__name__)


def warn_of_other_hashes(hashers: list[str], trainers_probe: int) -> None:
    if hashers and trainers_probe != hash_probe():
        warnings.warn(
            f"{hashers[0]} calls hash(), which for strings and bytes gives other values in a worker than in "
            "the trainer: use zlib.crc32 or hashlib, or start every process with one PYTHONHASHSEED",
            RuntimeWarning,
            stacklevel=1,
        )


class Names(NamedTuple):
    """What a function mentions, with the functions inside it."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: types.CodeType) -> Names:
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    quoted = [
        constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()
    ]
    own = Names(
        tuple(name for step, name in steps if step.endswith("_GLOBAL") or step == "LOAD_NAME"),
        (*(name for step, name in steps if not step.endswith(("_GLOBAL", "_NAME"))), *quoted),
        tuple(name for step, name in steps if step == "IMPORT_NAME"),
    )
    return Names(*(tuple(dict.fromkeys(sum(column, ()))) for column in zip(own, *inner, strict=True)))


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            values[name] = cell.cell_contents
    return values


def home_of(function: types.FunctionType) -> types.ModuleType | None:
    """The user's own module whose globals these are."""
    name = function.__globals__.get("__name__")
    if isinstance(name, str) and is_own(name) and vars(sys.modules[name]) is function.__globals__:
        return sys.modules[name]
    return None


_DEFAULTS = ("__defaults__", "__kwdefaults__")
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func")
_WRAPPERS = (staticmethod, classmethod, property, functools.cached_property, type(functools.cache(len)))


class Reach:
    """Follows the job's code through the user's modules, as the pickler comes across it."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.hashers: list[str] = []  # The functions that call `hash`.
        self._seen: dict[int, Any] = {}
        self._unvisited: list[Any] = []
        self._attributes: set[str] = set()  # Any of them may be looked up on any holder.
        self._holders: list[Any] = []
        self._bound: set[tuple[int, str]] = set()
        self._found: list[Binding] = []

    def follow(self, code: Any) -> None:
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            self._unvisited.append(code)

    def take(self) -> list[Binding]:
        """The bindings that have come within reach since the last call."""
        while self._unvisited:
            while self._unvisited:
                self._visit(self._unvisited.pop())
            for holder in self._holders:
                for name in sorted(self._attributes.intersection(vars(holder))):
                    self._bind(holder, name)
        found, self._found = self._found, []
        return found

    def _visit(self, code: Any) -> None:
        kind = type(code)
        if kind is types.FunctionType:
            self._visit_function(code)
        elif issubclass(kind, type):
            self._visit_class(code)
        elif issubclass(kind, types.ModuleType):
            if is_own(code.__name__):
                self._holders.append(code)
        elif issubclass(kind, _WRAPPERS):
            for name in _WRAPPED:
                self.follow(getattr(code, name, None))

    def _visit_function(self, function: types.FunctionType) -> None:
        for value in closure_of(function).values():  # A library's decorator may hold the user's function.
            if type(value) is types.FunctionType:
                self.follow(value)
        if is_library(str(function.__globals__.get("__name__"))):
            return
        names = names_in(function.__code__)
        self._attributes.update(names.attributes)
        if "hash" in names.globals and "hash" not in function.__globals__ and function.__name__ != "__hash__":
            self.hashers.append(function.__qualname__)
        for module in _imported_inside(function, names):
            self.imports.add(module.__name__)
            self.follow(module)
        if (home := home_of(function)) is None:
            return
        if vars(function) and is_found_by_name(function):
            self._holders.append(function)
        for name in names.globals:
            if name in vars(home):
                self._bind(home, name)
        defaults = function.__defaults__ or (), (function.__kwdefaults__ or {}).values()
        for name, values in zip(_DEFAULTS, defaults, strict=True):
            if is_found_by_name(function) and not all(type(value) in PLAIN for value in values):
                self._found.append(Binding(function, name, getattr(function, name)))

    def _visit_class(self, kind: type) -> None:
        if is_library(str(kind.__module__)):
            return
        for base in kind.__bases__:
            self.follow(base)
        importable = (
            is_own(str(kind.__module__)) and is_found_by_name(kind) and not issubclass(kind, enum.Enum)
        )
        if importable:
            self._holders.append(kind)
        for name, value in list(vars(kind).items()):
            self.follow(value)
            # Python and the base classes look these up, with no mention in the user's code.
            implied = type(value) is types.FunctionType or any(hasattr(base, name) for base in kind.__bases__)
            if importable and implied:
                self._bind(kind, name)

    def _bind(self, holder: Any, name: str) -> None:
        if (id(holder), name) in self._bound:
            return
        self._bound.add((id(holder), name))
        value = vars(holder)[name]
        self.follow(value)
        if not _comes_with_import(holder, name, value):
            self._found.append(Binding(holder, name, value))


def _imported_inside(function: types.FunctionType, names: Names) -> Iterator[types.ModuleType]:
    parts = str(function.__globals__.get("__package__")).split(".")
    packages = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]  # Of any relative import.
    for name in names.imports:
        relative = (f"{package}.{name}".rstrip(".") for package in packages)
        for candidate in (name, *relative, name.partition(".")[0]):
            if isinstance(module := sys.modules.get(candidate), types.ModuleType):
                yield module


def is_found_by_name(code: Any) -> bool:
    found: Any = sys.modules.get(code.__module__)
    for part in code.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is code


def _comes_with_import(holder: Any, name: str, value: Any) -> bool:
    """Whether it is a definition that stands where it was written, or Python's own bookkeeping."""
    kind = type(value)
    if name == "__wrapped__":
        return True
    if kind is not types.FunctionType and (name.startswith("_abc_") or name[:2] == name[-2:] == "__"):
        return True
    if kind is types.FunctionType or issubclass(kind, type):
        if isinstance(holder, type):
            generated = name[:2] == "__" and is_library(str(value.__module__))
            return generated or bool(value.__qualname__ == f"{holder.__qualname__}.{name}")
        return (value.__module__, value.__qualname__) == (holder.__name__, name)
    return issubclass(kind, _WRAPPERS) or (isinstance(holder, type) and hasattr(kind, "__set__"))
