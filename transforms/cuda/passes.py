"""The kernel's arguments: each image's passes, and where its pixels lie between them."""

from __future__ import annotations

import enum

import numpy as np
from numpy.typing import ArrayLike

from ..program import Array

# `kernels/pass.cuh` has the same layout and numbers.
PASS = np.dtype(
    [
        ("kind", np.int64),
        ("in", np.int64, 4),
        ("out", np.int64, 4),
        ("shape", np.int64, 3),
        ("window", np.int64, 4),
        ("work", np.int64),
        ("words", np.int64, 3),
        ("p", np.float64, 11),
    ]
)


class Kind(enum.IntEnum):
    NOTHING = 0
    WINDOW = enum.auto()
    RESAMPLE = enum.auto()
    ADJUST = enum.auto()
    ADJUST_TENSOR = enum.auto()
    GREY = enum.auto()
    GREY_TENSOR = enum.auto()
    BLUR = enum.auto()
    WARP = enum.auto()
    WARP_TENSOR = enum.auto()
    OPENCV_RESIZE = enum.auto()
    GLUON_ADJUST = enum.auto()
    GLUON_ADD = enum.auto()
    WRITE = enum.auto()
    FILL = enum.auto()
    NOISE = enum.auto()


# What an address is counted from. Each image has scratch memory of its own: two images' worth that passes
# write in turn, and some to work in.
_ABSOLUTE, _FIRST, _SECOND, _WORK = range(4)
_ALIGNMENT = 16


def columns(*values: ArrayLike) -> Array:
    """Each is one number or an array with one for each image."""
    return np.column_stack(np.broadcast_arrays(*values))


def packed_views(addresses: Array | int, windows: Array, channels: Array | int) -> Array:
    """Views of images of which only `windows` exist, without gaps, at `addresses`."""
    down = windows[:, 3] * channels
    return columns(addresses - windows[:, 0] * down - windows[:, 1] * channels, down, channels, 1)


class Passes:
    """Arrays here have a row for each image. Windows are top, left, height and width."""

    def __init__(self, views: Array, shapes: Array) -> None:
        self.views = views  # The address of pixel (0, 0), then the steps down, across and between channels.
        self.shapes = shapes  # Height, width, channels.
        self._regions = np.full(len(views), _ABSOLUTE)
        self._scratch = np.zeros((4, len(views)), np.int64)  # Bytes, by region.
        self._passes: list[tuple[Array, ArrayLike, ArrayLike, ArrayLike]] = []

    def make(
        self,
        kind: Kind,
        where: Array,
        window: Array,
        shapes: Array,
        parameters: Array,
        work_bytes: ArrayLike = 0,
    ) -> None:
        """Add a pass that makes `window` of new images that have `shapes`."""
        if not where.any():
            return
        rows, regions = np.arange(len(where)), np.where(self._regions == _FIRST, _SECOND, _FIRST)
        views = packed_views(0, window, shapes[:, 2])
        self._passes.append(
            (self._new(kind, where, views, window, parameters), self._regions, regions, _WORK)
        )
        nbytes = window[:, 2] * window[:, 3] * shapes[:, 2] * where
        self._scratch[regions, rows] = np.maximum(self._scratch[regions, rows], nbytes)
        self._scratch[_WORK] = np.maximum(self._scratch[_WORK], where * np.asarray(work_bytes))
        self._regions = np.where(where, regions, self._regions)
        self.show(where, views, shapes)

    def show(self, where: Array, views: Array, shapes: Array) -> None:
        """See the same memory in another way, which costs no pass."""
        self.views = np.where(where[:, None], views, self.views)
        self.shapes = np.where(where[:, None], shapes, self.shapes)

    def write(self, views: Array, table: int, item_bytes: int) -> None:
        """Add a pass that looks each level up in the table at that address. `views` are then the images."""
        everywhere = np.ones(len(views), np.bool_)
        made = self._new(Kind.WRITE, everywhere, views, whole(self.shapes), np.array([[item_bytes]]))
        made["work"] = table
        self._passes.append((made, self._regions, _ABSOLUTE, _ABSOLUTE))
        self.views, self._regions = views, np.full(len(views), _ABSOLUTE)

    def fill(self, where: Array, patches: Array, values: Array) -> None:
        """Overwrite patches with a value for each channel."""
        made = self._overwrite(Kind.FILL, where, patches, np.array([[values.itemsize]]))
        made["words"][:, : values.shape[1]] = values.view(f"i{values.itemsize}")

    def fill_with_noise(
        self, where: Array, patches: Array, seeds: Array, table: int, item_bytes: int
    ) -> None:
        """`table` is the address of a value for each channel and quantile."""
        self._overwrite(Kind.NOISE, where, patches, columns(item_bytes, seeds))["work"] = table

    @property
    def scratch_bytes(self) -> int:
        return int(self._aligned_scratch().sum())

    def placed(self, scratch: int) -> Array:
        """The kernel's argument, of shape (passes, images), given the address of its scratch memory."""
        sizes = self._aligned_scratch()
        starts = scratch + sizes.cumsum().reshape(sizes.shape) - sizes
        starts[_ABSOLUTE] = 0
        table, rows = np.empty((len(self._passes), len(self.views)), PASS), np.arange(len(self.views))
        for placed, (made, source, target, work) in zip(table, self._passes, strict=True):
            placed[...] = made
            placed["in"][:, 0] += starts[np.asarray(source), rows]
            placed["out"][:, 0] += starts[np.asarray(target), rows]
            placed["work"] += starts[np.asarray(work), rows]
        return table

    def _aligned_scratch(self) -> Array:
        return -(-self._scratch // _ALIGNMENT) * _ALIGNMENT

    def _overwrite(self, kind: Kind, where: Array, patches: Array, parameters: Array) -> Array:
        patches = patches.astype(np.int64)
        made = self._new(kind, where & (patches[:, 2:] > 0).all(axis=1), self.views, patches, parameters)
        self._passes.append((made, self._regions, self._regions, _ABSOLUTE))
        return made

    def _new(self, kind: Kind, where: Array, out: Array, window: Array, parameters: Array) -> Array:
        made = np.zeros(len(where), PASS)
        made["kind"] = np.where(where, kind, Kind.NOTHING)
        made["in"], made["out"], made["shape"], made["window"] = self.views, out, self.shapes, window
        made["p"][:, : parameters.shape[1]] = parameters
        return made


def whole(shapes: Array) -> Array:
    return columns(0, 0, shapes[:, 0], shapes[:, 1])


def resized(shapes: Array, sizes: Array) -> Array:
    return np.column_stack([sizes, shapes[:, 2]]).astype(np.int64)


def within(windows: Array, sizes: Array) -> Array:
    """Never empty, so that a damaged file is an error even if none of it shows."""
    starts = np.clip(windows[:, :2], 0, sizes - 1)
    ends = np.clip(windows[:, :2] + windows[:, 2:], starts + 1, sizes)
    return np.hstack([starts, ends - starts]).astype(np.int64)
