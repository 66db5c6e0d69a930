"""The native back end. It hands whole batches to the C++ in `src/`. Pillow decodes what that declines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.program import Array, Layout, Op
from ...decode import scaling
from ...decode.inputs import Encoded, Files, Gathered, Inputs
from ...decode.memory import jpeg_index_bytes
from ...decode.orientation import UPRIGHT, reversed_axes
from ...decode.pillow_decode import pixel_limit, warn_of_size, warning_limit
from ..reference.erasing import erase_in_place
from ._engine import Batch, IndexStore, decoders, gluon_rotate, vector_levels
from ._engine import size_of_whole_jpeg as size_of_whole_jpeg

DECODERS = decoders()  # The library behind each format that this build decodes.
VECTOR_LEVELS = tuple(vector_levels())

# Where decoding can start in the JPEGs that have been read before. The store is made on import, so that every
# later fork shares it, and what one epoch's workers have learnt is there for the next epoch's.
JPEG_INDEXES = IndexStore(jpeg_index_bytes())


class NativeImages:
    """The native back end's `Images`."""

    erase = staticmethod(erase_in_place)

    def __init__(self, inputs: Inputs, level: str) -> None:
        self._inputs = inputs
        decoder = inputs.decoder
        self._batch = Batch(
            len(inputs), level, inputs.channels, decoder.follows_pillow, JPEG_INDEXES, decoder.blue_first
        )
        self.sizes = np.zeros((len(inputs), 2), np.int64)
        self._orientations: dict[int, int] = {}  # By row, for the images that native code decodes.
        items = inputs.items
        if isinstance(items, Files) and not decoder.exif_rotation:
            self._batch.read_files(items.blob, items.starts, items.ends)
            self._orientations = dict.fromkeys(range(len(items)), UPRIGHT)
        elif isinstance(items, Gathered):
            self._batch.gather(items.images, items.rows)
        elif isinstance(items, np.ndarray):
            self._batch.gather(items, np.arange(len(items), dtype=np.int64))
        else:
            for row in range(len(inputs)):
                item = inputs.read(row)
                if isinstance(item, Encoded):
                    self._orientations[row] = decoder.orientation(item)
                    self._batch.set_encoded(row, item, self._orientations[row])
                else:
                    self._batch.set_pixels(row, np.ascontiguousarray(item))
        for row in self._batch.measure(self.sizes, pixel_limit()):
            self.sizes[row] = self._load_in_python(row).shape[:2]
        if self._orientations:
            self._warn_of_large_files()

    def render(
        self, ops: Sequence[Op], table: Array | None, layout: Layout, outs: Array | Sequence[Array]
    ) -> None:
        outs = [outs] if isinstance(outs, np.ndarray) else outs
        planar = layout is Layout.CHW
        declined = self._batch.render(self._calls(ops), table, planar, outs)
        for row, damage in declined:
            self._load_in_python(row, damage)
        if declined:
            self._batch.render(self._calls(ops), table, planar, outs)  # Skips the rows that are done.

    def _calls(self, ops: Sequence[Op]) -> list[tuple[str, Array, Array]]:
        if self._orientations and scaling.is_wanted.get():
            rows = range(len(self.sizes))
            chosen = scaling.Scaling(ops, self.sizes, np.array([self._batch.is_jpeg(row) for row in rows]))
            ops = chosen.ops(np.array([reversed_axes(self._orientations.get(row, UPRIGHT)) for row in rows]))
            self._batch.set_scales(chosen.scales)
        return [(op.kernel.__name__, op.parameters, op.active) for op in ops]

    def _warn_of_large_files(self) -> None:
        limit = warning_limit()
        for row, (height, width) in enumerate(self.sizes.tolist()):
            if height * width > limit and row in self._orientations:
                try:
                    warn_of_size(height * width)
                except Warning as error:
                    self._inputs.report(error, row)
                    raise

    def _load_in_python(self, row: int, damage: str = "") -> Array:
        pixels = np.ascontiguousarray(self._inputs.pixels(row, damage))
        self._batch.set_pixels(row, pixels)
        self._orientations.pop(row, None)
        return pixels


def rotate_floats(image: Array, cosine: float, sine: float) -> Array:
    """The native form of the reference `gluon_rotate`. Unlike the kernels on uint8, it takes one image."""
    planes = np.ascontiguousarray(image.transpose(2, 0, 1))
    rotated = np.empty_like(planes)
    gluon_rotate(planes, rotated, cosine, sine)
    return rotated.transpose(1, 2, 0)
