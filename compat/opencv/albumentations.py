"""Shortcuts for the functions in which albumentations makes several passes over a uint8 image.

Each takes its trials and then the arguments of the function that it stands for, under the same names.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...transforms.core.program import Array
from .trials import Declined, Trials, are_identical, native_level, noise

with suppress(ImportError):  # Without it, nothing is hooked.
    from ...transforms.backends.native import array_functions

RELEASES = {"albumentations": "2.0.8", "albucore": "0.0.24"}

_FEWEST_PIXELS = 16  # OpenCV takes an array of up to four values for a scalar.
_FAR = 1e-3  # A hundred times the tolerance of `np.allclose`.
_NUMBERS = int, float, np.float64


def is_known_release() -> bool:
    return all(getattr(sys.modules.get(name), "__version__", None) == each for name, each in RELEASES.items())


def normalize(trials: Trials, img: Array, mean: Array, denominator: Array) -> Array:
    """`Normalize`'s function."""
    channels = _channels_of(img)
    for values in mean, denominator:
        if type(values) not in (np.ndarray, np.float32) or values.dtype != np.float32:
            raise Declined
    if mean.shape != denominator.shape or mean.shape not in ((), (1,), (channels,)):
        raise Declined
    trials.require(img.shape[2:], mean.shape)
    return _normalized(img, mean, denominator)


def _normalized(image: Array, mean: Array, denominator: Array) -> Array:
    return array_functions.normalize(native_level(), image, mean, denominator)


def normalizes_alike(original: Callable[..., Array], depth: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    mean, denominator = (np.random.default_rng(0).random((2, *shape), np.float32) + 0.1) * 99
    arguments = noise(17, 31, *depth), mean, denominator
    return are_identical(_normalized(*arguments), original(*arguments))


def multiply_add(trials: Trials, img: Array, factor: float, value: float, inplace: bool = False) -> Array:
    """`RandomBrightnessContrast`'s function."""
    _channels_of(img)
    if inplace or not _are_numbers(factor, value, under=1e5):
        raise Declined
    trials.require(img.shape[2:])
    return _multiplied(img, factor, value)


def _multiplied(image: Array, factor: float, value: float) -> Array:
    return array_functions.multiply_add(native_level(), image, factor, value)


def multiplies_alike(original: Callable[..., Array], depth: tuple[int, ...]) -> bool:
    arguments = noise(17, 31, *depth), 1.3, -30.7  # Tenths make results that are all but whole numbers.
    return are_identical(_multiplied(*arguments), original(*arguments))


def shift_hsv(trials: Trials, img: Array, hue_shift: float, sat_shift: float, val_shift: float) -> Array:
    """`HueSaturationValue`'s function."""
    shifts = hue_shift, sat_shift, val_shift
    if _channels_of(img) != 3 or not _are_numbers(*shifts, under=256) or not any(shifts):
        raise Declined
    if 0 < abs(hue_shift - round(hue_shift)) < 1e-4:  # Its sum with a hue might round to a whole number.
        raise Declined
    trials.require()
    return _shifted(img, *shifts)


def _shifted(image: Array, hue: float, saturation: float, value: float) -> Array:
    """The way to HSV is in integers. The way back is left to OpenCV, whose rounding varies along a row."""
    cv2: Any = sys.modules["cv2"]
    hsv = array_functions.shifted_hsv(native_level(), image, math.floor(hue), int(saturation), int(value))
    result: Array = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return result


def shifts_alike(original: Callable[..., Array]) -> bool:
    image = noise(24, 83, 3)
    image[0] = image[0, :, :1]  # A grey row.
    cases = (image, -17.6, 21.7, -9.8), (image, 8.6, -13.7, 15.8)
    return all(are_identical(_shifted(*case), original(*case)) for case in cases)


def is_identity_matrix(trials: Trials, matrix: Array) -> bool:
    """`Affine`'s test, whose `np.allclose` is slow beside the warp. Only a clear no is given here."""
    if type(matrix) is not np.ndarray or matrix.shape != (3, 3) or matrix.dtype.kind != "f":
        raise Declined
    if not any(abs(value - (place % 4 == 0)) > _FAR for place, value in enumerate(matrix.ravel().tolist())):
        raise Declined
    trials.require()
    return False


def is_as_strict(original: Callable[..., bool]) -> bool:
    return not original(np.diag([1 + _FAR, 1, 1]))


def _channels_of(image: Array) -> int:
    """Decline all but a packed uint8 image with up to four channels."""
    is_packed = type(image) is np.ndarray and image.dtype == np.uint8 and image.flags.c_contiguous
    if not is_packed or image.ndim not in (2, 3) or image.shape[0] * image.shape[1] < _FEWEST_PIXELS:
        raise Declined
    if image.shape[2:] not in ((), (3,), (4,)):
        raise Declined
    return math.prod(image.shape[2:])


def _are_numbers(*values: float, under: float) -> bool:
    return all(type(value) in _NUMBERS and abs(value) < under for value in values)
