"""The CUDA forms of the table's kernels: the passes that each op becomes.

Most weights come from the native back end's own code: a GPU's sines and exponentials are not the host's.
As in `kernel_table`, arrays have a column for each image.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..kernel_table import integers, is_inside, measures_image, moved, whole
from ..program import Array, Filter, Kernel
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
from ..reference.adjustment import Adjustment
from . import pass_kinds as kinds
from .pass_kinds import PassKind
from .passes import Passes


@dataclass(frozen=True, slots=True)
class Stage:
    """One op, for the images that it applies to."""

    rows: Array  # Their places in the batch.
    named: Array  # Its parameters.
    shapes: Array  # Of its inputs.
    needed: Array  # The windows of its inputs that it may read.
    results: Array  # The shapes of its results.
    windows: Array  # The windows of its results to make.

    def only(self, where: Array) -> Stage:
        if where.all():
            return self
        columns = (self.shapes, self.needed, self.results, self.windows)
        return Stage(self.rows[where], self.named[where], *(array[:, where] for array in columns))


def _one_pass(kind: PassKind, passes: Passes, stage: Stage, **own: ArrayLike) -> None:
    passes.make(kind, stage.rows, stage.shapes, stage.windows, stage.results[2], stage.named, **own)


def _native_weights(passes: Passes, function: str, axes: Array) -> Array:
    """Upload the table that a native function makes for each column of `axes`. Equal columns share one.

    The result's two rows are each table's offset and its number of words.
    """
    from ..native import _engine  # Without any op, a batch can be written where there is no native code.

    words, starts, sizes = getattr(_engine, function)(np.ascontiguousarray(axes.T, np.float64))
    return np.array([passes.table(words) + starts * words.itemsize, sizes])


def _crop(passes: Passes, stage: Stage) -> None:
    """A crop within the image only moves the view. A plain crop is a padded one whose fill is zero."""
    inside = is_inside(moved(stage.named, stage.windows), stage.shapes)
    within = stage.only(inside)
    steps = passes.views[2:, within.rows]
    passes.views[1, within.rows] += (integers(within.named, "top", "left") * steps).sum(axis=0)
    if within is not stage:
        if np.abs(integers(stage.named, "top", "left")).max() > 2**28:
            raise ValueError("a crop's corner is more than 2**28 pixels from the image's")
        defaults = {} if "border" in (stage.named.dtype.names or ()) else {"border": 0, "fill": 0}
        _one_pass(kinds.CROP_PADDED, passes, stage.only(~inside), **defaults)


def _flip(axis: int, passes: Passes, stage: Stage) -> None:
    steps = passes.views[2 + axis, stage.rows]
    passes.views[1, stage.rows] += (stage.shapes[axis] - 1) * steps
    passes.views[2 + axis, stage.rows] = -steps


def _erase(passes: Passes, stage: Stage) -> None:
    patches_in(stage.named, stage.shapes)
    _one_pass(kinds.ERASE, passes, stage)


def patches_in(named: Array, shapes: Array) -> Array:
    patches = integers(named, "top", "left", "height", "width")
    if not (is_inside(patches, shapes).all() and (patches >= 0).all()):
        raise ValueError("the patch to erase lies outside the image")
    return patches


def _resize(passes: Passes, stage: Stage) -> None:
    _resample(passes, stage, stage.named["method"], stage.named["vertical_first"] != 0)


def _resize_from_corner(passes: Passes, stage: Stage) -> None:
    _resample(passes, stage, np.full(len(stage.rows), Filter.CORNER), np.zeros(len(stage.rows), np.bool_))


def _resample(passes: Passes, stage: Stage, filters: Array, vertical_first: Array) -> None:
    """There is a pass for each axis whose size changes. The first makes all that the second reads."""
    changes = stage.shapes[:2] != stage.results[:2]
    for_later = np.array([~vertical_first, vertical_first]) & changes
    halfway = np.where(np.concatenate([for_later, for_later]), stage.needed, stage.windows)
    axes, images = changes.nonzero()
    old, new = stage.shapes[:2][changes], stage.results[:2][changes]
    first, count = stage.windows[:2][changes], stage.windows[2:][changes]
    taps = resize_taps(passes, stage.rows[images], filters[images], old, new, first, count)

    is_later = for_later[changes]
    for chosen, windows in (((~is_later).nonzero()[0], halfway), (is_later.nonzero()[0], stage.windows)):
        columns = images[chosen]
        shapes, (is_uploaded, offsets, sizes) = stage.shapes.take(columns, axis=1), taps.take(chosen, axis=1)
        passes.make(
            kinds.RESAMPLE,
            stage.rows[columns],
            shapes,
            windows.take(columns, axis=1),
            shapes[2],
            vertical=axes[chosen] == 0,
            is_uploaded=is_uploaded,
            taps_at=offsets,
            taps_size=sizes,
        )


def resize_taps(
    passes: Passes, rows: Array, filters: Array, old: Array, new: Array, first: Array, count: Array
) -> Array:
    """Provide the weights of some axes, each for `count` outputs from `first` on.

    The result's rows say whether each axis's records are uploaded, where they are, and the words in each.
    The GPU finds those of the two filters that training uses, or a batch would upload over a megabyte.
    """
    is_cubic = filters == Filter.BICUBIC
    is_uploaded = ~is_cubic & (filters != Filter.BILINEAR)
    sizes = 4 + (2 + 2 * is_cubic) * np.maximum(old, new) // new
    nbytes = 4 * sizes * count * ~is_uploaded
    offsets = passes.reserve(int(nbytes.sum())) + nbytes.cumsum() - nbytes
    zeros, found = np.zeros_like(old), (~is_uploaded).nonzero()[0]
    windows = np.array([zeros, first, zeros + 1, count]).take(found, axis=1)
    own = {"method": filters, "old_size": old, "new_size": new, "taps_at": offsets, "taps_size": sizes}
    own = {name: values[found] for name, values in own.items()}
    passes.add(kinds.FIND_TAPS, rows[found], np.zeros_like(windows[:3]), windows, **own)
    if len(found) < len(rows):
        axes = np.array([filters, old, new, first, count, zeros, zeros])[:, is_uploaded]
        offsets[is_uploaded], words = _native_weights(passes, "resize_weights", axes)
        sizes[is_uploaded] = words // count[is_uploaded]
    return np.array([is_uploaded, offsets, sizes])


def _opencv_resize(passes: Passes, stage: Stage) -> None:
    new = integers(stage.named, "height", "width")
    if not is_inside(moved(stage.named, whole(stage.results)), new).all():
        raise ValueError("the window of a resize lies outside its result")
    changes = (stage.shapes[:2] != new).any(axis=0)
    _crop(passes, stage.only(~changes))

    stage, new = stage.only(changes), new[:, changes]
    old, windows, methods = stage.shapes[:2], moved(stage.named, stage.windows), stage.named["method"]
    axes = np.array([[methods, methods], old, new, windows[:2], windows[2:], old[::-1], new[::-1]])
    offsets, words = _native_weights(passes, "opencv_weights", np.hstack([axes[:, 0], axes[:, 1]]))
    (down_at, across_at), (down_size, across_size) = np.split(offsets, 2), np.split(words, 2) // windows[2:]
    tables = {"down_at": down_at, "down_size": down_size, "across_at": across_at, "across_size": across_size}
    _one_pass(kinds.OPENCV_RESIZE, passes, stage, **tables)


def _blur(passes: Passes, stage: Stage) -> None:
    """The first pass goes down the columns, and leaves floats for the second."""
    wide = np.where([[False], [True]] * 2, stage.needed, stage.windows)
    for vertical, side, windows, value_bytes in (
        (True, "height", wide, 4),
        (False, "width", stage.windows, 1),
    ):
        axes = np.array([stage.named[side], stage.named["sigma"]])
        offsets, words = _native_weights(passes, "blur_weights", axes)
        own = {"vertical": vertical, "weights_at": offsets, "weights_size": words}
        passes.make(kinds.BLUR, stage.rows, stage.shapes, windows, value_bytes * stage.shapes[2], None, **own)


def _count_levels(passes: Passes, stage: Stage, where: Array, of_grey: Array, as_torch: bool) -> Array:
    """Count the levels of the images that `where` selects, and return the offsets of the histograms."""
    counted = stage.only(where)
    start = passes.table(np.zeros(len(counted.rows) * kinds.HISTOGRAM_BYTES, np.uint8))
    offsets: Array = start + (where.cumsum() - 1) * kinds.HISTOGRAM_BYTES * where
    own = {"of_grey": of_grey[where], "histogram_at": offsets[where]}
    passes.add(kinds.COUNT_LEVELS, counted.rows, counted.shapes, counted.needed, as_torch=as_torch, **own)
    return offsets


def _adjust(as_torch: bool, passes: Passes, stage: Stage) -> None:
    of_grey = stage.named["adjustment"] == Adjustment.CONTRAST
    histograms = _count_levels(passes, stage, measures_image(stage.named), of_grey, as_torch)
    _one_pass(kinds.ADJUST, passes, stage, as_torch=as_torch, histogram_at=histograms)


def _gluon_adjust(passes: Passes, stage: Stage) -> None:
    measures = stage.named["change"] == gluon_colour.Change.CONTRAST
    histograms = _count_levels(passes, stage, measures, np.zeros_like(measures), False)
    _one_pass(kinds.GLUON_ADJUST, passes, stage, histogram_at=histograms)


def _warp(passes: Passes, stage: Stage) -> None:
    """Where a nearest warp neither turns nor shears, Pillow adds its way from pixel to pixel.

    The rounding of those sums decides ties, and a thread cannot skip ahead in them, so they are made here.
    """
    across, down = stage.named["across"], stage.named["down"]
    steps = (stage.named["method"] == Filter.NEAREST) & (across[:, 1] == 0) & (down[:, 0] == 0)
    offsets = np.zeros((2, len(steps)), np.int64)
    if steps.any():
        for axis, (step, start) in enumerate((down[steps, 1:].T, across[steps, ::2].T)):
            addends = step[:, None].repeat(stage.results[axis, steps].max(), axis=1)
            addends[:, 0] = start + step * 0.5
            places = np.fmin(np.fmax(np.floor(addends.cumsum(axis=1)), -1), 2**30).astype(np.int32)
            offsets[axis, steps] = passes.table(places) + np.arange(len(places)) * places[0].nbytes
    _one_pass(kinds.WARP, passes, stage, rows_at=offsets[0], columns_at=offsets[1])


# A kernel that is not here has no CUDA form, and its images are rendered on the CPU.
CUDA_FORMS: dict[Kernel, Callable[[Passes, Stage], None]] = {
    geometry.crop: _crop,
    padding.crop_padded: _crop,
    geometry.upend: partial(_flip, 0),
    geometry.mirror: partial(_flip, 1),
    geometry.resize: _resize,
    geometry.resize_from_corner: _resize_from_corner,
    erasing.erase: _erase,
    colour.adjust: partial(_adjust, False),
    colour.grey: partial(_one_pass, kinds.GREY, as_torch=False),
    tensor_colour.adjust_tensor: partial(_adjust, True),
    tensor_colour.grey_tensor: partial(_one_pass, kinds.GREY, as_torch=True),
    blur.gaussian_blur: _blur,
    warp.warp: _warp,
    warp.warp_tensor: partial(_one_pass, kinds.WARP_TENSOR),
    opencv_resize.opencv_resize: _opencv_resize,
    gluon_colour.gluon_adjust: _gluon_adjust,
    gluon_colour.gluon_add: partial(_one_pass, kinds.GLUON_ADD),
}
