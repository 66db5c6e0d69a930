"""Checks the loaders' keywords that go straight into a job."""

from __future__ import annotations

import numbers
import os
import types
from typing import Any

from .devices.names import CUDA

DEFAULT_MAX_ERROR_SHARE = 0.1

_MODULE_FORMS = (str, types.ModuleType, os.PathLike)


def check_options(
    *, stream: bool, on_error: Any, max_error_share: Any, cache: Any, cache_bytes: Any, py_modules: Any
) -> None:
    _require_one_of("on_error", on_error, ("raise", "skip", "replace"))
    if stream and on_error != "raise":
        raise ValueError(
            f"on_error={on_error!r} needs a dataset with indices. A stream that has raised cannot go on, "
            "so catch its errors in its own __iter__"
        )
    if not _is_number(max_error_share, numbers.Real) or not 0 <= max_error_share <= 1:
        raise ValueError(f"max_error_share must be a number from 0 to 1, not {max_error_share!r}")
    _require_one_of("cache", cache, (None, "encoded", "decoded"))
    if cache_bytes is not None:
        if cache is None:
            raise ValueError("cache_bytes is the size of a cache: add cache='encoded' or cache='decoded'")
        if not _is_number(cache_bytes, numbers.Real) or not 0 <= cache_bytes < 2**62:
            raise ValueError(f"cache_bytes must be a number of bytes, such as 8 * 2**30, not {cache_bytes!r}")
    is_list = isinstance(py_modules, list | tuple | set | frozenset | None)
    if not is_list or not all(isinstance(each, _MODULE_FORMS) for each in py_modules or ()):
        raise TypeError(f"py_modules must be a list of modules, their names or paths, not {py_modules!r}")


def check_scaled_decode(
    scaled_decode: Any, *, fuse: bool, match_torch: bool, worker_device: str, cache: str | None = None
) -> None:
    if not isinstance(scaled_decode, bool):
        raise TypeError(f"scaled_decode must be True or False, not {scaled_decode!r}")
    conflicts = {
        "match_torch=True, which promises torch's own pixels": match_torch,
        "fuse=False, which leaves decoding to the dataset": not fuse,
        "cache='decoded', which keeps images at their full size (cache='encoded' is fine)": cache
        == "decoded",
        f"worker_device={worker_device!r}, as a GPU decodes at full size": str(worker_device).startswith(
            CUDA
        ),
    }
    for conflict, holds in conflicts.items():
        if scaled_decode and holds:
            raise ValueError(f"scaled_decode=True cannot be used with {conflict}: leave one of them out")


def _require_one_of(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
