"""Gluon's rotations, which come after ToTensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..backend import float_kernel
from ..program import Layout, Program
from ..reference.gluon_rotate import gluon_rotate
from .arguments import number
from .face import Face


class _Rotation(Face):
    needs = Layout.CHW

    zoom_in: bool
    zoom_out: bool

    def _settle_zoom(self, zoom_in: bool, zoom_out: bool) -> None:
        if zoom_in and zoom_out:
            raise ValueError("zoom_in and zoom_out cannot both be True")
        self._settle(zoom_in=bool(zoom_in), zoom_out=bool(zoom_out))

    def _emit(self, program: Program, degrees: ArrayLike, where: ArrayLike = True) -> None:
        if program.dtype != np.float32:
            raise TypeError(
                f"{type(self).__name__} needs a CHW float32 image, not {program.dtype}: put it after ToTensor"
            )
        cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        heights, widths = program.heights, program.widths
        # How many times larger than the image its rotated outline is, on the axis where that is most.
        growth = np.abs(cosine) + np.abs(sine) * np.maximum(heights / widths, widths / heights)
        zoom = growth ** (self.zoom_out - self.zoom_in)
        program.emit(float_kernel(gluon_rotate), cosine * zoom, sine * zoom, where=where)


@dataclass(frozen=True, init=False)
class Rotate(_Rotation):
    """Turn anticlockwise, filling with zeros. `zoom_in` hides the fill; `zoom_out` keeps every corner."""

    rotation_degrees: float
    zoom_in: bool
    zoom_out: bool

    def __init__(self, rotation_degrees: float, zoom_in: bool = False, zoom_out: bool = False) -> None:
        self._settle(rotation_degrees=number("rotation_degrees", rotation_degrees))
        self._settle_zoom(zoom_in, zoom_out)

    def lower(self, program: Program) -> None:
        self._emit(program, self.rotation_degrees)


@dataclass(frozen=True, init=False)
class RandomRotation(_Rotation):
    """With probability `rotate_with_proba`, turn as Rotate does, by an angle between `angle_limits`."""

    angle_limits: tuple[float, float]
    zoom_in: bool
    zoom_out: bool
    rotate_with_proba: float

    def __init__(
        self,
        angle_limits: Sequence[float],
        zoom_in: bool = False,
        zoom_out: bool = False,
        rotate_with_proba: float = 1.0,
    ) -> None:
        if np.shape(angle_limits) != (2,) or not angle_limits[0] < angle_limits[1]:
            raise ValueError(f"angle_limits must be (low, high) with low < high, not {angle_limits!r}")
        self._settle(
            angle_limits=tuple(number("angle_limits", limit) for limit in angle_limits),
            rotate_with_proba=number("rotate_with_proba", rotate_with_proba, 0, 1),
        )
        self._settle_zoom(zoom_in, zoom_out)

    def lower(self, program: Program) -> None:
        chance, share = program.draws.uniform("gluon.RandomRotation", 2).T
        low, high = self.angle_limits
        self._emit(program, low + (high - low) * share, chance < self.rotate_with_proba)
