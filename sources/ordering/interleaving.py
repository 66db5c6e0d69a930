"""Takes turns between sources in given shares. Any turn is computed directly, without the earlier ones."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...samplers.mix_epoch import ABSOLUTE as ABSOLUTE
from ..storage.byte_source import Rows

LARGEST_RATIO = 1 << 40  # Of the total weight to any one weight.


class Interleaving:
    """An endless sequence of turns. At any point, each source is less than two turns from its share.

    The sources are the leaves of a Huffman tree. Each inner node deals its turns to its two children so
    that the first child's count is always its share, rounded. A source of weight 0 has no turns.
    """

    def __init__(self, weights: Sequence[Fraction | int]) -> None:
        total = sum(weights)
        self.shares = [Fraction(weight) / total for weight in weights]
        # A node's two children, and the first one's share as a fraction. A leaf deals to itself.
        self._nodes = [(leaf, leaf, 1, 1) for leaf in range(len(weights))]
        # A node's parent, and the three numbers that give the parent's turn for one of its own.
        parents = [(node, 1, 0, 1) for node in range(2 * len(weights))]
        trees = sorted((share, leaf, leaf, 0) for leaf, share in enumerate(self.shares) if share)
        while len(trees) > 1:
            pair = sorted((heapq.heappop(trees), heapq.heappop(trees)), key=lambda tree: tree[1])
            (share, lowest, first, depth), (other_share, _, second, other_depth) = pair
            node, both = len(self._nodes), share + other_share
            part, whole = (share / both).limit_denominator(LARGEST_RATIO).as_integer_ratio()
            self._nodes.append((first, second, part, whole))
            parents[first] = node, whole, (whole - 1) // 2, part
            parents[second] = node, whole, whole // 2, whole - part
            heapq.heappush(trees, (both, lowest, node, max(depth, other_depth) + 1))
        _, _, self._root, self._depth = trees[0]
        self._down, self._up = np.array(self._nodes, np.int64).T, np.array(parents, np.int64).T

    def locate(self, turns: Rows) -> tuple[Rows, Rows]:
        """Whose each turn is, and how many turns that source has had before it."""
        nodes = np.full(len(turns), self._root, np.int64)
        for _ in range(self._depth):
            first, second, part, whole = self._down[:, nodes]
            dealt, rest = _scaled(turns, part, whole // 2, whole)
            is_first = rest + part >= whole
            nodes, turns = np.where(is_first, first, second), np.where(is_first, dealt, turns - dealt)
        return nodes, turns

    def locate_one(self, turn: int) -> tuple[int, int]:
        """`locate` for one turn, at a twentieth of the cost."""
        node = self._root
        for _ in range(self._depth):
            first, second, part, whole = self._nodes[node]
            dealt, rest = divmod(turn * part + whole // 2, whole)
            node, turn = (first, dealt) if rest + part >= whole else (second, turn - dealt)
        return node, turn

    def turns_of(self, sources: Rows, counts: Rows) -> Rows:
        """The inverse of `locate`."""
        for _ in range(self._depth):
            sources, whole, offset, part = self._up[:, sources]
            counts, _ = _scaled(counts, whole, offset, part)
        return counts


def _scaled(values: Rows, factor: Rows, offset: Rows, divisor: Rows) -> tuple[Rows, Rows]:
    """`divmod(values * factor + offset, divisor)`, exactly, although the product may not fit in 64 bits."""
    guess = (values * (factor / divisor)).astype(np.int64)
    # Both products wrap round alike, so their small difference is right.
    correction, rest = np.divmod(values * factor + offset - guess * divisor, divisor)
    return guess + correction, rest


def each_value(values: NDArray[Any]) -> list[tuple[int, Rows]]:
    """Each distinct value, in ascending order, with the places that hold it."""
    places = np.argsort(values, kind="stable")
    groups = np.split(places, np.flatnonzero(np.diff(values[places])) + 1)
    return [(int(values[group[0]]), group) for group in groups if len(group)]
