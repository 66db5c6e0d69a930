"""An array in a GPU's memory, in the form that torch and CuPy both take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...transforms.dtypes import BFLOAT16
from .libraries import Memory


@dataclass(frozen=True, eq=False)
class DeviceArray:
    memory: Memory
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    dtype: np.dtype[Any]

    @classmethod
    def dense(
        cls, memory: Memory, stored_shape: tuple[int, ...], dtype: np.dtype[Any], channels_last: bool
    ) -> DeviceArray:
        """With `channels_last`, the last axis in memory shows as the third from last."""
        axes = range(len(stored_shape))
        strides = [math.prod(stored_shape[axis + 1 :]) * dtype.itemsize for axis in axes]
        order = [*axes[:-3], axes[-1], *axes[-3:-1]] if channels_last else axes
        return cls(memory, tuple(stored_shape[n] for n in order), tuple(strides[n] for n in order), dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It names no stream, as an array is complete by the time that anyone is given it."""
        return {
            "version": 2,
            "data": (self.memory.address if self.nbytes else 0, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": "<u2" if self.dtype == BFLOAT16 else self.dtype.str,
        }
