"""The ops on uint8 pixels: which part of its input each needs, and the passes that it becomes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..program import Array, Filter, Kernel, Op
from ..reference import (
    blur,
    colour,
    erasing,
    geometry,
    gluon_colour,
    opencv_resize,
    padding,
    tensor_colour,
    warp,
)
from .passes import Kind, Passes, columns, resized, whole, within

_CORNER = len(Filter)  # The kernel's number for `resize_from_corner`'s filter.


@dataclass(frozen=True)
class _Rule:
    # Takes the passes so far, the op, and the window of its result that later ops need.
    add: Callable[[Passes, Op, Array], None]
    # Takes the op's parameters, its input's sizes and that window. None: it needs and makes whole images.
    needs: Callable[[Array, Array, Array], Array] | None = None


def needed_windows(ops: Sequence[Op], sizes: Sequence[Array]) -> list[Array]:
    """The part of each image that matters before each op and after the last. `sizes` are at those points."""
    windows = [whole(sizes[-1])]
    for op, before in zip(reversed(ops), reversed(sizes[:-1]), strict=True):
        window = windows[-1]
        if op.active.any():
            needs = RULES[op.kernel].needs
            needed = within(needs(op.parameters, before, window), before) if needs else whole(before)
            window = np.where(op.active[:, None], needed, window)
        windows.append(window)
    return windows[::-1]


def add_ops(passes: Passes, ops: Sequence[Op], windows: Sequence[Array]) -> None:
    for op, window in zip(ops, windows[1:], strict=True):
        if op.active.any():
            RULES[op.kernel].add(passes, op, window)


def _is_inside(windows: Array, sizes: Array) -> Array:
    fits = (windows[:, :2] >= 0) & (windows[:, :2] + windows[:, 2:4] <= sizes[:, :2])
    return fits[:, 0] & fits[:, 1]


def _crop_needs(parameters: Array, sizes: Array, window: Array) -> Array:
    return np.hstack([window[:, :2] + parameters[:, :2], window[:, 2:]])


def _padded_crop_needs(parameters: Array, sizes: Array, window: Array) -> Array:
    folds = (parameters[:, 4] != padding.BORDERS.index("constant")) & ~_is_inside(parameters, sizes)
    return np.where(folds[:, None], whole(sizes), _crop_needs(parameters, sizes, window))


def _crop(passes: Passes, op: Op, window: Array) -> None:
    """A plain crop lacks the parameters for the border and the fill, and zeros are right for those."""
    corners, shapes = op.parameters[:, :2].astype(np.int64), resized(passes.shapes, op.parameters[:, 2:4])
    inside, views = _is_inside(op.parameters, passes.shapes), passes.views.copy()
    views[:, 0] += (corners * views[:, 1:3]).sum(axis=1)
    passes.show(op.active & inside, views, shapes)
    passes.make(Kind.WINDOW, op.active & ~inside, window, shapes, np.hstack([corners, op.parameters[:, 4:]]))


def _flip_needs(axis: int, parameters: Array, sizes: Array, window: Array) -> Array:
    flipped = window.copy()
    flipped[:, axis] = sizes[:, axis] - window[:, axis] - window[:, 2 + axis]
    return flipped


def _flip(axis: int, passes: Passes, op: Op, window: Array) -> None:
    views = passes.views.copy()
    views[:, 0] += (passes.shapes[:, axis] - 1) * views[:, 1 + axis]
    views[:, 1 + axis] *= -1
    passes.show(op.active, views, passes.shapes)


def _resize_parameters(parameters: Array) -> tuple[Array, Array, Array]:
    """The new sizes, the filter, and whether the vertical pass is the first."""
    if parameters.shape[1] == 2:
        parameters = columns(*parameters.T, _CORNER, False)
    return parameters[:, :2], parameters[:, 2], parameters[:, 3] != 0


def _reach(scales: Array, filters: Array) -> Array:
    """How far from an output's centre its inputs lie, at most."""
    reach: Array = np.maximum(scales, 1) * np.where(filters == Filter.BICUBIC, 2, 1)[:, None]
    return reach


