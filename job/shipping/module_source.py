"""Gives workers the source of the user's modules as the trainer ran it, whatever is on their disks."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Source:
    file: str | None  # None for a namespace package.
    text: bytes
    folders: tuple[str, ...] | None  # Of its submodules, if it is a package.


# With the spec of the import that each belongs to: a reload makes a new one.
_sources: dict[str, tuple[object, Source | None]] = {}


def sources_of(names: Iterable[str]) -> dict[str, Source]:
    return {name: source for name in sorted(names) if (source := source_of(sys.modules[name]))}


def source_of(module: types.ModuleType) -> Source | None:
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
