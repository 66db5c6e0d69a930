"""Intercepts users' calls of a Compose, and of Pillow's and torchvision's functions, while a batch is made.

The hooks are on the libraries' classes and modules, so they find a call wherever it is made, and change no
object of the user's. They do nothing on any other thread.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from ...compiler.provenance import is_own_method, unhooked
from ...compiler.segments.check import isolated
from ...transforms.backends.choice import is_native
from ..hooking import Hook, Hooked, lock, members_of
from ..known_names import COMPOSES, V2
from ..library_changes import is_libraries_function, snapshot
from ..pillow import can_postpone
from ..warning import warn
from . import folders, pillow_calls, torchvision_calls
from .chains import Chains, current, has_plain_members
from .replacement import Replacement


def _is_being_compiled() -> bool:
    """Whether `torch.compile` is following the call. It can follow only the library's own function."""
    return "torch.compiler" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


class _NativeHook(Hook):
    """Offers each call to a replacement, once that has passed its trial."""

    def __init__(self, replacement: Replacement, original: Callable[..., Any]) -> None:
        self._trial = partial(replacement.matches, original)
        self.name = f"{original.__module__}.{getattr(original, '__qualname__', original.__name__)}"
        self._applies, native = replacement.applies, replacement.function

        @functools.wraps(original, updated=())
        def hook(*arguments: Any, **options: Any) -> Any:
            if not _is_being_compiled() and current.get() is not None and self.is_usable():
                try:
                    if (result := native(*arguments, **options)) is not NotImplemented:
                        return result
                except (TypeError, RuntimeError):
                    pass  # Its arguments are unusual or wrong. The library takes them, or says why not.
            return original(*arguments, **options)

        setattr(hook, "__prepare_scriptable__", lambda: original)  # noqa: B010 (TorchScript compiles this.)
        super().__init__(replacement.owner, replacement.name, hook, original)

    def is_usable(self) -> bool:
        return (self._applies is None or self._applies()) and self._is_sound

    @functools.cached_property
    def _is_sound(self) -> bool:
        if not contextvars.Context().run(can_postpone):
            return False
        if not (matches := bool(isolated(self._trial))):
            warn(f"Feedline has no native form of this release's {self.name}, so it takes longer")
        return matches


def _native_hooks() -> list[_NativeHook]:
    """They are kept for as long as the libraries' code stays the same, and forked workers inherit them."""
    libraries = snapshot()
    if _NativeHook not in libraries.verdicts:
        # A program that has patched a library gets what it asked for.
        replacements = [] if libraries.replaced_under("PIL") else list(pillow_calls.REPLACEMENTS)
        replacements += [] if libraries.replaced_under(V2) else torchvision_calls.replacements()
        libraries.verdicts[_NativeHook] = list(_hooks_for(replacements))
    hooks: list[_NativeHook] = libraries.verdicts[_NativeHook]
    return hooks


def _hooks_for(replacements: list[Replacement]) -> Iterator[_NativeHook]:
    for replacement in replacements:
        original = unhooked(members_of(replacement.owner).get(replacement.name))
        if callable(original) and is_libraries_function(original):
            yield _NativeHook(replacement, original)


def native_functions() -> set[str]:
    """The names of the functions whose native forms are in use. This makes every trial that is still due."""
    return {hook.name for hook in _native_hooks() if hook.is_usable()} if is_native() else set()


class ComposeHooks:
    """The hooks for one reader. Make each batch inside `with hooks():`."""

    def __init__(self, *, exact: bool = True) -> None:
        """With `exact`, steps whose fused pixels are only close to the library's run as written."""
        self._chains = Chains(exact)
        self._hooks: list[Hook] = []
        if is_native():
            with lock:
                self._hooks = list(filter(None, [*map(_compose_hook, COMPOSES), folders.hook()]))
                self._hooks += _native_hooks()

    def __call__(self) -> AbstractContextManager[None]:
        return Hooked(self._hooks, current, self._chains if self._hooks else None)


_compose_hooks: dict[str, Hook | None] = {}


def _compose_hook(path: str) -> Hook | None:
    module, _, name = path.rpartition(".")
    owner, method = getattr(sys.modules.get(module), name, None), COMPOSES[path]
    if owner is None or path in _compose_hooks:
        return _compose_hooks.get(path)
    original: Any = vars(owner).get(method)
    if original and not is_own_method(owner, method):
        return None  # The program has replaced it, and gets what it asked for.
    _compose_hooks[path] = None
    with suppress(Exception):  # The hook only calls the members in turn, so the method must do the same.
        if original(owner([lambda text: text + "b", lambda text: text + "c"]), "a") == "abc":
            _compose_hooks[path] = Hook(owner, method, _compiling(original), original)
    if _compose_hooks[path] is None:
        warn(f"Feedline cannot hook this release of {path}, so it runs as written")
    return _compose_hooks[path]


def _compiling(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(compose: Any, /, *inputs: Any, **options: Any) -> Any:
        chains = None if _is_being_compiled() else current.get()
        if chains is None or len(inputs) != 1 or options or not has_plain_members(compose):
            return original(compose, *inputs, **options)
        return chains.run(compose, inputs[0])

    return call
