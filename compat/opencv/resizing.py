"""A shortcut for `cv2.resize`, which is also where albumentations' resizes and resized crops end."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ...transforms.backends.choice import vector_levels
from ...transforms.backends.reference.opencv_resize import Method
from ...transforms.core.program import Array
from .trials import Declined, Trials, are_identical, native_level, noise

with suppress(ImportError):  # Without it, nothing is hooked.
    from ...transforms.backends.native.array_functions import opencv_bilinear

_SHORTEST, _LONGEST = 8, 1 << 14
_FEWEST_PIXELS = 64 * 64  # For a smaller result, the checks cost more than they save.


def resize(trials: Trials, src: Array, dsize: tuple[int, int], *, interpolation: int = 1) -> Array:
    """Only on x86. OpenCV's builds for Arm have other arithmetic for some sizes, which a trial might miss."""
    if type(interpolation) is not int or interpolation != Method.BILINEAR or native_level() != "avx2":
        raise Declined
    if type(src) is not np.ndarray or src.dtype != np.uint8 or src.shape[2:] != (3,):
        raise Declined
    if src.strides[1:] != (3, 1) or src.strides[0] < 3 * src.shape[1]:
        raise Declined
    if type(dsize) not in (tuple, list) or len(dsize) != 2:
        raise Declined
    if not all(type(side) is int and _SHORTEST <= side <= _LONGEST for side in (*dsize, *src.shape[:2])):
        raise Declined
    width, height = dsize
    if height * width < _FEWEST_PIXELS or (height, width) == src.shape[:2]:
        raise Declined
    trials.require()
    return opencv_bilinear(src, height, width)


def resizes_alike(original: Callable[..., Array]) -> bool:
    if "avx2" not in vector_levels():
        return False
    image = noise(132, 130, 3)
    sizes = (66, 65), (71, 93), (151, 139)  # OpenCV has another routine for halving.
    return all(are_identical(opencv_bilinear(image, *size), original(image, size[::-1])) for size in sizes)
