"""Checks for the arguments that steps share, in the forms that torchvision takes."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..program import Program, Size

SizeLike = int | Sequence[int]
InterpolationLike = str | int | enum.Enum

_INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic")
_PILLOW_CODES = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def sides(size: Any, pair: str = "(height, width)") -> tuple[int, ...]:
    """One or two positive whole numbers."""
    try:
        values = tuple(operator.index(side) for side in (size if np.ndim(size) else [size]))
    except (TypeError, ValueError):
        raise TypeError(f"size must be an int or {pair}, not {size!r}") from None
    if len(values) not in (1, 2) or min(values) < 1:
        raise ValueError(f"size must be a positive int or {pair}, not {size!r}")
    return values


def height_and_width(size: SizeLike) -> Size:
    values = sides(size)
    return values[0], values[-1]


def interpolation_name(interpolation: InterpolationLike) -> str:
    """Takes a name, torchvision's InterpolationMode or Pillow's Resampling."""
    value = interpolation.value if isinstance(interpolation, enum.Enum) else interpolation
    name = _PILLOW_CODES.get(value) if isinstance(value, int) else value
    if name not in _INTERPOLATIONS:
        raise ValueError(f"interpolation must be one of {', '.join(_INTERPOLATIONS)}, not {interpolation!r}")
    return str(name)


def require_antialias(antialias: bool | None) -> None:
    if antialias is not None and not antialias:
        raise ValueError("antialias=False is not supported: resizing always antialiases, as Pillow's does")


def probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, not {p!r}")
    return float(p)


def bounds(name: str, pair: Sequence[float]) -> tuple[float, float]:
    if np.shape(pair) != (2,) or not 0 <= pair[0] <= pair[1] < np.inf:
        raise ValueError(f"{name} must be (low, high) with 0 <= low <= high, not {pair!r}")
    return float(pair[0]), float(pair[1])


def per_channel(name: str, values: float | Sequence[float]) -> tuple[float, ...]:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim > 1 or array.size == 0 or values is None:
        raise ValueError(f"{name} must be a number, or one number for each channel, not {values!r}")
    return tuple(array.reshape(-1).tolist())


def colour_parameters(colour: Sequence[float], program: Program) -> tuple[float, ...]:
    """A number for each channel, and at least the three that native kernels take."""
    if len(colour) not in (1, program.channels):
        raise ValueError(f"the fill {tuple(colour)} does not fit an image with {program.channels} channel(s)")
    if program.dtype.kind in "iu":
        limits = np.iinfo(program.dtype)
        colour = [int(min(max(value, limits.min), limits.max)) for value in colour]
    return (*colour, *[colour[0]] * (max(program.channels, 3) - len(colour)))
