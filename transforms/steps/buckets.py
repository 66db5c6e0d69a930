"""Aspect buckets: which one an image belongs to, and the step that gives it its bucket's size."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.program import Array, Program, Size
from ..core.step import Step
from . import arguments
from .arguments import InterpolationLike
from .geometry import emit_crop, emit_resize

_WIDE = ((4, 5), (3, 4), (2, 3), (9, 16), (1, 2), (1, 3), (1, 4))
# The shapes of the default buckets, as (height, width), from the tallest to the widest.
SHAPES: tuple[Size, ...] = (*((long, short) for short, long in reversed(_WIDE)), (1, 1), *_WIDE)


def checked_buckets(buckets: Sequence[Sequence[int]]) -> tuple[Size, ...]:
    """A user's buckets, from the tallest to the widest."""
    if np.shape(buckets)[1:] != (2,) or not len(buckets):
        raise ValueError(f"buckets must be a list of (height, width), not {buckets!r}")
    sizes = sorted(set(map(arguments.height_and_width, buckets)), key=lambda size: size[1] / size[0])
    if len({width / height for height, width in sizes}) < len(sizes):
        raise ValueError(f"each bucket must have an aspect ratio of its own, but they are {sizes}")
    return tuple(sizes)


def nearest_bucket(shapes: Sequence[Size], heights: Array, widths: Array) -> Array:
    """For each image, the number of the shape for which it loses the least by a crop."""
    ratios = np.array([width / height for height, width in shapes])
    edges = np.sqrt(ratios[1:] * ratios[:-1])
    return np.searchsorted(edges, np.maximum(widths, 1, dtype=np.float64) / np.maximum(heights, 1))


@dataclass(frozen=True, init=False)
class ResizeToBucket(Step):
    """Crop the middle of an image to the nearest bucket's aspect ratio, and resize it to that bucket's size.

    If `size` is a number, the buckets are `BucketSampler`'s default ones. Each then has about `size` squared
    pixels, and sides that are multiples of `multiple`. Otherwise `size` lists each bucket's (height, width).
    """

    shapes: tuple[Size, ...]
    sizes: tuple[Size, ...]
    interpolation: str

    def __init__(
        self,
        size: int | Sequence[Sequence[int]],
        interpolation: InterpolationLike = "bilinear",
        multiple: int = 16,
    ) -> None:
        if np.ndim(size):
            shapes = sizes = checked_buckets(size)  # type: ignore[arg-type]
        else:
            [side] = arguments.sides(size)
            if operator.index(multiple) < 1:
                raise ValueError(f"multiple must be a positive int, not {multiple!r}")

            def scaled(own: int, other: int) -> int:
                return max(round(side * math.sqrt(own / other) / multiple), 1) * multiple

            shapes, sizes = SHAPES, tuple((scaled(*shape), scaled(*shape[::-1])) for shape in SHAPES)
        self._set_fields(
            shapes=shapes, sizes=sizes, interpolation=arguments.interpolation_name(interpolation)
        )

    def lower(self, program: Program) -> None:
        full_heights, full_widths = program.heights, program.widths
        heights, widths = np.array(self.sizes)[nearest_bucket(self.shapes, full_heights, full_widths)].T
        kept_heights = np.clip(np.rint(full_widths * heights / widths), 1, full_heights)
        kept_widths = np.clip(np.rint(full_heights * widths / heights), 1, full_widths)
        top, left = (full_heights - kept_heights) // 2, (full_widths - kept_widths) // 2
        emit_crop(program, top, left, kept_heights, kept_widths)
        emit_resize(program, heights, widths, self.interpolation)

    def output_size(self, size: Size | None) -> Size | None:
        if size is None:
            return self.sizes[0] if len(set(self.sizes)) == 1 else None
        return self.sizes[int(nearest_bucket(self.shapes, np.array(size[0]), np.array(size[1])))]
