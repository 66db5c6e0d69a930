"""Sorts samples into buckets of like lengths or shapes. That is done once, and serves every epoch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..transforms.steps.buckets import nearest_bucket

_LIKE_LENGTH = 0.95  # Lengths are mixed if the shortest is at least this share of the longest.
_MAX_PADDING = 0.045  # As a share of an epoch's padded total.


class Bucket(NamedTuple):
    """A range of the sorted samples, any `batch_size` of which may share a batch."""

    start: int
    end: int
    batch_size: int


# The samples' indices, sorted by bucket, and the buckets in that order.
Buckets = tuple[NDArray[np.uint32], list[Bucket]]


def by_length(lengths: NDArray[Any], batch_size: int | None, max_total: float | None) -> Buckets:
    if max_total is not None and lengths.max() > max_total:
        raise ValueError(
            f"sample {lengths.argmax()} has the length {lengths.max()}, which is over max_total={max_total}: "
            "raise that, or leave such samples out of the dataset"
        )
    # The bits of floats that are not negative sort as their values do.
    order, bits = _sorted(np.abs(lengths, dtype=np.float32).view(np.uint32))
    keys, buckets, end = bits.view(np.float32), [], len(order)
    short = _short_batch(keys, batch_size) if batch_size and max_total is None else range(0)
    while end:
        longest = lengths[order[np.searchsorted(keys, keys[end - 1]) : end]].max().item()
        size = _capacity(longest, batch_size, max_total)
        alike = end - int(np.searchsorted(keys, keys[end - 1] * np.float32(_LIKE_LENGTH)))
        lowest = short.stop if end > short.stop else short.start if end > short.start else 0
        buckets.append(Bucket(max(end - max(alike // size, 1) * size, lowest), end, size))
        end = buckets[-1].start
    return order, sorted(buckets if max_total is None else _with_little_padding(keys, buckets))


def _short_batch(keys: NDArray[np.float32], size: int) -> range:
    """Where among the sorted lengths the one batch that is not full leaves the least padding."""
    if not (rest := len(keys) % size):
        return range(0)
    # Each full batch ends `rest` places sooner if it comes before the short one.
    saved = np.cumsum(keys[size - 1 + rest :: size] - keys[size - 1 :: size], dtype=np.float64)
    start = size * int(np.argmin(rest * keys[rest - 1 :: size] - size * np.append(0, saved)))
    # The shortest samples can stay in the bucket above, where they meet others.
    return range(start, start + rest) if start else range(0)


def _with_little_padding(keys: NDArray[np.float32], buckets: list[Bucket]) -> list[Bucket]:
    """Cut the most wasteful buckets in two. Only a few samples beside a large budget need this."""

    @cache
    def best_cut(bucket: Bucket) -> tuple[float, int]:
        lengths = keys[bucket.start : bucket.end]
        savings = np.arange(1, len(lengths) + 1) * (lengths[-1] - lengths)
        return float(savings.max()), bucket.start + int(savings.argmax()) + 1

    total = keys.sum(dtype=np.float64)
    while total < (1 - _MAX_PADDING) * sum((end - start) * float(keys[end - 1]) for start, end, _ in buckets):
        buckets.remove(worst := max(buckets, key=best_cut))
        _, cut = best_cut(worst)
        buckets += [worst._replace(end=cut), worst._replace(start=cut)]
    return buckets


def by_shape(
    sizes: NDArray[Any], shapes: Sequence[tuple[int, int]], batch_size: int | None, max_total: float | None
) -> Buckets:
    heights, widths = sizes.T
    numbers = nearest_bucket(shapes, heights, widths).astype(np.uint32)
    # An image that cannot be read has no size. In the largest bucket, there are others to replace it.
    if (is_unknown := (heights == 0) | (widths == 0)).any():
        numbers[is_unknown] = np.bincount(numbers[~is_unknown], minlength=1).argmax()
    order, numbers = _sorted(numbers)
    bounds = np.unique(np.searchsorted(numbers, np.arange(len(shapes) + 1, dtype=np.uint32))).tolist()
    buckets = []
    for start, end in pairwise(bounds):
        pixels = 0 if max_total is None else sizes[order[start:end]].max(axis=0).prod().item()
        buckets.append(Bucket(start, end, _capacity(pixels, batch_size, max_total)))
    return order, buckets


def _capacity(longest: float, batch_size: int | None, max_total: float | None) -> int:
    limits = [batch_size, None if max_total is None else max(int(max_total // (longest or 1)), 1)]
    return min(2**32, *(limit for limit in limits if limit is not None))


def _sorted(keys: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The stable order of the keys, and the keys in it. One sort of both is far quicker than `argsort`."""
    both = np.left_shift(keys, 32, dtype=np.uint64)
    both |= np.arange(len(keys), dtype=np.uint32)
    both.sort()
    order = both.astype(np.uint32)
    both >>= 32
    return order, both.astype(np.uint32)
