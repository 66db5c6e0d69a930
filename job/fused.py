"""A recognised dataset: flat arrays, the plans that its transforms became, and the views over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..protocol.codec import SMALL_BYTES
from ..protocol.memory import aligned_empty
from ..transforms.deferred import Deferred
from ..transforms.plan import Allocate
from ..transforms.program import Array
from ..transforms.randomness import Draws
from .members import ImageFiles, ImageMember, Member, Picks, TableMember, WrittenMember
from .routes import Route, sampled_rows

Shares = list[tuple[Member, Picks]]


@dataclass(frozen=True, eq=False)
class FusedDataset:
    members: tuple[Member, ...]
    route: Route

    def __len__(self) -> int:
        return len(self.route)

    @cached_property
    def stacks(self) -> bool:
        """Whether `batch` can be used: default collation would give one array for each field."""
        if not all(member.stacks for member in self.members):
            return False
        try:
            return len(self.members) == 1 or len(set(map(_form_of, self.members))) == 1
        except (TypeError, ValueError):  # A step does not fit its images, which loading them will say.
            return False

    def batch(
        self,
        indices: Sequence[Any],
        key: int,
        positions: Sequence[int],
        *,
        allocate: Allocate,
        defer: bool,
        shares: Shares | None = None,
    ) -> list[Any]:
        """An array for each field, large ones in `allocate`'s memory. With `defer`, maybe a Deferred."""
        if not self.stacks:
            raise ValueError("this dataset's samples do not stack: collate the result of samples()")
        first = self.members[0]
        if isinstance(first, TableMember) and len(self.members) == 1 and _are_blocks(indices):
            return first.blocks([self.route.locate(block)[1] for block in indices])

        shares = shares or self.share_out(indices, key, positions)
        if len(shares) == 1:
            return _batch_of(*shares[0], allocate, defer)
        pieces = [_batch_of(member, picks, aligned_empty, defer) for member, picks in shares]
        slots = [picks.slots for _, picks in shares]
        return [merge(field, slots, positions, allocate) for field in zip(*pieces, strict=True)]

    def samples(
        self,
        indices: Sequence[Any],
        key: int,
        positions: Sequence[int],
        shares: Shares | None = None,
    ) -> list[Any]:
        """The samples, in the types that the original dataset gives."""
        samples: list[Any] = [None] * len(indices)
        for member, picks in shares or self.share_out(indices, key, positions):
            for slot, sample in zip(picks.slots, member.samples(picks), strict=True):
                samples[slot] = sample
        return samples

    def share_out(self, indices: Sequence[Any], key: int, positions: Sequence[int]) -> Shares:
        """Each member's part of a batch, with its reads begun. `batch` and `samples` may be given it."""
        if len(indices) != len(positions):
            raise ValueError(f"got {len(indices)} indices but {len(positions)} positions")
        holders, rows = self.route.locate(sampled_rows(indices, len(self)))
        if len(self.members) == 1 or not len(rows):
            return [_started(self.members[0], Picks(rows, key, positions, indices, range(len(rows))))]
        shares, places = [], np.array(positions, np.uint64)
        for holder in np.unique(holders).tolist():
            slots = np.flatnonzero(holders == holder)
            picks = Picks(rows[slots], key, places[slots].tolist(), indices, slots.tolist())
            shares.append(_started(self.members[holder], picks))
        return shares


def _started(member: Member, picks: Picks) -> tuple[Member, Picks]:
    """Every member's reads are in flight before any is waited for."""
    if isinstance(member, ImageMember) and isinstance(member.images, ImageFiles):
        return member, member.images.started(picks)
    return member, picks


def _are_blocks(indices: Sequence[Any]) -> bool:
    """Whether the sampler is itself a batch sampler, which plain arrays allow."""
    return len(indices) > 0 and (
        isinstance(indices[0], list | tuple | range | slice) or getattr(indices[0], "ndim", 0) > 0
    )


def _batch_of(member: Member, picks: Picks, allocate: Allocate, defer: bool) -> list[Any]:
    assert not isinstance(member, WrittenMember)
    return member.batch(picks, allocate, defer)


def _form_of(member: Member) -> tuple[Any, ...]:
    """What must be alike in members whose samples share a batch."""
    nothing = Picks(np.empty(0, np.int64), 0, (), (), ())
    fields = _batch_of(member, nothing, aligned_empty, defer=False)
    return tuple((field.shape, field.dtype) for field in fields)


def merge(
    pieces: Sequence[Any], slots: Sequence[Sequence[int]], positions: Sequence[int], allocate: Allocate
) -> Array | Deferred:
    """One field of a batch, from each member's share of it."""
    first = pieces[0]
    if all(isinstance(piece, Deferred) and _finish_alike(first, piece) for piece in pieces):
        pixels = _scatter([piece.pixels for piece in pieces], slots, allocate)
        deferred: Deferred = first
        return replace(deferred, pixels=pixels, draws=Draws(first.draws.key, positions, first.draws.calls))
    arrays = [piece.finish(aligned_empty) if isinstance(piece, Deferred) else piece for piece in pieces]
    return _scatter(arrays, slots, allocate)


def _finish_alike(one: Deferred, other: Deferred) -> bool:
    return (
        one.tail.steps == other.tail.steps
        and one.pixels.shape[1:] == other.pixels.shape[1:]
        and (one.draws.calls == other.draws.calls or not one.tail.later_steps)
    )


def _scatter(pieces: Sequence[Array], slots: Sequence[Sequence[int]], allocate: Allocate) -> Array:
    first, count = pieces[0], sum(map(len, pieces))
    row_bytes = first[:1].nbytes
    memory = (allocate if count * row_bytes >= SMALL_BYTES else aligned_empty)(count * row_bytes)
    strides = (row_bytes, *first.strides[1:]) if row_bytes else None  # Keeps channels last, if they are.
    merged: Array = np.ndarray((count, *first.shape[1:]), first.dtype, memory, strides=strides)
    for piece, places in zip(pieces, slots, strict=True):
        merged[places] = piece
    return merged
