"""Seeds that follow the task, and the global generators that users' code draws from."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from . import frameworks


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same on every machine."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # Python's and NumPy's generators are the same algorithm: equal seeds would give equal draws.
    np.random.seed((seed & 0xFFFFFFFF, seed >> 32, 1))
    for framework in frameworks.loaded():
        framework.seed(seed)


def seed_like_torch(base_seed: int, worker: int) -> None:
    seed_globals(base_seed + worker)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


@contextmanager
def globals_seeded(seed: int) -> Iterator[None]:
    """For users' code in the trainer's process, whose own sequence of draws must go on unchanged."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    states = [(framework, framework.generator_state()) for framework in frameworks.loaded()]
    try:
        seed_globals(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for framework, state in states:
            framework.set_generator_state(state)
