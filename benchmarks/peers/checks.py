"""Whether a loader yields what the recipe asks for, so that a broken one cannot look fast."""

from __future__ import annotations

import random
from collections import Counter
from typing import Any

import numpy as np

from .recipe import MEAN, SHAPE, SIDE, STD, Job, Sample, draw_window

_GRID = slice(SIDE // 16, None, SIDE // 8)
_REFERENCE_IMAGES = 512


class WrongOutputError(Exception):
    pass


def _statistics(grids: Any) -> dict[str, list[float]]:
    """Each channel's level and contrast, and the colour of its images, with their standard errors."""
    levels, contrasts = grids.mean(axis=(2, 3)), grids.std(axis=(2, 3))
    values = np.hstack([levels, contrasts, levels[:, :1] - levels[:, 2:]]).astype(float)
    return {"mean": values.mean(axis=0).tolist(), "error": (values.std(axis=0) / len(values) ** 0.5).tolist()}


def reference_statistics(samples: list[Sample]) -> dict[str, list[float]]:
    from PIL import Image  # Not at the top, where it would count as each loader's.

    grids = []
    for path, _ in random.sample(samples, min(len(samples), _REFERENCE_IMAGES)):
        with Image.open(path) as image:
            left, top, width, height = draw_window(*image.size)
            window = image.convert("RGB").crop((left, top, left + width, top + height))
        pixels = np.asarray(window.resize((SIDE, SIDE), Image.Resampling.BILINEAR))[_GRID, _GRID]
        grids.append(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1))
    return _statistics(np.array(grids))


class Consumer:
    """Reads every value of every batch, and keeps a few of each image's to be judged afterwards."""

    def __init__(self) -> None:
        self._grids: list[Any] = []
        self._labels: list[Any] = []

    def read(self, images: Any, labels: Any) -> None:
        if images.shape != SHAPE or images.dtype != np.float32 or not images.flags.c_contiguous:
            found = f"{images.dtype} {images.shape} with strides {images.strides}"
            raise WrongOutputError(f"a batch is {found}, not contiguous float32 {SHAPE}")
        if not (largest := images.max()) < (1.01 - min(MEAN)) / min(STD):
            raise WrongOutputError(f"a batch holds {largest}, which no normalised pixel can be")
        self._grids.append(images[:, :, _GRID, _GRID].copy())
        self._labels.append(np.array(labels, int))

    def judge(self, job: Job, reference: dict[str, list[float]]) -> None:
        grids, labels = np.concatenate(self._grids), np.concatenate(self._labels)[: job.images].tolist()
        expected = [label for _, label in job.samples()]
        if Counter(labels) != Counter(expected):
            raise WrongOutputError(f"the first {job.images:,} labels are not those of the folder")
        if labels == expected and len(set(expected)) > 1:
            raise WrongOutputError("the epoch is not shuffled")
        if (distinct := len({grid.tobytes() for grid in grids})) < 0.8 * len(grids):
            raise WrongOutputError(f"only {distinct:,} of {len(grids):,} images differ: crops are not random")
        found = _statistics(grids)
        # The constant allows for a resize that does not antialias, and so keeps more contrast.
        allowed = 0.06 + 5 * np.hypot(found["error"], reference["error"])
        if not (np.abs(np.subtract(found["mean"], reference["mean"])) <= allowed).all():
            raise WrongOutputError(
                f"the channels' levels, their contrasts and red less blue are {np.round(found['mean'], 2)}, "
                f"and Pillow's are {np.round(reference['mean'], 2)}"
            )
