"""Brings a stream to its place in a checkpoint of version 1, whose checksums may cover other pixels.

The release that wrote that version rounded resizes and warps in another way. A stream that holds their
results cannot match its checksum, so that mismatch is excused. Any other stream's is not.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..transforms import resampling_count
from .own_state import OwnStates
from .streams import StreamReader

EXCUSED = (
    "the stream's items could not be checked against the checkpoint, which is of version 1 and was made with "
    "slightly different resized pixels. The stream goes on from the same count of items"
)
_MAX_DEPTH = 8


class OldPixels:
    """Watches one lane's replay, on its way past the snapshot that was taken after `items`."""

    def __init__(self, items: int, *, batched: bool, trainer_has_resampled: bool) -> None:
        self.snapshot: tuple[dict[str, Any] | None, int] | None = (
            None  # Own states and checksum, as of today.
        )
        self._items = items
        self._image_dimensions = 3 if batched else 2
        self._trainer_has_resampled = trainer_has_resampled
        self._count_before = resampling_count.so_far()
        self._saw_images = False

    @property
    def explains_mismatch(self) -> bool:
        """The stream resampled as it was read, or has images that the trainer may have resampled before."""
        return resampling_count.so_far() != self._count_before or self._saw_images

    def see(self, reader: StreamReader, batch: Any) -> None:
        """Call it after each task that is done again."""
        if self._trainer_has_resampled and not self._saw_images:
            self._saw_images = _holds_array(batch, self._image_dimensions)
        if reader.items == self._items:
            self.snapshot = OwnStates().take(reader.state_owners), reader.checksum


def _holds_array(value: Any, dimensions: int, depth: int = 0) -> bool:
    """Whether it holds an array or tensor with at least that many dimensions."""
    if isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return depth < _MAX_DEPTH and any(_holds_array(each, dimensions, depth + 1) for each in members)
    ndim = getattr(value, "ndim", None)
    return isinstance(ndim, int) and ndim >= dimensions
