"""Tells the user's own modules from libraries, and gives workers the source that the trainer ran."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_SCRIPTS = ("__main__", "__mp_main__")
_FROM_IMPORT = re.compile(rb"^from +([\w.]+) +import\b", re.MULTILINE)


@functools.lru_cache(maxsize=1 << 14)
def is_installed(path: str) -> bool:
    path = os.path.join(path, "")
    return path.startswith(_installation_folders()) or f"{os.sep}site-packages{os.sep}" in path


@functools.cache
def _installation_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_library(name: str) -> bool:
    top = name.partition(".")[0]
    if top == "feedline":
        return True
    module = sys.modules.get(name)
    if module is None or top in _SCRIPTS:
        return False
    namespace = getattr(module, "__dict__", {})
    if isinstance(file := namespace.get("__file__"), str):
        return is_installed(file) or not file.endswith(".py")
    if namespace.get("__spec__") is not None:  # Built in, or a namespace package.
        return all(map(is_installed, namespace.get("__path__", ())))
    return (top != name and is_library(top)) or not isinstance(module, types.ModuleType) or top[:1] == "_"


def is_own(name: str) -> bool:
    """Whether it is the user's, and a worker can import it. Code that is neither travels by value."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or name in _SCRIPTS or is_library(name):
        return False
    # Importing a module that is iterating a loader as it is being imported would do so again.
    if getattr(spec, "_initializing", False) or _source_of(sys.modules[name]) is None:
        return False
    parent = name.rpartition(".")[0]
    return not parent or is_own(parent) or is_library(parent)


def split_modules(names: Iterable[str]) -> tuple[set[str], set[str]]:
    """The installed libraries and the user's own modules among `names` and what the latter import."""
    libraries: set[str] = set()
    own: set[str] = set()
    seen: set[str] = set()
    unseen = set(names)
    while unseen:
        name = unseen.pop()
        seen.add(name)
        if is_library(name):
            libraries.add(name)
            if is_own(parent := name.rpartition(".")[0]):  # Of a compiled extension.
                unseen |= {parent} - seen
        elif is_own(name):
            own.add(name)
            unseen |= {name.rpartition(".")[0], *_imported_by(sys.modules[name])} - seen
    return libraries, own


def cycle_entries(own: Iterable[str]) -> list[str]:
    """Where the trainer entered each cycle of imports, outermost first. Elsewhere, it may fail."""
    finished = {name: place for place, name in enumerate(list(sys.modules))}  # A module moves to the end.
    entries = {
        other for name in own for other in _drawn_on(sys.modules[name]) if finished[other] > finished[name]
    }
    return sorted(entries, key=finished.__getitem__, reverse=True)


def _drawn_on(module: types.ModuleType) -> Iterable[str]:
    """The user's modules from which it imports names. A constant does not show where it came from."""
    source = _source_of(module)
    for written in _from_imports(source.text) if source else ():
        with contextlib.suppress(ImportError):
            if is_own(name := importlib.util.resolve_name(written, module.__package__)):
                yield name


@functools.lru_cache(maxsize=1 << 12)
def _from_imports(text: bytes) -> list[str]:
    return [name.decode() for name in _FROM_IMPORT.findall(text)]


def _imported_by(module: types.ModuleType) -> Iterable[str]:
    yield from _drawn_on(module)
    for value in list(vars(module).values()):
        if issubclass(type(value), types.ModuleType):
            yield value.__name__
        elif issubclass(type(value), (type, types.FunctionType)):
            yield str(value.__module__)


@dataclass(frozen=True)
class Source:
    file: str | None  # None for a namespace package.
    text: bytes
    folders: tuple[str, ...] | None  # Of its submodules, if it is a package.


# With the spec of the import that each belongs to: a reload makes a new one.
_sources: dict[str, tuple[object, Source | None]] = {}


def sources_of(names: Iterable[str]) -> dict[str, Source]:
    return {name: source for name in sorted(names) if (source := _source_of(sys.modules[name]))}


def _source_of(module: types.ModuleType) -> Source | None:
    """Read once, so that an edit during training does not reach the workers and miss the trainer."""
    known = _sources.get(module.__name__)
    if known is None or known[0] is not module.__spec__:
        file, folders = vars(module).get("__file__"), vars(module).get("__path__")
        text = b"" if file is None else _text_of(file)
        source = None if text is None else Source(file, text, None if folders is None else tuple(folders))
        known = _sources[module.__name__] = module.__spec__, source
    return known[1]


def _text_of(file: str) -> bytes | None:
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        return stream.read()
    return None


class SourceFinder:
    """For `sys.meta_path` in a worker."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            return None
        spec = importlib.machinery.ModuleSpec(name, None)
        if source.file is None:
            # importlib.resources takes only Python's own kind of namespace package.
            folders = set(source.folders or ())
            found = importlib.machinery.PathFinder.find_spec(name, path)
            if found and not found.origin and {*(found.submodule_search_locations or ())} >= folders:
                return found
        else:
            loader = _Loader(name, source.file, source.text)
            spec = importlib.util.spec_from_file_location(name, source.file, loader=loader) or spec
        spec.submodule_search_locations = None if source.folders is None else list(source.folders)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_code(self, fullname: str) -> types.CodeType | None:
        if _text_of(self.path) == self._text:
            return super().get_code(fullname)  # From cached bytecode, as a rule.
        return compile(self._text, self.path, "exec", dont_inherit=True)
