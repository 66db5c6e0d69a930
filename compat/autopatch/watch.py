"""Replaces a framework's loader class when the framework is imported.

Every Python under `feedline run` imports this as it starts, so it imports next to nothing itself.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...system import launch
from ..warning import warn
from . import VARIABLE

_WATCHED = {"torch.utils.data": "torch", "mxnet.gluon.data": "mxnet"}  # Modules that export loaders.
_IN_POOLS = launch.Role.PRIVATE_POOL, launch.Role.WORKER


def watch_imports() -> None:
    if handed := os.environ.get(VARIABLE):
        watcher = _Watcher(handed)
        sys.meta_path.insert(0, watcher)
        for name in _WATCHED.keys() & sys.modules.keys():  # Another sitecustomize may have imported it.
            watcher.adopt(name)


class _Watcher:
    """An entry of `sys.meta_path` that replaces a framework's loader once its module has run."""

    def __init__(self, handed: str) -> None:
        self._handed = handed
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (name not in _WATCHED and name != "mxnet") or name in self._finding or launch.running in _IN_POOLS:
            return None
        self._finding.add(name)
        try:
            if name == "mxnet" and importlib.util.find_spec(name):
                from ..mxnet.importing import make_importable

                make_importable()
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if name in _WATCHED and spec is not None and spec.loader is not None:
            spec.loader = _LoaderWithCallback(spec, lambda: self.adopt(name))  # type: ignore[assignment]
        return spec

    def adopt(self, name: str) -> None:
        from .options import exported_options

        if options := exported_options(_WATCHED[name], self._handed):
            try:
                if _WATCHED[name] == "torch":
                    from .torch_class import adopt
                else:
                    from .gluon_class import adopt
                adopt(options, imported_just_now=True)
            except Exception as error:  # The program's own import must not fail.
                warn(f"Feedline cannot replace the loader of this release of {name}: {error!r}")


class _LoaderWithCallback:
    """Stands in for a module's import loader, and calls `afterwards` once the module has run."""

    def __init__(self, spec: ModuleSpec, afterwards: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._afterwards = afterwards

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._afterwards()
