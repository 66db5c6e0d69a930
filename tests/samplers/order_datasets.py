"""Datasets whose samples say where they came from."""

import json

import numpy as np

from feedline.sources.dataset import Dataset

APART = 10**12  # Between the samples of two datasets.


class Numbers:
    """A user's own dataset."""

    def __init__(self, length, number=0):
        self.length, self.first = length, number * APART

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.first + range(self.length)[index]


class InBlocks(Numbers, Dataset):
    def __init__(self, length, number=0, block=50):
        super().__init__(length, number)
        self.block = block

    def _blocks(self):
        return np.append(np.arange(0, self.length, self.block), self.length)


class Wrapper:
    """A view that Feedline knows nothing of."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def flat(batches):
    return [int(n) for batch in batches for n in (batch[-1] if isinstance(batch, list | tuple) else batch)]


def block_reads(samples, kept=8, block=50):
    """How often each block is read, on average, by a reader that keeps the latest few."""
    held, reads = {}, 0
    for number in (sample // block for sample in samples):
        reads += held.pop(number, True)
        held[number] = False
        if len(held) > kept:
            del held[next(iter(held))]
    return reads / len({sample // block for sample in samples})


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader
