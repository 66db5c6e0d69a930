"""Encoded bytes to pixels."""

from __future__ import annotations

import numpy as np

from .backend import open_images
from .inputs import Inputs
from .program import Array, Layout


def decode_image(data: bytes) -> Array:
    """Decode to HWC uint8 RGB, with the decoder chosen by content. EXIF rotation is ignored.

    Alpha is dropped and 16 bits are scaled to 8. Truncated or damaged data raises OSError, unless
    Pillow's LOAD_TRUNCATED_IMAGES is set.
    """
    images = open_images(Inputs([bytes(data)]))
    out = np.empty((*images.sizes[0], 3), np.uint8)
    images.render((), None, Layout.HWC, [out])
    return out
