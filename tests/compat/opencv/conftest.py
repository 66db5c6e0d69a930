import os
from collections import Counter

import pytest

from feedline.compat.opencv import hooks
from feedline.compat.opencv.trials import Trials
from feedline.transforms.backends.choice import is_native

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")


@pytest.fixture(autouse=True)
def _native_only():
    if not is_native():
        pytest.skip("the shortcuts are native code")


@pytest.fixture
def untried():
    """Forgets the results of earlier trials, and afterwards those of this test's."""
    hooks._hook_for.cache_clear()
    yield
    hooks._hook_for.cache_clear()


@pytest.fixture
def served(monkeypatch):
    """Counts, by the function's name, the calls that have passed their checks and their trial."""
    counts, require = Counter(), Trials.require

    def counting(trials, *arguments):
        require(trials, *arguments)
        counts[trials.original.__name__] += 1

    monkeypatch.setattr(Trials, "require", counting)
    return counts
