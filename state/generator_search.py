"""Finds the random generators that a job owns. It runs none of the job's code.

A dataset may hold millions of paths or annotations, and merely looking at an object in a fork copies its
page. So the search reads only the first few items of a long container, and has a limit on the whole.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from gc import get_referents
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from ..system.registry import quirks
from .bytecode import closure_of, names_in
from .libraries import is_library

_MAX_OBJECTS = 10_000
_MAX_WATCHED = 2000  # Namespaces, each of which costs a look after every batch.
_SHORT = 256  # A container of up to this many items is read whole.
_FIRST_ITEMS = 4  # How many items of a longer container are read to see what it holds.
_MAX_PARTS = 1024  # How many are read if it holds datasets, transforms or generators.
_PLAIN = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})
_CONTAINERS = list, tuple, deque, dict
_CACHED_FUNCTION = type(functools.cache(len))

Held = Iterable[tuple[str, Any]]


@dataclass
class Findings:
    """What a search found. A generator's name is the path to it, which is the same in every process."""

    generators: dict[str, Any] = field(default_factory=dict)
    augmenters: dict[str, Any] = field(default_factory=dict)  # albumentations' pipelines and transforms.
    words: set[str] = field(default_factory=set)  # The names in the user's code, and of its variables.
    # Where a generator may yet be put: the namespaces with their sizes, and their entries that may change.
    sizes: list[tuple[Mapping[Any, Any], int]] = field(default_factory=list)
    entries: list[tuple[str, Mapping[str, Any], str, Any]] = field(default_factory=list)


def find_generators(roots: Held) -> Findings:
    search = _Search()
    search.add(roots)
    for _ in range(_MAX_OBJECTS):
        if not (waiting := search.objects or search.containers or search.cached_methods):
            break
        search.add(search.contents(*waiting.popleft()))
    return search.findings


def _is_generator(kind: type) -> bool:
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState)
    is_one = issubclass(kind, (*kinds, torch.Generator) if torch else kinds)
    return is_one and not issubclass(kind, random.SystemRandom)


def _global_generators() -> Iterator[Any]:
    numpys = quirks.global_random_state()
    yield from (vars(random)["_inst"], numpys, quirks.bit_generator_of(numpys))
    if torch := sys.modules.get("torch"):
        yield torch.default_generator


class _Traits(NamedTuple):
    """What the search must know of a class."""

    is_generator: bool
    is_augmenter: bool
    slots: tuple[Any, ...]

    @classmethod
    def of(cls, kind: type) -> _Traits:
        return cls(_is_generator(kind), _is_augmenter(kind), tuple(_slots_of(kind)))