def _resize_needs(parameters: Array, sizes: Array, window: Array) -> Array:
    new, filters, _ = _resize_parameters(parameters)
    scales = sizes / np.maximum(new, 1)  # Rows that the op skips may hold anything.
    reach = _reach(scales, filters)
    starts = np.floor((window[:, :2] + 0.5) * scales - reach) - 1
    ends = np.ceil((window[:, :2] + window[:, 2:] - 0.5) * scales + reach) + 1
    return np.where(np.tile(sizes == new, 2), window, np.hstack([starts, ends - starts]))


def _resize(passes: Passes, op: Op, window: Array) -> None:
    new, filters, vertical_first = _resize_parameters(op.parameters)
    old = passes.shapes[:, :2]
    source = within(_resize_needs(op.parameters, old, window), old)
    pitches = 2 * np.ceil(_reach(old / np.maximum(new, 1), filters)).astype(np.int64) + 4
    rows = np.arange(len(old))
    for vertical, is_last in ((vertical_first, False), (~vertical_first, True)):
        axes = np.where(vertical, 0, 1)
        done = np.column_stack([vertical, ~vertical]) | is_last
        part, pitch = np.where(np.tile(done, 2), window, source), pitches[rows, axes]
        passes.make(
            Kind.RESAMPLE,
            op.active & (old != new)[rows, axes],
            part,
            resized(passes.shapes, np.where(done, new, old)),
            columns(vertical, new[rows, axes], filters, pitch),
            work_bytes=4 * pitch * part[rows, 2 + axes],
        )


def _recolour(kind: Kind, passes: Passes, op: Op, window: Array) -> None:
    shapes = passes.shapes.copy()
    if kind in (Kind.GREY, Kind.GREY_TENSOR):
        shapes[:, 2] = op.parameters[:, 0]
    passes.make(kind, op.active, whole(shapes), shapes, op.parameters)


def _blur(passes: Passes, op: Op, window: Array) -> None:
    floats = passes.shapes.prod(axis=1) + op.parameters[:, :2].sum(axis=1).astype(np.int64)
    passes.make(Kind.BLUR, op.active, whole(passes.shapes), passes.shapes, op.parameters, 4 * floats)


def _warp(kind: Kind, passes: Passes, op: Op, window: Array) -> None:
    shapes = resized(passes.shapes, op.parameters[:, :2])
    passes.make(kind, op.active, whole(shapes), shapes, op.parameters[:, 2:], 4 * shapes[:, :2].sum(axis=1))


def _opencv_resize(passes: Passes, op: Op, window: Array) -> None:
    shapes = resized(passes.shapes, op.parameters[:, 5:])
    work_bytes = 4 * 9 * shapes[:, :2].sum(axis=1)
    passes.make(Kind.OPENCV_RESIZE, op.active, whole(shapes), shapes, op.parameters, work_bytes)


def _erase(passes: Passes, op: Op, window: Array) -> None:
    passes.fill(op.active, op.parameters[:, :4], op.parameters[:, 4:7].astype(np.uint8))


RULES: dict[Kernel, _Rule] = {
    geometry.crop: _Rule(_crop, _crop_needs),
    padding.crop_padded: _Rule(_crop, _padded_crop_needs),
    geometry.upend: _Rule(partial(_flip, 0), partial(_flip_needs, 0)),
    geometry.mirror: _Rule(partial(_flip, 1), partial(_flip_needs, 1)),
    geometry.resize: _Rule(_resize, _resize_needs),
    geometry.resize_from_corner: _Rule(_resize, _resize_needs),
    colour.adjust: _Rule(partial(_recolour, Kind.ADJUST)),
    colour.grey: _Rule(partial(_recolour, Kind.GREY)),
    tensor_colour.adjust_tensor: _Rule(partial(_recolour, Kind.ADJUST_TENSOR)),
    tensor_colour.grey_tensor: _Rule(partial(_recolour, Kind.GREY_TENSOR)),
    blur.gaussian_blur: _Rule(_blur),
    warp.warp: _Rule(partial(_warp, Kind.WARP)),
    warp.warp_tensor: _Rule(partial(_warp, Kind.WARP_TENSOR)),
    opencv_resize.opencv_resize: _Rule(_opencv_resize),
    gluon_colour.gluon_adjust: _Rule(partial(_recolour, Kind.GLUON_ADJUST)),
    gluon_colour.gluon_add: _Rule(partial(_recolour, Kind.GLUON_ADD)),
    erasing.erase: _Rule(_erase),
}
