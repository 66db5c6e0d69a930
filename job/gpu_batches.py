"""A CPU worker's share of a batch that a GPU is to make: it reads, parses and draws, and plans the rest."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from ..protocol.memory import Allocate, aligned_empty
from ..protocol.messages import Report
from ..transforms.deferred import Deferred
from ..transforms.inputs import Arriving, Inputs
from ..transforms.randomness import Draws
from .blame import take_culprit
from .causes import is_samples_fault
from .fused import FusedDataset, Shares, merge
from .generators import global_generators, states_of
from .members import ImageFiles, ImageMember, Picks
from .spec import Job, StageSettings

if TYPE_CHECKING:
    from ..transforms.cuda.images import PendingBatch

_ImageShares = list[tuple[ImageMember, Picks]]


def holds_files(dataset: FusedDataset) -> bool:
    return isinstance(getattr(dataset.members[0], "images", None), ImageFiles)


def plan_batch(gpu: StageSettings, shares: Shares, draws: Draws, allocate: Allocate) -> list[Any] | None:
    """The batch's fields, with its images still to be made. None if the CPU had better make them."""
    from ..transforms.cuda.planning import plan_decoding, plan_decoding_to_pixels

    if not are_alike([member for member, _ in shares]):
        return None
    parts = cast("_ImageShares", shares)
    plan = plan_decoding_to_pixels if gpu.sends_uint8 else plan_decoding
    try:
        images = plan(parts[0][0].pipeline.plan, _inputs_of(parts), draws, allocate)
    except Exception as error:
        # An earlier file may have damage that only decoding shows, and the CPU names the first.
        if is_samples_fault(error) and take_culprit(error):
            return None
        raise
    pending = pending_in([images])
    if pending is None:
        return None
    result_bytes, scratch_bytes = pending.commands.result_bytes, pending.commands.scratch_bytes
    if result_bytes <= gpu.memory_bytes and result_bytes + scratch_bytes > gpu.memory_bytes:
        return None  # Only the scratch memory does not fit, and the CPU gives the same batch without it.
    return [images, *_columns_of(parts, draws.positions, allocate)]


def are_alike(members: Sequence[object]) -> bool:
    """Whether they are all image files with the same steps and decoder, so that one plan serves them all."""
    forms = [
        (one.pipeline.plan.steps, one.images.decoder, one.images.channels)
        for one in members
        if isinstance(one, ImageMember) and isinstance(one.images, ImageFiles)
    ]
    return len(forms) == len(members) and all(form == forms[0] for form in forms[1:])


def pending_in(fields: Sequence[Any]) -> PendingBatch | None:
    from ..transforms.cuda.images import PendingBatch

    images = fields[0].pixels if isinstance(fields[0], Deferred) else fields[0]
    return images if isinstance(images, PendingBatch) else None


def with_gpu_figures(job: Job, report: Report, fields: Sequence[Any] | None) -> Report:
    """The report with what a job on a GPU adds to it. `fields` are those of a fused batch."""
    pending = pending_in(fields) if fields else None
    on_gpu = pending.decoded if pending else 0
    skipped = len(report.bad_samples) if job.on_error == "skip" else 0
    report = replace(report, gpu_decoded=on_gpu, cpu_decoded=max(report.samples - skipped - on_gpu, 0))
    # A lane's next batch goes on from these states itself, and must not repeat the transform's draws.
    if job.gpu is not None and job.gpu.transforms and not job.has_lanes:
        return replace(report, generators=json.dumps(states_of(global_generators())).encode())
    return report


def _inputs_of(shares: _ImageShares) -> Inputs:
    """All the members' images, in the batch's order."""
    each = [member.images.inputs(picks) for member, picks in shares]
    if len(each) == 1:
        return each[0]
    places = {
        slot: (inputs, pick)
        for inputs, (_, picks) in zip(each, shares, strict=True)
        for pick, slot in enumerate(picks.slots)
    }
    reads = [partial(places[slot][0].read, places[slot][1]) for slot in range(len(places))]

    def on_error(error: Exception, slot: int) -> None:
        inputs, pick = places[slot]
        inputs.report(error, pick)

    return replace(each[0], items=Arriving(reads), on_error=on_error)


def _columns_of(shares: _ImageShares, positions: Sequence[int], allocate: Allocate) -> list[Any]:
    if len(shares) == 1:
        member, picks = shares[0]
        return [column.stack(picks.rows, allocate) for column in member.columns]
    pieces = [[column.stack(picks.rows, aligned_empty) for column in one.columns] for one, picks in shares]
    slots = [picks.slots for _, picks in shares]
    return [merge(field, slots, positions, allocate) for field in zip(*pieces, strict=True)]
