"""The native back end: hands whole batches to the C++ in `src/`, and Pillow what that declines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..inputs import Encoded, Files, Gathered, Inputs
from ..pillow_decode import pixel_limit
from ..program import Array, Layout, Op
from ._engine import Batch, jpeg_version, vector_levels

JPEG_VERSION = jpeg_version()
VECTOR_LEVELS = tuple(vector_levels())


class NativeImages:
    def __init__(self, inputs: Inputs, level: str) -> None:
        self._inputs = inputs
        self._batch = Batch(len(inputs), level, inputs.channels, inputs.decoder.converts_cmyk_as_pillow)
        self.sizes = np.zeros((len(inputs), 2), np.int64)
        items = inputs.items
        if isinstance(items, Files) and not inputs.decoder.exif_rotation:
            self._batch.read_files(items.blob, items.starts, items.ends)
        elif isinstance(items, Gathered):
            self._batch.gather(items.images, items.rows)
        elif isinstance(items, np.ndarray):
            self._batch.gather(items, np.arange(len(items), dtype=np.int64))
        else:
            for row in range(len(inputs)):
                item = inputs.read(row)
                if isinstance(item, Encoded):
                    self._batch.set_encoded(row, item, inputs.decoder.orientation(item))
                else:
                    self._batch.set_pixels(row, np.ascontiguousarray(item))
        for row in self._batch.measure(self.sizes, pixel_limit()):
            self.sizes[row] = self._load_in_python(row).shape[:2]

    def render(
        self, ops: Sequence[Op], table: Array | None, layout: Layout, outs: Array | Sequence[Array]
    ) -> None:
        outs = [outs] if isinstance(outs, np.ndarray) else outs
        calls = [(op.kernel.__name__, op.parameters, op.active) for op in ops]
        planar = layout is Layout.CHW
        declined = self._batch.render(calls, table, planar, outs)
        for row, damage in declined:
            self._load_in_python(row, damage)
        if declined:
            self._batch.render(calls, table, planar, outs)  # Skips the rows that are done.

    def _load_in_python(self, row: int, damage: str = "") -> Array:
        pixels = np.ascontiguousarray(self._inputs.pixels(row, damage))
        self._batch.set_pixels(row, pixels)
        return pixels
