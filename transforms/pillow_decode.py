"""Decoding with Pillow: every format but JPEG, and JPEGs that libjpeg-turbo here cannot take."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageFile

from .program import Array


def open_as_torchvision(data: bytes) -> Image.Image:
    """torchvision's own result, which clips 16-bit grey and lets much damage pass."""
    return Image.open(io.BytesIO(data)).convert("RGB")


def decode_with_pillow(data: bytes) -> Array:
    image: Image.Image = Image.open(io.BytesIO(data))
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white.
        grey = (np.clip(np.asarray(image), 0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    image.load()
    image.info.pop("transparency", None)  # Alpha is dropped, and Pillow would warn of that.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def pixel_limit() -> float:
    """Above this many pixels Pillow warns or refuses, so such files are left to it."""
    return float("inf") if Image.MAX_IMAGE_PIXELS is None else float(Image.MAX_IMAGE_PIXELS)


def damage_is_allowed() -> bool:
    return bool(ImageFile.LOAD_TRUNCATED_IMAGES)
