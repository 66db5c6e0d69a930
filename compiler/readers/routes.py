"""Follows a batch of indices through views, to the datasets that hold the samples."""

from __future__ import annotations

import array
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...job.blame import blame
from ...samplers.mix_epoch import ABSOLUTE, in_epoch
from ...sources.description import Mixture
from ...sources.ordering.interleaving import each_value
from ...sources.storage.byte_source import Rows

# The number of the member that holds each sample, or one number for all, and each sample's row there.
Located = tuple[int | Rows, Rows]


@dataclass(frozen=True, eq=False)
class Whole:
    """The route to all of one member's samples, in order."""

    member: int
    length: int

    def __len__(self) -> int:
        return self.length

    def locate(self, rows: Rows) -> Located:
        if isinstance(rows, np.ndarray) and rows.size and rows.max() >= ABSOLUTE:  # Only a Mix takes these.
            raise IndexError(f"index {rows.max()} is out of range for {self.length} samples")
        return self.member, rows


@dataclass(frozen=True, eq=False)
class Selected:
    """The route through a subset of another route's rows."""

    base: Route
    rows: np.ndarray[Any, Any]  # Any integers, and perhaps the user's own memory, which may change.

    def __len__(self) -> int:
        return len(self.rows)

    def locate(self, rows: Rows) -> Located:
        return self.base.locate(self.in_base(rows))

    def in_base(self, rows: Rows) -> Rows:
        return _within(self.rows[rows].astype(np.int64), len(self.base))


@dataclass(frozen=True, eq=False)
class Joined:
    """The route through a concatenation of other routes."""

    pieces: tuple[Route, ...]
    bounds: Rows  # Where each piece starts, and then the length of all.

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def locate(self, rows: Rows) -> Located:
        members, located = np.empty_like(rows), np.empty_like(rows)
        for piece, chosen, inner in self.split(rows):
            members[chosen], located[chosen] = piece.locate(inner)
        return members, located

    def split(self, rows: Rows) -> Iterator[tuple[Route, Any, Rows]]:
        """Each piece that holds some of `rows`, a mask of those, and their rows in it."""
        pieces = np.searchsorted(self.bounds, rows, side="right") - 1
        for piece in np.unique(pieces).tolist():
            chosen = pieces == piece
            yield self.pieces[piece], chosen, rows[chosen] - self.bounds[piece]


@dataclass(frozen=True, eq=False)
class Mixed(Joined):
    """The route through a Mix. `bounds` has the running totals of its datasets' lengths."""

    mixture: Mixture  # Without its pieces.
    nested: frozenset[int]  # The pieces that lead through another Mix, for which each pass is an epoch.

    def __len__(self) -> int:
        return self.mixture.length

    def split(self, rows: Rows) -> Iterator[tuple[Route, Any, Rows]]:
        """As for a concatenation. A piece may come once for each pass."""
        sources, counts = self.mixture.locate(rows)
        for source, places in each_value(sources):
            piece = self.pieces[source]
            passes, inner = np.divmod(counts[places], len(piece))
            if source not in self.nested:
                yield piece, places, inner
                continue
            for epoch, some in each_value(passes):
                yield InEpoch(piece, epoch), places[some], inner[some]


@dataclass(frozen=True, eq=False)
class InEpoch:
    """A route in which every Mix is in one epoch."""

    base: Route
    epoch: int

    def __len__(self) -> int:
        return len(self.base)

    def locate(self, rows: Rows) -> Located:
        with in_epoch(self.epoch):
            return self.base.locate(rows)


Route = Whole | Selected | Joined | InEpoch


def as_rows(indices: Iterable[Any], count: int) -> Rows:
    """Take indices as a list of `count` items would, with no Python for each."""
    if isinstance(indices, range):
        rows = np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    elif isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind == "i":
        rows = indices.astype(np.int64)
    else:
        try:
            rows = np.asarray(array.array("q", indices if isinstance(indices, list) else list(indices)))
        except OverflowError:
            raise IndexError(f"an index is out of range for {count} samples") from None
    return _within(rows, count)


def _within(rows: Rows, count: int) -> Rows:
    """Count negative rows from the end, in place."""
    if rows.size and rows.view(np.uint64).max() >= count:  # Negative ones are large in this view.
        outside = rows[(rows < -count) | (rows >= count)]
        if len(outside):
            raise IndexError(f"index {outside[0]} is out of range for {count} samples")
        rows %= count
    return rows


def sampled_rows(indices: Sequence[Any], count: int) -> Rows:
    """Like `as_rows`, and an error is tied to the first index at fault. A Mix's absolute indices pass."""
    try:
        return as_rows(indices, count)
    except (TypeError, IndexError):
        pass
    rows = []
    for index in indices:
        try:
            row = operator.index(index)
            rows.append(row if ABSOLUTE <= row < 1 << 63 else as_rows([row], count)[0])
        except (TypeError, IndexError) as error:
            blame(error, index)
            raise
    return np.array(rows, np.int64)
