"""What a forked worker would have inherited from the trainer's process, and a job must bring along."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .. import frameworks
from ..threads import ONE_THREAD

_PILLOW_SWITCHES = (("PIL.Image", "MAX_IMAGE_PIXELS"), ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"))
_OWN_PATH = tuple(sys.path)


@dataclass(frozen=True)
class Surroundings:
    folder: str | None
    import_path: tuple[str, ...]
    environment: dict[str, str] | None  # None for a shared service, which keeps its own.
    frameworks: tuple[str, ...]
    libraries: tuple[str, ...]
    # The user's own modules are imported for each job. Their times make an edit a new job.
    edited_at: tuple[tuple[str, int], ...]
    pillow: tuple[tuple[str, str, Any], ...]

    @classmethod
    def capture(cls, modules: Iterable[str], *, private: bool) -> Surroundings:
        """`modules` are those that the job's pickle names."""
        libraries, own = split_modules(modules)
        tops = {name.partition(".")[0] for name in libraries}
        folder = None
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        path = (os.path.join(folder or "", entry) for entry in sys.path if isinstance(entry, str))
        return cls(
            folder=folder,
            import_path=tuple(entry for entry in path if private or not _is_installed(entry)),
            environment=dict(os.environ) if private else None,
            frameworks=tuple(name for name in frameworks.OPTIONAL if name in tops),
            libraries=tuple(sorted(libraries)),
            edited_at=tuple((name, _edited_at(sys.modules[name])) for name in sorted(own)),
            pillow=tuple(
                (module, name, getattr(sys.modules[module], name))
                for module, name in _PILLOW_SWITCHES
                if module in sys.modules
            ),
        )

    def enter(self) -> None:
        if self.folder is not None:
            with contextlib.suppress(OSError):  # Another machine may lack it and have the data all the same.
                os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.import_path, *_OWN_PATH])
        importlib.invalidate_caches()
        if self.environment is not None:
            os.environ.clear()
            os.environ.update(self.environment | ONE_THREAD)
        # A loader inside a dataset must not wait for the very workers that are running it.
        os.environ.pop("FEEDLINE_ADDRESS", None)

    def import_libraries(self) -> None:
        for name in self.frameworks:
            with contextlib.suppress(Exception):
                frameworks.get(name)
        for name in self.libraries:
            with contextlib.suppress(Exception):  # Loading the job reports those that matter.
                importlib.import_module(name)

    def apply_switches(self) -> None:
        for module, name, value in self.pillow:
            setattr(importlib.import_module(module), name, value)


def split_modules(names: Iterable[str]) -> tuple[set[str], set[str]]:
    """The installed libraries and the user's own modules among `names` and what the latter import."""
    libraries: set[str] = set()
    own: set[str] = set()
    unseen = set(names)
    while unseen:
        name = unseen.pop()
        module = sys.modules.get(name)
        if module is None or name in ("__main__", "__mp_main__") or name in own:
            continue
        if is_library(module):
            libraries.add(name)
            continue
        own.add(name)
        for value in list(vars(module).values()):
            if issubclass(type(value), types.ModuleType):
                unseen.add(value.__name__)
            elif issubclass(type(value), (type, types.FunctionType)):
                unseen.add(str(value.__module__))
    return libraries, own


def is_library(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return not isinstance(file, str) or module.__name__.partition(".")[0] == "feedline" or _is_installed(file)


def _is_installed(path: str) -> bool:
    return os.path.join(path, "").startswith(_installation_folders())


@functools.cache
def _installation_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def _edited_at(module: types.ModuleType) -> int:
    try:
        return os.stat(module.__file__ or "").st_mtime_ns
    except OSError:
        return 0
