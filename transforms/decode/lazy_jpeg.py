"""A JPEG that is decoded only when pixels are asked for, so that a crop can come first."""

from __future__ import annotations

import contextvars
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..backends.choice import open_images, size_of_whole_jpeg
from ..core.program import Array, Layout, Op, Size
from . import scaling
from .inputs import Decoder, Encoded, Inputs
from .postponed import Postponed, placeholder_of


@dataclass(frozen=True)
class _Lenient(Decoder):
    """Decodes as Pillow does, which makes up the pixels of a damaged scan and raises nothing."""

    mode: str

    def decode(self, data: bytes, damage: str) -> Array:
        return contextvars.Context().run(self._decode, data)  # Outside the hooks, which would postpone it.

    def _decode(self, data: bytes) -> Array:
        # `Image.open` would check its size again, against a limit that the user may since have put back.
        return np.atleast_3d(np.asarray(JpegImageFile(io.BytesIO(data)).convert(self.mode)))


class _Declined(Exception):
    pass


class _Declining(Decoder):
    def decode(self, data: bytes, damage: str) -> Array:
        raise _Declined


_LENIENT = {1: _Lenient("L"), 3: _Lenient("RGB")}
_DECLINING = _Declining()


class Jpeg(Postponed):
    """An undecoded file. A lone view decodes only its window, and several share one full decode."""

    def __init__(self, data: bytes, size: Size, channels: int, last_views: list[int]) -> None:
        """`last_views` holds how many views were made of the latest file, and is shared with other files."""
        super().__init__(size, channels)
        self.data, self.may_scale = data, scaling.is_wanted.get()
        self._last_views, self._views = last_views, 0

    def in_colour(self) -> Jpeg:
        return Jpeg(self.data, self.size, 3, self._last_views)

    def is_sound(self) -> bool:
        """Whether it will decode, as users catch errors where they load it."""
        return size_of_whole_jpeg(self.data) == self.size

    def _inputs(self, view: Sequence[Op], is_scaled: bool) -> Inputs:
        if is_scaled:
            return self._encoded()  # Scaled pixels differ, so they are not shared.
        several = self._views > 0 or self._last_views[0] > 1
        self._last_views[0] = self._views = self._views + 1
        return super()._inputs(view, False) if several or self._pixels is not None else self._encoded()

    def _decode(self, out: Array) -> None:
        open_images(self._encoded()).render((), None, Layout.HWC, [out])

    def _encoded(self) -> Inputs:
        return Inputs([self.data], self.channels, _LENIENT[self.channels])


def sound_pixels(data: Encoded, channels: int = 3) -> Array | None:
    """The pixels of a file that native code decodes with no complaint, or None."""
    try:
        images = open_images(Inputs([data], channels, _DECLINING))
        pixels = np.empty((*images.sizes[0], channels), np.uint8)
        images.render((), None, Layout.HWC, [pixels])
    except _Declined:
        return None
    return pixels


def jpeg_of(image: Image.Image) -> Jpeg | None:
    """The file behind an image that nothing has decoded or changed yet."""
    placeholder = placeholder_of(image)
    return placeholder.postponed if placeholder and type(placeholder.postponed) is Jpeg else None
