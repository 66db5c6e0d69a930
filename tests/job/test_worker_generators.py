"""A stateful worker reports exactly those of its generators that have moved since they were seeded."""

import random

import numpy as np
import pytest
import torch

from feedline.job.seeding import globals_seeded
from feedline.job.worker.generators import WorkerGenerators

DRAWS = [
    ("python", random.random),
    ("python", lambda: random.gauss(0, 1)),
    ("numpy", np.random.normal),
    ("numpy", lambda: np.random.bytes(4 * 624)),  # Its place among the words is then what it was.
    ("numpy", lambda: np.random.seed(3)),
    ("torch", lambda: torch.rand(1)),
]


@pytest.mark.parametrize(("name", "draw"), DRAWS)
def test_only_a_generator_that_has_moved_is_reported(name, draw):
    with globals_seeded(0):
        generators = WorkerGenerators()
        generators.note_seeding()
        assert generators.moved() == {}
        draw()
        first = generators.moved()
        assert list(first) == [name]
        generators.restore({})
        assert generators.moved() == {}
        generators.restore(first)
        assert generators.moved() == first


def test_a_change_of_numpys_place_alone_is_reported():
    with globals_seeded(0):
        generators = WorkerGenerators()
        generators.note_seeding()
        np.random.set_state(("MT19937", np.random.get_state()[1], 7))
        assert list(generators.moved()) == ["numpy"]
