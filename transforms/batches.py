"""Reaches into a batch: a tuple, list or dict of arrays or tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from .pictures import is_tensor


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_batch_of_images(value: Any) -> bool:
    return is_array(value) and value.ndim == 4


def map_members(batch: Any, function: Callable[[Any], Any]) -> Any:
    """A batch of the same structure, with `function` applied to all that is not a tuple, list or dict."""
    if isinstance(batch, Mapping):
        members = {key: map_members(member, function) for key, member in batch.items()}
        if not isinstance(batch, MutableMapping):
            return members
        mapped = copy.copy(batch)
        mapped.update(members)
        return mapped
    if not isinstance(batch, tuple | list):
        return function(batch)
    items = [map_members(member, function) for member in batch]
    return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
