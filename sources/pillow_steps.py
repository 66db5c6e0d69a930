"""Lets torchvision's steps, which refuse or ignore arrays, be the transform of a dataset that yields them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

_TAKE_ARRAYS = ("ToTensor", "ToImage", "ToPILImage", "Lambda")
_LIBRARIES = ("torchvision.transforms.", "timm.data.")


def for_array_images(transform: Callable[..., Any]) -> Callable[..., Any]:
    """`transform`, after torchvision's own conversion to a Pillow image if its first step needs one."""
    first: Any = transform
    while type(first).__module__.startswith((*_LIBRARIES, "feedline.")) and hasattr(first, "transforms"):
        members = first.transforms
        first = next(iter(members), None) if isinstance(members, Iterable) else members
    kind = type(first)
    if not kind.__module__.startswith(_LIBRARIES) or kind.__name__ in _TAKE_ARRAYS:
        return transform
    steps = sys.modules["torchvision.transforms"]
    converted: Callable[..., Any] = steps.Compose([steps.ToPILImage(), transform])
    return converted
