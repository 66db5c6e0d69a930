"""Finds the libraries in the trainer that a fork could not use, because it has none of their threads."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..job.spec import Job
from ..serialise.deep_equal import PLAIN
from ..state.bytecode import closure_of, names_in
from ..state.libraries import is_library
from .cuda_watch import cuda_is_initialised
from .stand_ins import stays_in_trainer

# Each row has a library's name, its modules, and a pattern for the names of its threads.
_Table = tuple[tuple[str, tuple[str, ...], str], ...]
# A fork that calls one of these hangs or crashes, so a use that was not foreseen shows itself.
_STOP_FORKS: _Table = (
    ("polars", ("polars",), r"polars-\d+|async-exec.*|tokio-r.*"),
    ("JAX", ("jax", "jaxlib"), r"tf_XLA.*"),
    ("TensorFlow", ("tensorflow",), r"tf_.*"),
    ("a Java virtual machine", ("jpype", "_jpype", "jnius"), r"VM Thread"),
)
# A fork that uses one of these may disturb the trainer's connections.
_UNSAFE_IN_FORKS: _Table = (
    ("gRPC", ("grpc",), r"grpc.*|event_engine"),
    ("Lance", ("lance",), r"lance.*"),
)
# A dataset may hold millions of records, so only the ends of a large container are looked at.
_MAX_OBJECTS = 20_000
_FROM_EACH_END = 32


def libraries_that_stop_forks() -> dict[str, str]:
    """The libraries running in this process that would hang or crash a fork, as names by module."""
    return _running(_STOP_FORKS) | ({"numba": "numba's OpenMP layer"} if _numba_uses_openmp() else {})


def _running(table: _Table) -> dict[str, str]:
    # Any library may have started a Java virtual machine.
    loaded = [row for row in table if "jpype" in row[1] or row[1][0] in sys.modules]
    threads = _thread_names() if loaded else ()
    return {
        module: name
        for name, modules, pattern in loaded
        if any(map(re.compile(pattern).fullmatch, threads))
        for module in modules
    }


def fork_hazard(job: Job) -> str | None:
    """Why forks of this process might not be able to run the job, as a clause."""
    stopping = libraries_that_stop_forks()
    for value in _contents_of(job, constructors=False) if stopping else ():
        if name := stopping.get(_library_of(value), ""):
            return f"{name} runs threads in the trainer, and the dataset's use of it could stop a fork"
    unsafe = _running(_UNSAFE_IN_FORKS)
    if (is_connected := _loaded("ray", "is_initialized")) and is_connected():
        unsafe["ray"] = "Ray"
    on_cuda, async_file_system = cuda_is_initialised(), _loaded("fsspec.asyn", "AsyncFileSystem")
    for value in _contents_of(job) if unsafe or on_cuda or async_file_system else ():
        if name := unsafe.get(_library_of(value), ""):
            return f"the dataset uses {name}, which is running in the trainer and cannot be forked"
        if on_cuda and _is_on_cuda(value):
            return "the dataset holds data on a GPU, which a fork cannot reach"
        if async_file_system and issubclass(type(value), async_file_system):
            return f"the dataset holds an fsspec {type(value).__name__}, which cannot be forked"
    return None


def _thread_names() -> set[str]:
    names = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            # It may have ended.
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb", 0) as file:
                names.add(file.read().decode(errors="replace").strip())
    return names


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _numba_uses_openmp() -> bool:
    """Only OpenMP is a hazard: numba's other threading layers start again in a fork."""
    with contextlib.suppress(ValueError):  # It has run no parallel function yet.
        return bool((layer := _loaded("numba", "threading_layer")) and layer() == "omp")
    return False


def _is_on_cuda(value: Any) -> bool:
    if (tensor := _loaded("torch", "Tensor")) and issubclass(type(value), tensor):
        return bool(value.is_cuda)
    return hasattr(type(value), "__cuda_array_interface__")


def _contents_of(job: Job, *, constructors: bool = True) -> Iterator[Any]:
    """The objects, classes, functions and modules that the job reaches, nearest first. No code is run.

    Without `constructors`, it leaves out what only an `__init__` mentions, as that has mostly run already.
    """
    waiting = deque([job.dataset, job.collate_fn, job.worker_init_fn, job.batch_transform])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        value = waiting.popleft()
        if type(value) not in PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if constructors or type(value) is not types.FunctionType or value.__name__ != "__init__":
                waiting += _parts_of(value)


def _library_of(value: Any) -> str:
    """The top-level module that a module, class, function or instance comes from."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        name = vars(value).get("__name__")
    else:
        name = (value if issubclass(kind, (type, types.FunctionType)) else kind).__module__
    return str(name).partition(".")[0]


def _parts_of(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if kind is dict:
        return _ends(value.values())
    if kind in (list, tuple):
        return _ends(value)
    if kind is types.FunctionType:
        return _used_by(value)
    if issubclass(kind, type):
        return () if is_library(str(value.__module__)) else [*vars(value).values(), *value.__bases__]
    if issubclass(kind, (types.ModuleType, types.FrameType)) or stays_in_trainer(kind):
        return ()
    return _ends(gc.get_referents(value))


def _ends(values: Any) -> list[Any]:
    return [*itertools.islice(values, _FROM_EACH_END), *itertools.islice(reversed(values), _FROM_EACH_END)]


def _used_by(function: types.FunctionType) -> Iterator[Any]:
    yield from closure_of(function).values()
    if is_library(str(function.__globals__.get("__name__"))):
        return
    names = names_in(function.__code__)
    yield from (function.__defaults__, function.__kwdefaults__)
    imported = [sys.modules.get(name) for name in names.imports]
    for value in (*map(function.__globals__.get, names.globals), *imported):
        yield value
        if value is not None and issubclass(type(value), types.ModuleType) and not is_library(value.__name__):
            yield from map(vars(value).get, names.attributes)
