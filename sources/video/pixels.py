"""Makes decoded frames upright RGB for a plan, converting only the window that its steps will read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...transforms.backends.choice import open_images
from ...transforms.backends.reference.erasing import erase_in_place
from ...transforms.core.kernel_table import ALL_KERNELS, whole_windows
from ...transforms.core.program import Array, Layout, Op, Size
from ...transforms.decode.inputs import Inputs
from .pyav import av

Window = tuple[slice, slice]  # Rows and columns.

_FOUR_TWO_ZERO = ("yuv420p", "yuvj420p")
_GRID = 2, 16  # A window starts and ends on whole samples of colour, and on whole vectors.
_UNSPECIFIED, _RESERVED = 2, 3  # Of FFmpeg's colour tags. Some encoders write the second for the first.
_PIXEL = np.dtype("V3")  # NumPy turns an array of these many times faster than one of bytes.


class Frames:
    """A clip's decoded frames, as the `Images` that a plan renders. They all get the first one's ops."""

    erase = staticmethod(erase_in_place)

    def __init__(self, frames: Sequence[Any]) -> None:
        self._frames, first = frames, frames[0]
        self._stored_size: Size = first.height, first.width
        self._swaps, self._reverses = _turn_of(first)
        self.sizes = np.tile(self._stored_size[:: -1 if self._swaps else 1], (len(frames), 1))

    def render(self, ops: Sequence[Op], table: Array | None, layout: Layout, outs: Sequence[Array]) -> None:
        ops = [Op(op.kernel, op.parameters[:1], op.active[:1]) for op in ops if op.active[0]]
        image = np.zeros((*self.sizes[0], 3), np.uint8)  # Each frame in turn, upright.
        stored = np.flip(image.view(_PIXEL)[..., 0], tuple(np.flatnonzero(self._reverses)))
        stored = stored.T if self._swaps else stored
        window, converter = self._stored_window(_needed_window(ops, image.shape)), _Converter()
        for frame, out in zip(self._frames, outs, strict=True):
            stored[window] = converter.rgb(frame, self._stored_size, window).view(_PIXEL)[..., 0]
            open_images(Inputs([image])).render(ops, table, layout, [out])

    def _stored_window(self, window: Array) -> Window:
        """The window of the stored frame, on the grid, that covers this one of the upright frame."""
        starts, sides = window[:2], window[2:]
        starts = np.where(self._reverses, self.sizes[0] - starts - sides, starts)
        starts, sides = (starts[::-1], sides[::-1]) if self._swaps else (starts, sides)
        ends = np.minimum((starts + np.maximum(sides, 1) - 1) // _GRID * _GRID + _GRID, self._stored_size)
        (top, left), (bottom, right) = (np.minimum(starts, ends - 1) // _GRID * _GRID).tolist(), ends.tolist()
        return slice(top, bottom), slice(left, right)


def _turn_of(frame: Any) -> tuple[bool, tuple[bool, bool]]:
    """Whether showing the frame swaps its axes, and whether it then reverses the rows and the columns."""
    # In PyAV 17, `frame.side_data` makes a cycle, which would hold the pixels until the collector ran.
    matrix = av.sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    return (False, (d < 0, a < 0)) if abs(a) >= abs(b) else (True, (b < 0, c < 0))


def _needed_window(ops: Sequence[Op], shape: Sequence[int]) -> Array:
    """The top, left, height and width of the part of an image on which the ops' result depends."""
    shapes, calls = np.array(shape, np.int64)[:, None], []
    if not all(op.kernel in ALL_KERNELS for op in ops):
        return whole_windows(shapes)[:, 0]
    for op in ops:
        entry = ALL_KERNELS[op.kernel]
        calls.append((entry, named := entry.named(op.parameters), shapes))
        shapes = entry.result_shapes(named, shapes)
    windows = whole_windows(shapes)
    for entry, named, shapes in reversed(calls):
        windows = entry.needed_windows(named, shapes, windows)
    return windows[:, 0]


class _Form(NamedTuple):
    """All that decides how FFmpeg converts a frame."""

    format: str
    colorspace: int
    color_range: int

    def blank(self, height: int, width: int) -> Any:
        frame = av.VideoFrame(width, height, self.format)
        frame.colorspace, frame.color_range = self.colorspace, self.color_range
        return frame


class _Converter:
    """Converts frames to RGB, by their own matrix and range."""

    def __init__(self) -> None:
        # The reformatter that PyAV shares may have had threads before a fork.
        self._reformatter = av.video.reformatter.VideoReformatter()

    def rgb(self, frame: Any, size: Size, window: Window) -> Array:
        """A window of the frame, with the bits that converting all of it to `size` would give."""
        if frame.colorspace == _RESERVED:
            frame.colorspace = _UNSPECIFIED
        frame.color_trc = frame.color_primaries = _UNSPECIFIED  # They are unused, and PyAV 17 refuses some.
        form, (height, width) = _Form(frame.format.name, frame.colorspace, frame.color_range), size
        if (
            form.format in _FOUR_TWO_ZERO
            and (frame.height, frame.width) == size
            and not (height % 2 or width % 2 or frame.interlaced_frame)
            and window != (slice(0, height), slice(0, width))
            and _converts_by_parts(form, width % 64)
        ):
            return self.part(frame, form, window)
        return self.whole(frame, size)[window]

    def whole(self, frame: Any, size: Size) -> Array:
        pixels: Array = self._reformatter.reformat(frame, size[1], size[0], "rgb24", threads=1).to_ndarray()
        return pixels

    def part(self, frame: Any, form: _Form, window: Window) -> Array:
        rows, columns = window
        size = rows.stop - rows.start, columns.stop - columns.start
        part = form.blank(*size)
        halved = slice(rows.start // 2, rows.stop // 2), slice(columns.start // 2, columns.stop // 2)
        for plane, source, its in zip(part.planes, frame.planes, (window, halved, halved), strict=True):
            _samples_of(plane)[...] = _samples_of(source)[its]
        return self.whole(part, size)


def _samples_of(plane: Any) -> Array:
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
    return rows[::-1] if plane.line_size < 0 else rows


@lru_cache
def _converts_by_parts(form: _Form, odd_columns: int) -> bool:
    """Whether this FFmpeg, on this processor, converts each pixel alike wherever it lies, on noise."""
    size, converter, noise = (24, 128 + odd_columns), _Converter(), np.random.default_rng(0)
    frame = form.blank(*size)
    for samples in map(_samples_of, frame.planes):
        samples[...] = noise.integers(0, 256, samples.shape)
    whole = converter.whole(frame, size)
    windows = (slice(2, 8), slice(16, 64)), (slice(6, 24), slice(48, size[1]))
    return all(np.array_equal(converter.part(frame, form, window), whole[window]) for window in windows)
