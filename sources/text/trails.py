"""Follows rows through views to their holders. It looks at each view once, so later changes do nothing."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compat.torch.datasets import DATASETS as TORCH_DATASETS
from ...samplers.mix_epoch import mixes_in
from ..dataset import Mapped, Selection
from ..description import Concatenation, Mixture, SubsetOf
from ..mix import Mix
from ..ordering.interleaving import each_value
from ..storage.byte_source import Rows

_FOLLOWED_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Trail:
    """The way to a dataset's samples: a view of other trails, or the number of a holder."""

    length: int
    view: SubsetOf | Concatenation | None = None
    holder: int = -1

    def shares(self, epoch: int = 0) -> Iterator[tuple[Trail, Rows, Rows]]:
        """The trails of holders, each with some of this one's rows and their positions in that holder.

        Positions count on through all passes of a dataset, as a Mix inside it goes on from pass to pass.
        """
        for first in range(0, self.length, _FOLLOWED_AT_ONCE):
            rows = np.arange(first, min(first + _FOLLOWED_AT_ONCE, self.length))
            yield from self._shares(rows, rows + epoch * self.length)

    def _shares(self, places: Rows, positions: Rows) -> Iterator[tuple[Trail, Rows, Rows]]:
        match self.view:
            case SubsetOf(base, indices):
                passes, rows = np.divmod(positions, self.length)
                yield from base._shares(places, passes * base.length + indices[rows])
                return
            case Mixture(pieces, turns=turns):
                owners, positions = turns.locate(positions)
            case Concatenation(pieces, ends):
                (passes, rows), bounds = np.divmod(positions, self.length), np.array([0, *ends])
                owners = bounds.searchsorted(rows, "right") - 1
                positions = passes * np.diff(bounds)[owners] + rows - bounds[owners]
            case _:
                yield self, places, positions
                return
        for owner, some in each_value(owners):
            yield from pieces[owner]._shares(places[some], positions[some])


class Holders:
    """Makes trails, and lists the datasets that they end at.

    With `only_to_sources`, a trail ends at the first dataset that holds no Mix.
    """

    def __init__(self, *, only_to_sources: bool) -> None:
        self.datasets: list[Any] = []
        self.names: list[str] = []  # Where each is among the datasets of any Mix, for messages.
        self._only_to_sources = only_to_sources
        self._numbers: dict[tuple[int, ...], int] = {}

    def trail(self, dataset: Any, maps: tuple[Mapped, ...] = (), name: str = "") -> Trail:
        """`maps` are the transforms above a Mix, which are applied to each of its sources instead."""
        if not (length := len(dataset)):
            return Trail(0)
        is_followed = not self._only_to_sources or mixes_in(dataset)
        if self._only_to_sources and is_followed and type(dataset) is Mapped:
            return self.trail(dataset.base, (dataset, *maps), name)
        match view := _view_of(dataset) if is_followed else None:
            case SubsetOf(base, indices):
                rows, size = np.asarray(indices).astype(np.int64, casting="same_kind"), len(base)
                if (outside := rows[(rows < -size) | (rows >= size)]).size:
                    raise IndexError(f"a subset's index {outside[0]} is out of range for {size} samples")
                return Trail(length, SubsetOf(self.trail(base, maps, name), rows % size))
            case Mixture(pieces, turns=turns):
                trails = [
                    self.trail(piece if share else (), maps, f" of the Mix's dataset {number}{name}")
                    for number, (piece, share) in enumerate(zip(pieces, turns.shares, strict=True))
                ]
                return Trail(length, replace(view, pieces=trails))
            case Concatenation(pieces, ends):
                return Trail(length, Concatenation([self.trail(one, maps, name) for one in pieces], [*ends]))
        number = self._numbers.setdefault((id(dataset), *map(id, maps)), len(self.datasets))
        if number == len(self.datasets):
            for mapped in map(copy, maps):
                mapped.base, dataset = dataset, mapped
            self.datasets.append(dataset)
            self.names.append(name)
        return Trail(length, holder=number)


def _view_of(dataset: Any) -> object:
    """The description of a view. A subclass may read in another way, so only the class itself counts."""
    kind = type(dataset)
    if describe := TORCH_DATASETS.get(f"{kind.__module__}.{kind.__qualname__}"):
        return describe(dataset)
    return dataset._describe() if kind in (Selection, Mix) else None
