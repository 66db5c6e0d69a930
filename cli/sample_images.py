"""Stand-ins for photographs, with about ImageNet's dimensions and file size, which set the decoding cost."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

_SIZES = ((500, 375), (375, 500), (500, 333), (500, 400))
_CLASSES = 10
# The side of one blob in pixels, and its contrast: photographs have detail at every scale.
_DETAIL = ((96, 45.0), (24, 22.0), (6, 14.0), (2, 10.0))
_GRAIN = 5.0


def write_sample_folder(root: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        width, height = _SIZES[number % len(_SIZES)]
        pixels = random.normal(128, _GRAIN, (height, width, 1)).repeat(3, axis=2)
        for blob, contrast in _DETAIL:
            coarse = random.normal(128, contrast, (height // blob + 1, width // blob + 1, 3))
            layer = Image.fromarray(coarse.clip(0, 255).astype(np.uint8))
            pixels += np.asarray(layer.resize((width, height), Image.Resampling.BILINEAR)) - 128.0
        path = root / f"class{number % _CLASSES}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92, subsampling=0)
