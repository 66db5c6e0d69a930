"""Notes the options of some transforms, to tell cheaply whether users' code has changed any since."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..compat.known_names import MODULE_CONTAINERS, MODULE_LIST
from ..state.libraries import class_path
from ..transforms.core.pictures import is_tensor
from ..transforms.core.step import Step
from .segments.builder import is_chain, is_known
from .segments.wrappers import chain_behind
from .watch import Watch

_ATOMS = frozenset({int, float, bool, str, type(None)})
_LARGEST_ARRAY = 256


class OptionWatch(Watch):
    """A watch on transforms' options, which also turns them into hashable values."""

    def __init__(self) -> None:
        super().__init__()
        self._open: set[int] = set()

    def value_of(self, option: Any) -> object:
        """A hashable value, equal for equal options. Whatever may change in `option` is watched."""
        kind = type(option)
        if kind in _ATOMS:
            return kind, option
        if id(option) in self._open:
            return object()
        self._open.add(id(option))
        value = self._contents_of(option)
        self._open.remove(id(option))
        return kind, value

    def _contents_of(self, option: Any) -> object:
        if isinstance(option, list | dict):
            self.watch(option)
        if isinstance(option, list | tuple | dict) and len(option) > _LARGEST_ARRAY:
            return _ByIdentity(option)
        if isinstance(option, list | tuple):
            return tuple(map(self.value_of, option))
        if isinstance(option, dict):
            return tuple((key, self.value_of(item)) for key, item in option.items())
        if isinstance(option, np.ndarray) or is_tensor(option):
            if np.prod(option.shape) > _LARGEST_ARRAY:
                return object()
            self.watch_array(option)
            return option.dtype, repr(option.tolist())
        if isinstance(option, Step):  # It cannot change, but the members of a container may.
            return _ByIdentity(option), self.value_of(getattr(option, "transforms", None))
        if is_known(option) or is_chain(option) or class_path(type(option)) == MODULE_LIST:
            attributes = getattr(option, "__dict__", {})
            self.watch(attributes)
            # Empty private containers are a module's bookkeeping, which would be slow to watch.
            return tuple(
                (name, self.value_of(item))
                for name, item in attributes.items()
                if name in MODULE_CONTAINERS or name[0] != "_" or not isinstance(item, dict | set) or item
            )
        if (chain := chain_behind(option)) is not None:
            for owner in (option, *type(option).__mro__[:-1]):
                self.watch(vars(owner))
            return self.value_of(chain)
        return _ByIdentity(option)


class _ByIdentity:
    """Compares an object by identity, and holds it so that its id is not reused."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._held is self._held
