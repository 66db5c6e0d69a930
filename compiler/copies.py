"""Notices changes to the lists of indices, files and labels that fusing has copied into arrays.

Only the trainer's process follows them. A worker would copy the page of each item that it looked at.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_not, itemgetter
from typing import Any, NamedTuple

from ..samplers.mix_epoch import in_epoch
from ..sources.storage.byte_source import Rows
from .readers.routes import InEpoch, Joined, Mixed, Route, Selected, as_rows, sampled_rows


class _Copy(NamedTuple):
    live: Sequence[Any]
    copied: Sequence[Any]
    holds_pairs: bool  # A pair may be a list, and change in place too.

    def differs_at(self, rows: Sequence[int]) -> bool:
        if not rows:
            return False
        items_at = itemgetter(*rows, rows[0])  # Given one row, it would not return a tuple.
        sides: Iterable[Iterable[Any]] = items_at(self.live), items_at(self.copied)
        return any(map(is_not, *(map(chain.from_iterable, sides) if self.holds_pairs else sides)))


class CopiedLists:
    """The lists that one fused dataset was made from, each with the route whose rows it has."""

    def __init__(self) -> None:
        self.are_followed = False
        self._noted: list[tuple[Route, Sequence[Any], bool]] = []
        self._copies: dict[Route, list[_Copy]] = {}

    def note(self, route: Route, *sources: Any, pairs: Sequence[Any] | None = None) -> None:
        """Record lists that have an item for each row of `route`. Sources of other types are ignored."""
        self._noted += [(route, source, False) for source in sources if type(source) is list]
        if pairs is not None:
            self._noted.append((route, pairs, True))

    def follow(self) -> None:
        """Take a snapshot of each list. No user code may have run since the lists were copied."""
        self.are_followed = True
        for route, live, holds_pairs in self._noted:
            copied = list(map(tuple, live) if holds_pairs else live)
            self._copies.setdefault(route, []).append(_Copy(live, copied, holds_pairs))

    def changed(self, route: Route, indices: Any) -> bool:
        """Whether a list has another length, or another item where the samples at `indices` are."""
        copies = [copy for each in self._copies.values() for copy in each]
        if any(len(copy.live) != len(copy.copied) for copy in copies):
            return True
        try:
            rows_of = sampled_rows if isinstance(route, Mixed) else as_rows
            return bool(copies) and self._changed_at(route, rows_of(indices, len(route)))
        except (TypeError, IndexError):  # An index may be a block of rows, or be at fault.
            return any(copy.differs_at(range(len(copy.copied))) for copy in copies)

    def _changed_at(self, route: Route, rows: Rows) -> bool:
        if any(copy.differs_at(rows.tolist()) for copy in self._copies.get(route, ())):
            return True
        if isinstance(route, InEpoch):
            with in_epoch(route.epoch):
                return self._changed_at(route.base, rows)
        if isinstance(route, Joined):
            return any(self._changed_at(piece, inner) for piece, _, inner in route.split(rows))
        return isinstance(route, Selected) and self._changed_at(route.base, route.in_base(rows))
