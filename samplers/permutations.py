"""Keyed permutations, stored and computed. Checkpoints name them, so neither may ever change."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..transforms.backends.choice import shuffle

LONGEST_STORED = 1 << 24  # A longer order is computed.
WINDOW = 8  # The most blocks whose samples are shuffled together.

_ROUNDS = 12
_SHORTEST_SIDE = 4  # With shorter sides, the rounds would not make all orders about equally likely.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's.

Words = NDArray[np.uint64]


def stored_permutation(length: int, key: int) -> NDArray[Any]:
    order = np.arange(length, dtype=np.int32 if length < 1 << 31 else np.int64)
    # NumPy promises that RandomState's stream never changes. It makes no such promise for Generator.
    shuffle(order, [key & 0xFFFFFFFF, key >> 32])
    return order


def subkeys(keys: ArrayLike, numbers: ArrayLike) -> Words:
    """An unrelated 64-bit key for each pair of a key and a number."""
    return _hashed(_hashed(_words(keys)) + _words(numbers) * _GOLDEN)


def permute(positions: ArrayLike, lengths: ArrayLike, keys: ArrayLike) -> NDArray[np.int64]:
    """The values at `positions` of a permutation of `range(length)`. Each may have its own length and key.

    This is a Feistel network on a grid that is just large enough. A value that lands beyond the length goes
    through the network again, until it lands inside.
    """
    values, lengths, keys = np.broadcast_arrays(_words(positions), _words(lengths), subkeys(keys, 0))
    # Shifting a side of odd length gives only even permutations.
    width = np.maximum(np.ceil(np.sqrt(lengths) / 2) * 2, _SHORTEST_SIDE).astype(np.uint64)
    height = np.maximum((lengths + width - np.uint64(1)) // width, np.uint64(_SHORTEST_SIDE))
    values, left = values.copy(), np.arange(len(values))
    while len(left):
        values[left] = _feistel(values[left], width[left], height[left], keys[left])
        left = left[values[left] >= lengths[left]]
    return values.astype(np.int64)


def _feistel(values: Words, width: Words, height: Words, keys: Words) -> Words:
    row, column = np.divmod(values, width)
    for _ in range(_ROUNDS // 2):
        column = _shifted(column, width, (keys := keys + _GOLDEN) ^ row)
        row = _shifted(row, height, (keys := keys + _GOLDEN) ^ column)
    return row * width + column


def _shifted(values: Words, size: Words, seeds: Words) -> Words:
    """The values, each moved on by a random amount modulo its size."""
    moved = values + ((_hashed(seeds) >> np.uint64(32)) * size >> np.uint64(32))
    return np.minimum(moved, moved - size)  # The difference wraps round unless it is the answer.


def _hashed(words: Words) -> Words:
    words = (words ^ words >> np.uint64(30)) * _FIRST
    words = (words ^ words >> np.uint64(27)) * _SECOND
    return words ^ words >> np.uint64(31)


def _words(numbers: ArrayLike) -> Words:
    return np.atleast_1d(numbers).astype(np.uint64)
