"""EXIF rotation, for those who ask for it."""

from __future__ import annotations

from .pillow_decode import open_image
from .program import Array

UPRIGHT = 1
ORIENTATION_TAG = 0x0112


def orientation_of(data: bytes) -> int:
    """EXIF's code, from 1 to 8, for what is left to do after decoding. As Pillow reads it, XMP included."""
    try:
        image = open_image(data)
        if image.format == "TIFF":  # Pillow turns these as it loads them.
            return UPRIGHT
        code = image.getexif().get(ORIENTATION_TAG)
        return int(code) if code is not None and code in range(1, 9) else UPRIGHT
    except Exception:  # Broken metadata spoils no pixel, and decoding will report a broken file.
        return UPRIGHT


def upright(pixels: Array, orientation: int) -> Array:
    if orientation == UPRIGHT:
        return pixels
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    return (pixels.swapaxes(0, 1) if orientation >= 5 else pixels).copy()
