"""Lets torchvision's folders crop before they decode, if their `loader` is `decode_image`.

A tensor cannot be postponed, as C code reads it without asking. But where a loader does nothing but call
`decode_image`, and the transform is a Compose, none of the user's code comes between the file and the steps.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ...compiler.provenance import is_own_method, unhooked
from ...state.libraries import class_path
from ..hooking import Hook
from ..known_names import COMPOSES, TV_FOLDERS
from ..library_changes import is_libraries_function
from . import undecoded
from .chains import Chains, current, is_plain_compose

_FIELDS = {"samples", "loader", "transform", "target_transform"}
_IDLE_INSTRUCTIONS = {"RESUME", "NOP", "COPY_FREE_VARS", "PUSH_NULL", "KW_NAMES", "PRECALL"}


def hook() -> Hook | None:
    """The hook on `DatasetFolder.__getitem__`, if that is torchvision's own and uses only what is known."""
    owner = getattr(sys.modules.get(TV_FOLDERS), "DatasetFolder", None)
    if owner is None or not is_own_method(owner, "__getitem__"):
        return None
    original = unhooked(vars(owner)["__getitem__"])
    return _hook_on(owner, original) if set(original.__code__.co_names) == _FIELDS else None


@functools.cache
def _hook_on(owner: type, original: Callable[..., Any]) -> Hook:
    @functools.wraps(original)
    def get_item(folder: Any, index: Any) -> Any:
        chains, fields = current.get(), vars(folder)
        if not (chains and _only_decodes(fields.get("loader")) and _is_compiled(fields.get("transform"))):
            return original(folder, index)
        stand_in = SimpleNamespace(
            samples=folder.samples,
            loader=functools.partial(_load, folder.loader),
            transform=functools.partial(_transform, chains, folder.transform),
            target_transform=folder.target_transform,
        )
        return original(stand_in, index)

    return Hook(owner, "__getitem__", get_item, original)


def _load(loader: Callable[[Any], Any], path: Any) -> Any:
    token = undecoded.is_wanted.set(True)
    try:
        with suppress(AttributeError, TypeError):  # A new release may go on to use its operator's result.
            return loader(path)
    finally:
        undecoded.is_wanted.reset(token)
    return loader(path)


def _transform(chains: Chains, compose: Any, sample: Any) -> Any:
    is_undecoded = type(sample) is undecoded.UndecodedTensor
    return chains.run_on_undecoded(compose, sample) if is_undecoded else compose(sample)


def _is_compiled(transform: Any) -> bool:
    if not is_plain_compose(transform):
        return False
    method = vars(type(transform))[COMPOSES[class_path(type(transform))]]
    return unhooked(method) is not method


def _only_decodes(loader: Any) -> bool:
    """Whether it is `decode_image` or `read_image`, or returns the result of one call of either."""
    if type(loader) is functools.partial:
        return _is_decoder(loader.func)
    if type(loader) is not FunctionType or not (names := _only_callee(loader.__code__)):
        return _is_decoder(loader)
    callee = loader.__globals__.get(names[0])
    for name in names[1:]:
        callee = vars(callee).get(name) if type(callee) is ModuleType else None
    return _is_decoder(callee)


def _is_decoder(function: Any) -> bool:
    members = getattr(sys.modules.get("torchvision.io.image"), "__dict__", {})
    decoders = members.get("decode_image"), members.get("read_image")
    return any(function is each for each in decoders) and all(map(is_libraries_function, decoders))


@functools.lru_cache(maxsize=64)
def _only_callee(code: CodeType) -> tuple[str, ...]:
    """The parts of the dotted name `f`, if the code is `return f(...)` of names and constants alone."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE_INSTRUCTIONS]
    if len(steps) < 3 or steps[0].opname != "LOAD_GLOBAL" or steps[-1].opname != "RETURN_VALUE":
        return ()
    if not steps[-2].opname.startswith("CALL") or not all(step.opname[:5] == "LOAD_" for step in steps[:-2]):
        return ()
    attributes = takewhile(lambda step: step.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[1:])
    return tuple(step.argval for step in (steps[0], *attributes))
