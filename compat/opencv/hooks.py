"""Offers the shortcuts each call of the libraries' functions, while a batch is being made."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ...compiler.provenance import unhooked
from ...transforms.backends.choice import is_native, vector_level
from ..hooking import Hook, Hooked, lock
from ..quirks import threads_stopped
from . import albumentations, decoding, resizing
from .trials import Declined, Trials, batch_level

_Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class _Shortcut:
    """A function that stands for the one of the same name in `module`, where the callers look it up."""

    module: str
    function: _Function
    trial: Callable[..., bool]
    usual_cases: Sequence[tuple[Hashable, ...]] = ()  # Those that are worth trying before a fork.

    @property
    def name(self) -> str:
        return self.function.__name__


_OPENCV = (
    _Shortcut("cv2", decoding.imread, decoding.decodes_alike, decoding.USUAL_CASES),
    _Shortcut("cv2", decoding.imdecode, decoding.decodes_alike, decoding.USUAL_CASES),
    _Shortcut("cv2", resizing.resize, resizing.resizes_alike, [()]),
)
_PIXEL, _GEOMETRIC = "albumentations.augmentations.pixel", "albumentations.augmentations.geometric"
_ALBUMENTATIONS = (
    _Shortcut(f"{_PIXEL}.transforms", albumentations.normalize, albumentations.normalizes_alike),
    _Shortcut(f"{_PIXEL}.functional", albumentations.shift_hsv, albumentations.shifts_alike),
    _Shortcut(f"{_GEOMETRIC}.functional", albumentations.is_identity_matrix, albumentations.is_as_strict),
    _Shortcut("albucore", albumentations.multiply_add, albumentations.multiplies_alike),
)


class _ShortcutHook(Hook):
    """It lasts as long as the process, so forked workers inherit the results of its trials."""

    def __init__(self, shortcut: _Shortcut, module: ModuleType, original: _Function) -> None:
        self.shortcut = shortcut
        self.trials = trials = Trials(f"{shortcut.module}.{shortcut.name}", original, shortcut.trial)

        @functools.wraps(original)
        def hook(*arguments: Any, **options: Any) -> Any:
            if batch_level.get():
                try:
                    return shortcut.function(trials, *arguments, **options)
                except (Declined, TypeError):  # The second is for arguments that only the library takes.
                    pass
            return original(*arguments, **options)

        super().__init__(module, shortcut.name, hook, original)


_hook_for = functools.cache(_ShortcutHook)


class OpenCvHooks:
    """The hooks for one reader. Make each batch inside `with hooks():`."""

    def __init__(self) -> None:
        for hook in _hooks():
            if isinstance(hook.trials.original, FunctionType):  # The program may have patched what it calls.
                hook.trials.forget()

    def __call__(self) -> AbstractContextManager[None]:
        return Hooked(_hooks(), batch_level, vector_level())


def hooked_names() -> list[str]:
    """The functions that would be hooked if a batch were made now.

    This makes OpenCV's usual trials, so that workers that are forked later need not.
    """
    hooks = _hooks()
    with threads_stopped():  # Or OpenCV might start threads, which the program's own forks would wait for.
        for hook in hooks:
            for case in hook.shortcut.usual_cases:
                hook.trials.passes(*case)
    return [hook.shortcut.name for hook in hooks]


def _hooks() -> list[_ShortcutHook]:
    with lock:
        return [_hook_for(*each) for each in _hookable()]


def _hookable() -> Iterator[tuple[_Shortcut, ModuleType, _Function]]:
    """The shortcuts whose functions have been imported, and which the program has not replaced."""
    if "cv2" not in sys.modules or not is_native():
        return
    for shortcut in _OPENCV + _ALBUMENTATIONS * albumentations.is_known_release():
        if (module := sys.modules.get(shortcut.module)) is not None:
            original = unhooked(vars(module).get(shortcut.name))
            if _is_own(original, shortcut.name):
                yield shortcut, module, original


def _is_own(function: object, name: str) -> bool:
    """Whether it is the library's function, inside none but the library's decorators."""
    while isinstance(function, FunctionType):
        if str(function.__globals__.get("__name__")).partition(".")[0] not in albumentations.RELEASES:
            return False
        if "__wrapped__" not in vars(function):
            return function.__name__ == name
        function = vars(function)["__wrapped__"]
    return isinstance(function, BuiltinFunctionType) and function.__name__ == name
