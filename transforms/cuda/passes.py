"""A batch's passes: what each is told, and where each image's pixels lie between them.

As in `kernel_table`, arrays have a column for each image. The rows of views are those of `VIEW`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..program import Array
from .commands import OUTPUT, Buffer, CommandList
from .pass_kinds import FIRST_SCRATCH, REGIONS, RESULT, SECOND_SCRATCH, SOURCE, TILE_PIXELS, PassKind

_ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class _Pass:
    kind: PassKind
    rows: Array  # Its images' places in the batch.
    inputs: Array
    outputs: Array
    shapes: Array
    windows: Array
    parameters: Array


class Passes:
    def __init__(self, shapes: Array, windows: Array) -> None:
        """Only `windows` of the source images exist."""
        self.views = _packed_views(SOURCE, windows, shapes[2])
        self._scratch_bytes = np.zeros((len(REGIONS), shapes.shape[1]), np.int64)
        self._passes: list[_Pass] = []
        self._tables = _Tables()

    def table(self, array: Array) -> int:
        """Upload `array` with the passes, and return its offset among their tables."""
        return self._tables.add(array)

    def add(
        self,
        kind: PassKind,
        rows: Array,
        shapes: Array,
        windows: Array,
        named: Array | None = None,
        outputs: Array | None = None,
        **own: ArrayLike,
    ) -> None:
        """Add a pass over `windows`, for the images at `rows`, which have `shapes`. It leaves their views.

        `named` are the parameters of the kind's op, and `own` are the rest of the kind's.
        """
        if not len(rows):
            return
        parameters = np.empty(len(rows), kind.parameters)
        for name in kind.parameters.names or ():
            parameters[name] = own[name] if name in own or named is None else named[name]
        inputs = self.views.take(rows, axis=1)
        outputs = inputs if outputs is None else outputs
        self._passes.append(_Pass(kind, rows, inputs, outputs, shapes, windows, parameters))

    def make(
        self,
        kind: PassKind,
        rows: Array,
        shapes: Array,
        windows: Array,
        pixel_bytes: Array,
        named: Array | None = None,
        **own: ArrayLike,
    ) -> None:
        """Add a pass that makes `windows` of new images, which then take the place of the old ones."""
        regions = FIRST_SCRATCH + (self.views[0].take(rows) == FIRST_SCRATCH)
        outputs = _packed_views(regions, windows, pixel_bytes)
        self.add(kind, rows, shapes, windows, named, outputs, **own)
        nbytes = windows[2] * windows[3] * pixel_bytes
        self._scratch_bytes[regions, rows] = np.maximum(self._scratch_bytes[regions, rows], nbytes)
        self.views[:, rows] = outputs

    def launch(self, commands: CommandList, sources: Buffer, offsets: Array) -> None:
        sizes = _aligned(self._scratch_bytes)
        starts = sizes.cumsum().reshape(sizes.shape) - sizes
        scratch = commands.scratch(max(sizes[[FIRST_SCRATCH, SECOND_SCRATCH]].sum(), 1))
        starts[SOURCE], starts[RESULT] = offsets, 0

        tables, launches = self._tables.copy(), []
        for one in self._passes:
            pixels = one.windows[2] * one.windows[3]
            if pixels.max() >= 2**31:
                raise ValueError("an image with 2**31 pixels or more is too large for the GPU's kernels")
            blocks = (pixels + (TILE_PIXELS - 1)) // TILE_PIXELS
            ends = blocks.cumsum()
            records = np.concatenate([one.inputs, one.outputs, one.shapes, one.windows, [ends - blocks]])
            for view in (records[:4], records[4:8]):
                view[1] += starts[view[0], one.rows]
            owners = np.arange(len(blocks), dtype=np.int32).repeat(blocks)
            places = [tables.add(array) for array in (owners, records.T, one.parameters)]
            launches.append((one.kind.kernel, int(ends[-1]), places))
        uploaded = commands.upload(tables.joined())
        for kernel, count, places in launches:
            commands.launch(kernel, count, uploaded, sources, scratch, OUTPUT, *places)


class _Tables:
    """Arrays that are uploaded as one."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, Array]] = []
        self._nbytes = 0

    def add(self, array: Array) -> int:
        offset = self._nbytes
        self._parts.append((offset, array))
        self._nbytes += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return offset

    def copy(self) -> _Tables:
        copied = _Tables()
        copied._parts, copied._nbytes = self._parts.copy(), self._nbytes
        return copied

    def joined(self) -> Array:
        joined = np.empty(self._nbytes, np.uint8)
        for offset, array in self._parts:
            joined[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return joined


def _packed_views(regions: Array | int, windows: Array, pixel_bytes: Array) -> Array:
    """Views of images of which only `windows` exist, without gaps."""
    views = np.empty_like(windows)
    views[0], views[2], views[3] = regions, windows[3] * pixel_bytes, pixel_bytes
    views[1] = -windows[0] * views[2] - windows[1] * pixel_bytes
    return views


def _aligned(nbytes: Array) -> Array:
    aligned: Array = (nbytes + (_ALIGNMENT - 1)) & -_ALIGNMENT
    return aligned
