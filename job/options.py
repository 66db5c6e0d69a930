"""The options that the loaders take as keywords, and `feedline run` as flags."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..system.device_names import CUDA

Wording = Callable[[str], str]  # Puts advice, which is written for keywords, into the user's own terms.

_AS_FLAGS = {
    r"\bfuse=False": "--no-fuse",
    r"\bmatch_torch=True": "--match-torch",
    r"\bscaled_decode=True": "--scaled-decode",
    r"\bworker_device='([^']*)'": r"--worker-device \1",
    r"\bworker_device\b": "--worker-device",
    r"\bloader\.explain\(\)": "`feedline run --explain`",
}


def as_flags(advice: str) -> str:
    """The wording for a program under `feedline run`, which has no loader to give keywords to."""
    for keyword, flag in _AS_FLAGS.items():
        advice = re.sub(keyword, flag, advice)
    return advice


def check_scaled_decode(
    scaled_decode: Any, *, fuse: bool, match_torch: bool, worker_device: str, cache: str | None = None
) -> None:
    if not isinstance(scaled_decode, bool):
        raise TypeError(f"scaled_decode must be True or False, not {scaled_decode!r}")
    caches_pixels, uses_gpu = cache == "decoded", str(worker_device).startswith(CUDA)
    conflicts = {
        "match_torch=True, which promises torch's own pixels": match_torch,
        "fuse=False, which leaves decoding to the dataset": not fuse,
        "cache='decoded', which keeps images at their full size (cache='encoded' is fine)": caches_pixels,
        f"worker_device={worker_device!r}, as a GPU decodes at full size": uses_gpu,
    }
    for conflict, holds in conflicts.items():
        if scaled_decode and holds:
            raise ValueError(f"scaled_decode=True cannot be used with {conflict}: leave one of them out")
