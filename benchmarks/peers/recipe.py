"""The training recipe that every loader runs. This imports no framework, as each loader's process has it."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

BATCH_SIZE = 64
SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AREA, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
SHAPE = (BATCH_SIZE, 3, SIDE, SIDE)

Batches = Iterator[tuple[Any, Any]]
Sample = tuple[str, int]


class Job(NamedTuple):
    root: str
    images: int
    cores: int

    def samples(self) -> list[Sample]:
        """Paths and labels, as torchvision's ImageFolder numbers them."""
        classes = sorted(Path(self.root).iterdir())
        return [(str(file), label) for label, each in enumerate(classes) for file in sorted(each.iterdir())]


def shuffled_batches(samples: list[Sample]) -> list[list[Sample]]:
    order = random.sample(samples, len(samples))
    return [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]


def draw_window(width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, width and height, with the distribution of torchvision's RandomResizedCrop."""
    for _ in range(10):
        area = width * height * random.uniform(*AREA)
        ratio = math.exp(random.uniform(math.log(RATIO[0]), math.log(RATIO[1])))
        columns, rows = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < columns <= width and 0 < rows <= height:
            return random.randint(0, width - columns), random.randint(0, height - rows), columns, rows
    columns, rows = min(width, round(height * RATIO[1])), min(height, round(width / RATIO[0]))
    return (width - columns) // 2, (height - rows) // 2, columns, rows
