"""albumentations draws from generators that its objects own. As copies, they would repeat in every
worker and every epoch.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..seeding import derive


class Augmenters:
    def __init__(self, augmenters: Sequence[Any]) -> None:
        inner = {id(child) for augmenter in augmenters for child in getattr(augmenter, "transforms", ())}
        self._outermost = [augmenter for augmenter in augmenters if id(augmenter) not in inner]

    def reseed(self, seed: int) -> None:
        for place, augmenter in enumerate(self._outermost):
            # Pipelines that were given one seed, to treat an image and its mask alike, stay in step.
            given = getattr(augmenter, "seed", None)
            own = derive(seed, "place", place) if given is None else derive(seed, "seed", given)
            augmenter.set_random_state(np.random.default_rng(own), random.Random(own))
