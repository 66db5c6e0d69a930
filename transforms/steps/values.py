"""Steps that turn pixels into a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ..program import Array, Layout
from ..step import ValueStep


@dataclass(frozen=True, init=False)
class ToTensor(ValueStep):
    """Make an HWC image a CHW array. uint8 becomes `dtype` in [0, 1]; other types keep their values."""

    needs = Layout.HWC
    makes = Layout.CHW

    dtype: str

    def __init__(self, dtype: DTypeLike = "float32") -> None:
        if np.dtype(dtype).name not in ("float16", "float32", "float64"):
            raise ValueError(f"dtype must be float16, float32 or float64, not {dtype!r}")
        self._settle(dtype=np.dtype(dtype).name)

    def map_values(self, image: Array) -> Array:
        if image.dtype != np.uint8:
            return image
        scaled: Array = image.astype(self.dtype) / np.array(255, self.dtype)
        return scaled


@dataclass(frozen=True, init=False)
class Normalize(ValueStep):
    """(value - mean) / std on a CHW float image, with one number for all channels or one for each.

    `inplace` is taken for torchvision's sake; the input is never changed.
    """

    needs = Layout.CHW

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
    ) -> None:
        self._settle(mean=_per_channel("mean", mean), std=_per_channel("std", std))
        if 0 in self.std:
            raise ValueError(f"std must not hold a zero, but is {std!r}")

    def map_values(self, image: Array) -> Array:
        if image.dtype.kind != "f":
            raise TypeError(f"Normalize needs a CHW float image, not {image.dtype}: put ToTensor before it")
        channels = image.shape[-1]
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise ValueError(f"{self!r} does not fit an image with {channels} channel(s)")
        normalised: Array = (image - np.array(self.mean, image.dtype)) / np.array(self.std, image.dtype)
        return normalised


def _per_channel(name: str, values: float | Sequence[float]) -> tuple[float, ...]:
    array = np.asarray(values, np.float64)
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"{name} must be a number, or one number for each channel, not {values!r}")
    return tuple(array.reshape(-1).tolist())
