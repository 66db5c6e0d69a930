"""The recipe on OpenCV, for the loaders that bring no image code of their own. It does not antialias."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from .recipe import MEAN, SHAPE, SIDE, STD, Sample, draw_window

cv2.setNumThreads(0)  # The loader already has a thread or a process on every core.


def decode(path: str) -> Any:
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def normalise(pixels: Any, out: Any) -> Any:
    for plane, mean, std, target in zip(cv2.split(pixels), MEAN, STD, out, strict=True):
        cv2.addWeighted(plane, 1 / (255 * std), plane, 0, -mean / std, target, cv2.CV_32F)
    return out


def transform(image: Any, out: Any = None) -> Any:
    left, top, width, height = draw_window(image.shape[1], image.shape[0])
    pixels = cv2.resize(image[top : top + height, left : left + width], (SIDE, SIDE))
    if random.random() < 0.5:
        pixels = cv2.flip(pixels, 1)
    return normalise(pixels, np.empty(SHAPE[1:], np.float32) if out is None else out)


def load_sample(sample: Sample) -> tuple[Any, int]:
    return transform(decode(sample[0])), sample[1]


def load_batch(samples: Sequence[Sample], out: Any = None) -> tuple[Any, Any]:
    """Each image is written straight to its place, which saves the copy that stacking makes."""
    images = np.empty((len(samples), *SHAPE[1:]), np.float32) if out is None else out
    for (path, _), place in zip(samples, images, strict=True):
        transform(decode(path), place)
    return images, np.array([label for _, label in samples])
