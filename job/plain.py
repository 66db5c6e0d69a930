"""Users' states as JSON-safe values. Nothing is pickled, so opening a checkpoint runs no code."""

from __future__ import annotations

import base64
import math
import sys
from collections import deque
from typing import Any

import numpy as np

_TAG = "$"
_AS_THEY_ARE = {type(None), bool, int, str}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def to_plain(value: Any) -> Any:
    """A copy that shares nothing with `value`. What has no plain form is a TypeError."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is float:
        return value if math.isfinite(value) else {_TAG: ["float", repr(value)]}
    if isinstance(value, list):
        return list(value) if set(map(type, value)) <= _AS_THEY_ARE else [to_plain(each) for each in value]
    if isinstance(value, dict) and _TAG not in value and all(type(key) is str for key in value):
        return {key: to_plain(each) for key, each in value.items()}
    return {_TAG: _tagged(value)}


def _tagged(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return ["dict", [[to_plain(key), to_plain(each)] for key, each in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, to_plain(list(value))]
    if isinstance(value, deque):
        return ["deque", to_plain(list(value)), value.maxlen]
    if isinstance(value, bytes):
        return ["bytes", as_text(value)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return [name, as_text(value.tobytes()), value.dtype.str, list(value.shape)]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return ["tensor", *_tagged(value.detach().to("cpu", copy=True).numpy())[1:]]
    raise TypeError(f"a {type(value).__name__} has no JSON-safe form")


def from_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [from_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: from_plain(each) for key, each in value.items()}
    name, content, *more = value[_TAG]
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](from_plain(content))
    if name == "dict":
        return dict(from_plain(content))
    if name == "deque":
        return deque(from_plain(content), *more)
    if name == "float":
        return float(content)
    if name == "bytes":
        return base64.b64decode(content)
    dtype, shape = more
    data = bytearray(base64.b64decode(content))
    array = np.frombuffer(data, dtype).reshape(shape) if data else np.zeros(shape, dtype)
    if name == "tensor":
        import torch

        return torch.from_numpy(array)
    return array if name == "array" else array[()]


def as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
