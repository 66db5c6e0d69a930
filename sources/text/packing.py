"""Decides, from their lengths alone, which tokens of which documents go into each sequence.

A checkpoint names sequences by their numbers, so the result for given lengths must never change.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..storage.byte_source import Rows
from .layout import Int64s

_WINDOW = 1 << 20  # The most documents that are packed together, which bounds the memory for sorting them.
_SEQUENCES_IN_A_BLOCK = 64  # The last of them is half empty on average, which wastes under 1%.


class Pieces(NamedTuple):
    """The runs of tokens that make up a batch. None is empty."""

    documents: Rows
    skips: Int64s  # How many of the document's tokens come before the run.
    counts: Int64s
    targets: Int64s  # Where the run goes, with the batch's sequences laid end to end.


@dataclass(frozen=True, eq=False)
class Cut:
    """Lays the documents end to end, and cuts that into sequences. Nothing is stored for a sequence."""

    length: int
    count: int
    blocks: Int64s | None

    @classmethod
    def of(cls, starts: Int64s, length: int, blocks: Int64s | None) -> Cut:
        """`starts` has the number of tokens before each document, and then the number of all."""
        own_blocks = None if blocks is None else np.unique(-(-starts[blocks] // length))
        return cls(length, -(-int(starts[-1]) // length), own_blocks)

    def pieces(self, rows: Rows, starts: Int64s) -> Pieces:
        begins = rows * self.length
        ends = np.minimum(begins + self.length, starts[-1])
        slots, documents = _ranges(starts.searchsorted(begins, "right") - 1, starts.searchsorted(ends))
        firsts = np.maximum(starts[documents], begins[slots])
        counts = np.minimum(starts[documents + 1], ends[slots]) - firsts
        columns = documents, firsts - starts[documents], counts, slots * self.length + firsts - begins[slots]
        return Pieces(*(column[counts > 0] for column in columns))


@dataclass(frozen=True, eq=False)
class Fitted:
    """Fits whole documents into sequences. Sequence `i` holds `order[bounds[i] : bounds[i + 1]]`."""

    length: int
    order: NDArray[Any]
    bounds: NDArray[Any]
    blocks: Int64s | None

    @classmethod
    def of(cls, starts: Int64s, length: int, blocks: Int64s | None) -> Fitted:
        """No document may be longer than `length`. A sequence keeps to one block, or to a few small ones."""
        count = len(starts) - 1
        edges = np.append(np.arange(0, count, _WINDOW), count)
        if blocks is not None:
            edges = np.union1d(edges, list(_spaced(blocks, starts, _SEQUENCES_IN_A_BLOCK * length)))
        order, bounds, filled = np.empty(count, np.min_scalar_type(count)), [], 0
        for first, end in pairwise(edges.tolist()):
            documents, firsts = _fitted(np.diff(starts[first : end + 1]), length)
            order[filled : filled + len(documents)] = documents + first
            bounds.append((firsts + filled).astype(order.dtype))
            filled += len(documents)
        own_blocks = None if blocks is None else np.unique(np.cumsum([0, *map(len, bounds)]))
        return cls(length, order[:filled], np.concatenate([*bounds, [order.dtype.type(filled)]]), own_blocks)

    @property
    def count(self) -> int:
        return len(self.bounds) - 1

    def pieces(self, rows: Rows, starts: Int64s) -> Pieces:
        slots, places = _ranges(self.bounds[rows].astype(np.int64), self.bounds[rows + 1].astype(np.int64))
        documents = self.order[places].astype(np.int64)
        counts = starts[documents + 1] - starts[documents]
        before = np.cumsum(counts) - counts
        targets = slots * self.length + before - before[slots.searchsorted(slots)]
        return Pieces(documents, np.zeros_like(counts), counts, targets)


def _ranges(firsts: Int64s, ends: Int64s) -> tuple[Int64s, Int64s]:
    """All the numbers in these ranges, after an array that says which range each is from."""
    sizes = ends - firsts
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) + (ends - np.cumsum(sizes))[owners]


def _spaced(blocks: Int64s, starts: Int64s, tokens: int) -> Iterator[int]:
    """Some of the blocks' bounds, from the first, with at least `tokens` between any two."""
    reached = 0
    for bound, start in zip(blocks.tolist(), starts[blocks].tolist(), strict=True):
        if start >= reached:
            yield bound
            reached = start + tokens


def _fitted(lengths: Int64s, length: int) -> tuple[Int64s, Int64s]:
    """The documents that have tokens, sequence by sequence, and where each sequence begins among them."""
    # NumPy sorts 16-bit numbers by radix, in linear time.
    by_length = np.argsort(lengths.astype(np.min_scalar_type(length)), kind="stable")
    counts = np.bincount(lengths)
    unused = (np.cumsum(counts) - counts).tolist()  # For each length, its next document in `by_length`.
    keys = [np.empty(0, np.int64)]
    for pattern, repeats in _patterns(counts, length):
        columns = []
        for size, copies in pattern:
            columns.append(by_length[unused[size] : unused[size] + repeats * copies].reshape(repeats, copies))
            unused[size] += repeats * copies
        sequences = np.concatenate(columns, axis=1)
        keys.append((sequences.min(axis=1, keepdims=True) * _WINDOW + sequences).ravel())
    # Sequences go in the order of their first documents. Otherwise an epoch would run from long to short.
    leaders, documents = np.divmod(np.sort(np.concatenate(keys)), _WINDOW)
    return documents, np.flatnonzero(leaders == documents)


def _patterns(counts: Int64s, length: int) -> Iterator[tuple[list[tuple[int, int]], int]]:
    """First-fit decreasing on a histogram: each sequence takes the longest documents that still fit.

    A pattern lists lengths, each with its number of copies. It comes with the number of sequences that can
    follow it, so the work grows with the number of distinct lengths, and not with that of documents.
    """
    sizes, left = (np.flatnonzero(counts[1:]) + 1).tolist(), counts.tolist()
    while sizes:
        pattern, room, fitting = [], length, len(sizes)
        while fitting := bisect_right(sizes, room, hi=fitting):
            fitting -= 1
            size = sizes[fitting]
            copies = min(left[size], room // size)
            pattern.append((size, copies))
            room -= size * copies
        repeats = min(left[size] // copies for size, copies in pattern)
        for size, copies in pattern:
            left[size] -= repeats * copies
            if not left[size]:
                del sizes[bisect_right(sizes, size) - 1]
        yield pattern, repeats
