"""Packs a Mix, whose documents differ from one epoch to the next.

Each of the Mix's epochs is packed by itself, and the sequences of all are laid end to end. An epoch of the
packed dataset is the next so many of those as the first has. So its length is fixed, and none is left out.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...samplers.mix_epoch import leaves_samples_out, mixes_in
from ...system.faults import NotSamplesFault
from ..ordering.interleaving import each_value
from ..ordering.views import blocks_of
from ..storage.byte_source import Rows, packed_bounds
from .layout import Int64s
from .packing import Cut, Fitted, Pieces
from .trails import Holders

_MOST_DOCUMENTS = 1 << 27  # They take several gigabytes.


class HiddenMixError(ValueError, NotSamplesFault):
    """A Mix has to move on, but it is inside a class that `Packed` cannot see through."""


class MixedDocuments:
    """The documents in each epoch of a dataset that holds a Mix, numbered through all its `sources`."""

    def __init__(self, dataset: Any) -> None:
        holders = Holders(only_to_sources=True)
        self._trail = holders.trail(dataset)
        self.sources, self.names = holders.datasets, holders.names
        self.epoch = mixes_in(dataset)[0].mix_epoch
        self._firsts = packed_bounds(list(map(len, self.sources)))
        self._is_stuck = list(map(leaves_samples_out, self.sources))
        if (count := max(len(dataset), self._firsts[-1])) > _MOST_DOCUMENTS:
            raise ValueError(
                f"Packed would have to plan for each of {count:,} documents of a Mix. Pack each dataset, and "
                "mix the results: Mix([Packed(each, length) for each in datasets], weights)"
            )

    def in_epoch(self, epoch: int) -> NDArray[np.int32]:
        documents = np.empty(self._trail.length, np.int32)
        for trail, places, positions in self._trail.shares(epoch):
            if self._is_stuck[trail.holder] and positions.max() >= trail.length:
                raise HiddenMixError(
                    f"Packed cannot move a Mix on to its next epoch through a "
                    f"{type(self.sources[trail.holder]).__name__}, so some of its samples would never come. "
                    "Put that class around each of the Mix's datasets instead, or use mix.transform(...)"
                )
            documents[places] = self._firsts[trail.holder] + positions % trail.length
        return documents


class _Part(NamedTuple):
    """One epoch of the Mix, packed."""

    documents: NDArray[np.int32]
    starts: Int64s
    plan: Cut | Fitted


class MixedPlan:
    """Like `Cut` or `Fitted`, for the epoch that the Mix is in."""

    def __init__(
        self, dataset: Any, mixed: MixedDocuments, starts: Int64s, kind: type[Cut | Fitted], length: int
    ) -> None:
        self.length, self._mixed, self._kind, self._document_blocks = length, mixed, kind, blocks_of(dataset)
        first = self._packed(0, starts)
        self.count, self.blocks, self.tokens = first.plan.count, first.plan.blocks, int(first.starts[-1])
        self._bounds = [0, self.count]  # The number of sequences before each part that has been reached.
        self._latest: tuple[int | None, dict[int, _Part]] = 0, {0: first}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": (None, {})}

    def _packed(self, epoch: int, starts: Int64s) -> _Part:
        documents = self._mixed.in_epoch(epoch)
        own = np.append(0, np.cumsum(starts[documents + 1] - starts[documents]))
        return _Part(documents, own, self._kind.of(own, self.length, self._document_blocks))

    def parts(self, epoch: int, starts: Int64s) -> dict[int, _Part]:
        """The parts that hold this epoch's sequences. Earlier ones are packed once, to count theirs."""
        latest, kept = self._latest
        if latest == epoch:
            return kept
        first, bounds, parts = epoch * self.count, list(self._bounds), {}
        number = bisect_right(bounds, first) - 1
        while bounds[number] < first + self.count:
            part = kept.get(number) or self._packed(number, starts)
            bounds[number + 1 : number + 2] = [bounds[number] + part.plan.count]
            if bounds[number + 1] > first:
                parts[number] = part
            number += 1
        # Threads may share the plan, so its state is replaced and never changed.
        self._bounds, self._latest = max(bounds, self._bounds, key=len), (epoch, parts)
        return parts

    def pieces(self, rows: Rows, starts: Int64s) -> Pieces:
        if not len(rows):
            return Pieces(rows, rows, rows, rows)
        epoch = self._mixed.epoch.get()
        parts, wanted, found = self.parts(epoch, starts), rows + epoch * self.count, []
        firsts = np.array([self._bounds[number] for number in parts])
        for at, slots in each_value(firsts.searchsorted(wanted, "right") - 1):
            part = list(parts.values())[at]
            documents, skips, counts, targets = part.plan.pieces(wanted[slots] - firsts[at], part.starts)
            targets = slots[targets // self.length] * self.length + targets % self.length
            found.append(np.stack([part.documents[documents], skips, counts, targets]))
        columns = np.concatenate(found, axis=1)
        return Pieces(*columns[:, np.argsort(columns[-1])])
