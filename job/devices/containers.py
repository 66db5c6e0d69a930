"""Walks the containers that a batch is made of."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_leaves(batch: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """The batch with `change` applied to all that is not a container."""
    if type(batch) is list:  # Most batches, and much cheaper.
        return [map_leaves(field, change, is_leaf) for field in batch]
    fields = None if is_leaf is not None and is_leaf(batch) else _fields(batch)
    if fields is None:
        return change(batch)
    changed = {key: map_leaves(field, change, is_leaf) for key, field in fields.items()}
    return batch if all(changed[key] is field for key, field in fields.items()) else _like(batch, changed)


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _like(model: Any, fields: dict[Any, Any]) -> Any:
    kind: Any = type(model)
    if isinstance(model, tuple):
        return kind(*fields.values()) if hasattr(model, "_fields") else kind(fields.values())
    if isinstance(model, Mapping) and not isinstance(model, MutableMapping):
        return kind(fields)
    clone = copy.copy(model)
    for key, field in fields.items():
        if isinstance(clone, (list, MutableMapping)):
            clone[key] = field
        else:
            object.__setattr__(clone, key, field)  # The dataclass may be frozen.
    return clone