class _Search:
    """A breadth-first search. Containers come last, so that data cannot use up the limit before code."""

    def __init__(self) -> None:
        self.findings = Findings()
        self.objects: deque[tuple[str, Any]] = deque()
        self.containers: deque[tuple[str, Any]] = deque()
        self.cached_methods: deque[tuple[str, Any]] = deque()  # They wait until their instances are known.
        self._seen = {id(generator): ("", generator) for generator in _global_generators()}
        self._traits: Callable[[type], _Traits] = functools.cache(_Traits.of)

    def add(self, held: Held) -> None:
        for name, value in held:
            if (kind := type(value)) in _PLAIN or id(value) in self._seen:
                continue
            self._seen[id(value)] = name, value
            if kind in _CONTAINERS:
                self.containers.append((name, value))
            elif kind is _CACHED_FUNCTION and _is_cached_method(value):
                self.cached_methods.append((name, value))
            else:
                self.objects.append((name, value))

    def contents(self, name: str, value: Any) -> Held:
        kind = type(value)  # `isinstance` would ask a proxy for its class.
        # Each of torch's modules has a dozen empty OrderedDicts.
        if kind in _CONTAINERS or (kind is OrderedDict and not value):
            return self._items(name, value)
        if issubclass(kind, np.random.Generator):  # Its whole state is in this.
            return [(name, value.bit_generator)]
        if self._traits(kind).is_generator:
            if str(getattr(value, "device", "cpu")) == "cpu":
                self.findings.generators[name] = value
            return ()
        if kind is types.FunctionType:
            return self._used_by(name, value)
        if kind is types.MethodType:
            return [(name, value.__self__), (f"{name}()", value.__func__)]
        if kind is types.BuiltinMethodType:
            return [(name, value.__self__)]
        if kind in (staticmethod, classmethod):
            return [(name, value.__func__)]
        if kind in (property, functools.cached_property):
            return [(name, value.fget if kind is property else value.func)]
        if issubclass(kind, functools.partial):
            self.findings.words.update(value.keywords)
            return [(f"{name}.{part}", getattr(value, part)) for part in ("func", "args", "keywords")]
        if kind is types.GeneratorType:
            variables = value.gi_frame.f_locals.items() if value.gi_frame else ()
            return [(f"{name}.{key}", each) for key, each in (*variables, ("from", value.gi_yieldfrom))]
        if _is_cached_method(value):
            return self._cached_results(name, value)
        if kind is _CACHED_FUNCTION and value.cache_info().currsize <= _FIRST_ITEMS:
            return [(f"{name}()", get_referents(value))]
        if issubclass(kind, type):
            return self._members(value)
        return () if issubclass(kind, types.ModuleType) else self._attributes(name, value)

    def _cached_results(self, name: str, method: Any) -> Iterator[tuple[str, Any]]:
        """All instances share one cache, so each result is named after its own, and others' are left out."""
        yield f"{name}()", method.__wrapped__
        if method.cache_info().currsize > _SHORT:
            return
        held = get_referents(method)
        cache = [each for each in held if type(each) is dict and each is not vars(method)][-1]
        self.findings.sizes.append((cache, len(cache)))
        # A bounded cache's dictionary holds links. Their results follow their keys among the referents.
        following = {id(key): result for key, result in pairwise(held)}
        results: dict[str, list[Any]] = {}
        for key, result in list(cache.items()):
            instance = key[0] if type(key) is tuple and key else None
            if type(instance) in _PLAIN or id(instance) in self._seen:
                owner = self._seen.get(id(instance), ("",))[0]
                is_bounded = method.cache_info().maxsize is not None
                results.setdefault(owner, []).append(following.get(id(key)) if is_bounded else result)
        yield from ((f"{name}({owner})", own) for owner, own in results.items() if len(own) <= _FIRST_ITEMS)

    def _items(self, name: str, container: Any) -> Held:
        # A subclass's own methods are the user's code.
        base: Any = next(filter(functools.partial(issubclass, type(container)), _CONTAINERS))
        size = base.__len__(container)
        if base is dict and not size and len(self.findings.sizes) < _MAX_WATCHED:
            self.findings.sizes.append((container, 0))
        if not size:
            return ()
        pairs: Iterator[tuple[Any, Any]]
        pairs = iter(dict.items(container)) if base is dict else enumerate(base.__iter__(container))
        read = list(islice(pairs, _SHORT if size <= _SHORT else _FIRST_ITEMS))
        if size > _SHORT and any(_is_part(type(item)) for _, item in read):
            read += islice(pairs, _MAX_PARTS - len(read))
        # Any other key than a string may be the worker's number, which must not be part of a name.
        return [
            (f"{name}[{key if type(key) is str else at!r}]", item)
            for at, (key, item) in enumerate(read)
            if type(item) not in _PLAIN and not _is_plain_record(item)
        ]

    def _attributes(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if self._traits(kind).is_augmenter:
            self.findings.augmenters[name] = value
        owner: Any = threading.local if issubclass(kind, threading.local) else object
        namespace = None
        with contextlib.suppress(Exception):  # It may have none, or be a proxy whose target is missing.
            namespace = owner.__getattribute__(value, "__dict__")
        if isinstance(namespace, dict):
            yield from self._entries(name, namespace, list(islice(namespace, _MAX_PARTS)))
        for slot in self._traits(kind).slots:
            with contextlib.suppress(AttributeError):
                yield f"{name}.{slot.__name__}", slot.__get__(value)
        if issubclass(kind, _CONTAINERS):
            yield from self._items(name, value)
        yield "", kind

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        yield from (("", base) for base in kind.__bases__)
        name, namespace = f"{kind.__module__}.{kind.__qualname__}", vars(kind)
        if _is_users(kind):  # What the constructor has made is among the attributes.
            yield from self._entries(name, namespace, [key for key in namespace if key != "__init__"])

    def _used_by(self, name: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        closure = closure_of(function)
        yield from ((f"{name}.{variable}", value) for variable, value in closure.items())
        yield f"{name}.defaults", function.__defaults__
        yield f"{name}.keywords", function.__kwdefaults__
        if not _is_users(function):
            return
        names = names_in(function.__code__)
        self.findings.words.update(names.globals, names.attributes, closure, function.__code__.co_varnames)
        namespaces = [function.__globals__]
        for at, namespace in enumerate(namespaces):  # It grows: `package.module.rng` leads through two.
            used = [word for word in (names.attributes if at else names.globals) if word in namespace]
            yield from self._entries(str(namespace.get("__name__")), namespace, used)
            for value in map(namespace.get, used):
                is_own_module = type(value) is types.ModuleType and not is_library(value.__name__)
                if is_own_module and not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))

    def _entries(self, name: str, namespace: Mapping[str, Any], keys: list[str]) -> Iterator[tuple[str, Any]]:
        if is_watched := len(self.findings.sizes) < _MAX_WATCHED:
            self.findings.sizes.append((namespace, len(namespace)))
        for key in keys:
            value = namespace.get(key)
            if is_watched and (value is None or self._traits(type(value)).is_generator):
                self.findings.entries.append((f"{name}.{key}", namespace, key, value))
            if type(value) not in _PLAIN:
                yield f"{name}.{key}", value


def _is_plain_record(item: Any) -> bool:
    """Whether it is a short tuple of plain values, such as a path and its label."""
    return type(item) is tuple and len(item) <= _SHORT and _PLAIN.issuperset(map(type, item))


def _is_part(kind: type) -> bool:
    """Whether it is the class of a dataset, a transform or a generator, and not that of a sample."""
    if kind in _PLAIN or issubclass(kind, _CONTAINERS) or hasattr(kind, "__array__"):
        return False
    methods = ("__getitem__", "__iter__", "__call__")
    return _is_generator(kind) or any(method in vars(base) for base in kind.__mro__ for method in methods)


def _is_cached_method(value: Any) -> bool:
    name = getattr(value, "__qualname__", "") if type(value) is _CACHED_FUNCTION else ""
    return "." in name.rpartition("<locals>.")[2]


def _is_augmenter(kind: type) -> bool:
    modules = (str(base.__module__) for base in kind.__mro__)
    return hasattr(kind, "set_random_state") and any(name.startswith("albumentations.") for name in modules)


def _slots_of(kind: type) -> Iterator[Any]:
    members = chain.from_iterable(vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return (member for member in members if type(member) is types.MemberDescriptorType)


def _is_users(code: Any) -> bool:
    module = str(code.__module__)
    return module != "builtins" and not is_library(module)
