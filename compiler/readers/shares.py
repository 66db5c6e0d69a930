"""Puts a batch together from its shares, which are the samples of it that each member holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...job.batch_maker import LooseFields
from ...job.reader import Reader, RowSelection
from ...protocol.codec import SMALL_BYTES
from ...protocol.memory import aligned_empty
from ...transforms.core.deferred import Deferred
from ...transforms.core.plan import Allocate
from ...transforms.core.program import Array
from ...transforms.core.randomness import Draws
from ...transforms.decode.inputs import Arriving, Gathered, Inputs
from .members import ImageReader

Shares = list[tuple[Reader, RowSelection]]
ImageShares = list[tuple[ImageReader, RowSelection]]


def in_batch_order(shares: Shares) -> Shares:
    """The shares cut into runs of neighbouring samples, so that loading them in turn follows the batch."""
    runs = []
    for member, selection in shares:
        starts = [0, *(np.flatnonzero(np.diff(selection.slots) > 1) + 1).tolist()]
        runs += [
            (member, selection.part(slice(*ends))) for ends in zip(starts, [*starts[1:], None], strict=True)
        ]
    return sorted(runs, key=lambda run: run[1].slots[0]) if len(shares) > 1 else shares


def are_alike(members: Sequence[object]) -> bool:
    """Whether they all hold images of one kind with the same steps, so that one plan serves them all."""
    forms = [
        (one.pipeline.plan.steps, getattr(one.images, "decoder", None), one.images.channels, one.images.size)
        for one in members
        if isinstance(one, ImageReader)
    ]
    return len(forms) == len(members) and all(form == forms[0] for form in forms[1:])


def inputs_of(shares: ImageShares) -> Inputs:
    """All the images of members that are alike, in the batch's order."""
    each = [member.images.inputs(selection) for member, selection in shares]
    if len(each) == 1:
        return each[0]
    origins = {
        slot: (inputs, at)
        for inputs, (_, selection) in zip(each, shares, strict=True)
        for at, slot in enumerate(selection.slots)
    }

    def on_error(error: Exception, slot: int) -> None:
        inputs, at = origins[slot]
        inputs.report(error, at)

    if arrays := [one.items.images[one.items.rows] for one in each if isinstance(one.items, Gathered)]:
        gathered = _scatter(arrays, [selection.slots for _, selection in shares], aligned_empty)
        return replace(each[0], items=gathered, on_error=on_error)
    reads = [partial(origins[slot][0].read, origins[slot][1]) for slot in range(len(origins))]
    return replace(each[0], items=Arriving(reads), on_error=on_error)


def columns_of(shares: ImageShares, positions: Sequence[int], allocate: Allocate) -> list[Any]:
    """The batch's fields after its images."""
    if len(shares) == 1:
        member, selection = shares[0]
        return member.others(selection, allocate)
    pieces = [member.others(selection, aligned_empty) for member, selection in shares]
    slots = [selection.slots for _, selection in shares]
    return [merge(field, slots, positions, allocate) for field in zip(*pieces, strict=True)]


def merge(
    pieces: Sequence[Any], slots: Sequence[Sequence[int]], positions: Sequence[int], allocate: Allocate
) -> Array | Deferred | LooseFields | list[Any]:
    """One field of a batch, from each member's share of it."""
    first = pieces[0]
    if isinstance(first, LooseFields):
        return replace(first, samples=_in_slots([piece.samples for piece in pieces], slots))
    if isinstance(first, list):
        return _in_slots(pieces, slots)
    if all(isinstance(piece, Deferred) and _finish_alike(first, piece) for piece in pieces):
        pixels = _scatter([piece.pixels for piece in pieces], slots, allocate)
        deferred: Deferred = first
        order = np.argsort(np.concatenate(slots)).tolist()
        by_step = zip(*(piece.draws.recorded for piece in pieces), strict=True)
        joined = [[value for values in parts for value in values] for parts in by_step]
        recorded: list[Sequence[Any]] = [[values[row] for row in order] for values in joined]
        draws = Draws(first.draws.key, positions, first.draws.calls, recorded)
        return replace(deferred, pixels=pixels, draws=draws)
    arrays = [piece.finish(aligned_empty) if isinstance(piece, Deferred) else piece for piece in pieces]
    return _scatter(arrays, slots, allocate)


def _in_slots(pieces: Sequence[list[Any]], slots: Sequence[Sequence[int]]) -> list[Any]:
    values = [value for piece in pieces for value in piece]
    return [values[at] for at in np.argsort(np.concatenate(slots)).tolist()]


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
    for piece, its_slots in zip(pieces, slots, strict=True):
        merged[its_slots] = piece
    return merged
