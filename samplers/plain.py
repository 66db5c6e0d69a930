"""The default samplers of the NumPy loader, and the shuffle that `seed` gives every loader."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import numpy.typing as npt

from .permutations import stored_permutation

_CONVERTED_AT_ONCE = 4096


def _as_ints(indices: npt.NDArray[Any]) -> Iterator[int]:
    for start in range(0, len(indices), _CONVERTED_AT_ONCE):
        yield from indices[start : start + _CONVERTED_AT_ONCE].tolist()


def seeded_permutation(length: int, key: int) -> Iterator[int]:
    return _as_ints(stored_permutation(length, key))


class SequentialSampler:
    """Yields every index in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler:
    """Yields every index once, shuffled by `generator` or by NumPy's global generator."""

    def __init__(self, data_source: Sized, generator: Any = None) -> None:
        if len(data_source) == 0:
            raise ValueError("num_samples should be a positive integer value, but got num_samples=0")
        self.data_source = data_source
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        yield from _as_ints((self.generator or np.random).permutation(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class EndlessSampler:
    """Yields None for ever. It drives a stream, which ends by itself."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


class BatchSampler:
    """Groups another sampler's indices into lists."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        if type(batch_size) is bool or not isinstance(batch_size, int) or batch_size <= 0:
            raise ValueError(
                f"batch_size should be a positive integer value, but got batch_size={batch_size}"
            )
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last should be a boolean value, but got drop_last={drop_last}")
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while batch := list(itertools.islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)  # type: ignore[arg-type]


def batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)
