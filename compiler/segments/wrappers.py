"""Sees through a class of the user's that only hands its image to a Compose, as torchvision's presets do."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any

from ...transforms.compose import Transform
from ..provenance import member_of
from ..registration import is_registered
from .builder import is_chain


def _hand_on(self: Any, image: Any) -> Any:
    return self.transforms(image)


def chain_behind(transform: object) -> Transform | None:
    """The chain in `self.name`, if the transform's `__call__` is just `return self.name(image)`."""
    kind = type(transform)
    call = member_of(kind, "__call__")
    if type(call) is not FunctionType or _outline(call.__code__) != _outline(_hand_on.__code__):
        return None
    [name] = call.__code__.co_names
    finds_it_plainly = member_of(kind, "__getattribute__") is vars(object)["__getattribute__"]
    if is_registered(transform) or not finds_it_plainly or hasattr(member_of(kind, name), "__get__"):
        return None
    chain: Transform | None = getattr(transform, "__dict__", {}).get(name)
    return chain if is_chain(chain) else None


def _outline(code: CodeType) -> tuple[object, ...]:
    """What code does, apart from the names that it uses."""
    return code.co_code, code.co_argcount, code.co_kwonlyargcount, len(code.co_names)
