"""The reader of a recognised dataset: flat arrays, the plans that its transforms became, and views."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from ...job.batch_maker import LooseFields
from ...job.blame import take_culprit
from ...job.reader import Output, Reader, RowSelection, StageSettings
from ...protocol import messages as m
from ...protocol.memory import Allocate
from ...protocol.messages import Report
from ...sources.storage.byte_source import ByteSource
from ...system.faults import is_samples_fault
from ...transforms.core.deferred import Deferred
from ...transforms.core.drawn import Rewind
from ...transforms.core.randomness import Draws
from .cache import Cache, CachedSource
from .members import ImageFiles, ImageReader, TableReader
from .routes import Route, sampled_rows
from .shares import ImageShares, Shares, are_alike, columns_of, in_batch_order, inputs_of, merge


class _StartedReads(NamedTuple):
    """The reads that a fused dataset has started for one batch."""

    shares: Shares
    cache_hits: int


@dataclass(frozen=True, eq=False)
class FusedDataset(Reader):
    """The reader of a recognised dataset. It routes each sample to the member that holds it."""

    members: tuple[Reader, ...]
    route: Route
    # Whether draws follow each sample's position. If not, they come from the global generators, as they do
    # under torch's loader, and so a batch's samples must be loaded in its order.
    by_position: bool = True

    def __len__(self) -> int:
        return len(self.route)

    @cached_property
    def stacks(self) -> bool:
        if not all(member.stacks for member in self.members) or (self._has_buckets and not self.has_one_plan):
            return False
        try:
            return len(self.members) == 1 or len(set(map(_form_of, self.members))) == 1
        except (TypeError, ValueError):  # A step does not fit its images, which loading them will say.
            return False

    @property
    def field_names(self) -> Sequence[str]:
        return self.members[0].field_names

    @property
    def has_loose_fields(self) -> bool:
        return any(getattr(one, "has_loose_fields", False) for one in self.members)

    @cached_property
    def draws_in_turn(self) -> bool:
        """Whether any fused step draws from the global generators."""
        return any(
            one.pipeline.plan.draws_in_turn
            if isinstance(one, ImageReader)
            else one.draws_in_turn and not self.by_position
            for one in self.members
        )

    @cached_property
    def _has_buckets(self) -> bool:
        return any(isinstance(one, ImageReader) and one.buckets is not None for one in self.members)

    @cached_property
    def has_one_plan(self) -> bool:
        return are_alike(self.members)

    @cached_property
    def sources(self) -> Sequence[ByteSource]:
        return [source for member in self.members for source in member.sources]

    @cached_property
    def _cache(self) -> Cache | None:
        return next((source.cache for source in self.sources if isinstance(source, CachedSource)), None)

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, members=tuple(member.with_sources(wrap) for member in self.members))

    def feed_gpu(self) -> None:
        if self._cache is not None:
            self._cache.may_decode = False  # The GPU decodes faster than the CPU crops and resizes pixels.

    def started(self, selection: RowSelection) -> RowSelection:
        shares = self._shares(selection)
        return replace(selection, reads=_StartedReads(shares, self._cache.take_hits() if self._cache else 0))

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        if not self.stacks:
            raise ValueError("this dataset's samples do not stack: collate the result of samples()")
        first, positions = self.members[0], selection.positions
        if isinstance(first, TableReader) and len(self.members) == 1 and _are_blocks(selection.rows):
            return first.blocks([self.route.locate(block)[1] for block in selection.rows])

        shares = self._shares(selection)
        if output.gpu is not None and first.sources:
            draws = Draws(selection.key, positions)
            if planned := _plan_for_gpu(output.gpu, shares, draws, output.allocate):
                return planned
        if len(shares) == 1:
            return shares[0][0].batch(shares[0][1], output)
        if (self.draws_in_turn or self._has_buckets) and self.has_one_plan:
            parts = cast("ImageShares", shares)
            images = parts[0][0].stack(inputs_of(parts), Draws(parts[0][1].key, positions), output)
            return [images, *columns_of(parts, positions, output.allocate)]
        shares = in_batch_order(shares) if self.draws_in_turn else shares
        pieces = [member.batch(part, Output(defer=output.defer)) for member, part in shares]
        slots = [part.slots for _, part in shares]
        return [merge(field, slots, positions, output.allocate) for field in zip(*pieces, strict=True)]

    def samples(self, selection: RowSelection) -> list[Any]:
        samples: list[Any] = [None] * len(selection)
        shares = self._shares(selection)
        for member, part in shares if self.by_position else in_batch_order(shares):
            for slot, sample in zip(part.slots, member.samples(part), strict=True):
                samples[slot] = sample
        return samples

    def reported(self, report: Report, loaded: Sequence[Any]) -> Report:
        if not self.sources:
            return report
        return m.replace(
            report,
            cache=self._cache.name if self._cache else "",
            cache_hits=min(self._cache.take_hits(), report.samples) if self._cache else 0,
            cacheable=hasattr(os, "memfd_create"),
            gpu_decoded=_decoded_on_gpu(loaded),
        )

    def _shares(self, selection: RowSelection) -> Shares:
        """Each member's share of a batch. All their reads are in flight before any is waited for."""
        started: _StartedReads | None = selection.reads
        if started is not None:
            if self._cache is not None:
                self._cache.add_hits(started.cache_hits)
            return started.shares
        indices, positions = selection.rows, selection.positions
        if len(indices) != len(positions):
            raise ValueError(f"got {len(indices)} indices but {len(positions)} positions")
        holders, rows = self.route.locate(sampled_rows(indices, len(self)))
        key = selection.key if self.by_position else None
        if len(self.members) == 1 or not len(rows):
            only = self.members[0]
            return [(only, only.started(RowSelection(rows, key, positions, indices, selection.slots)))]
        shares, all_positions = [], np.array(positions, np.uint64)
        for holder in np.unique(holders).tolist():
            member, slots = self.members[holder], np.flatnonzero(holders == holder)
            part = RowSelection(rows[slots], key, all_positions[slots].tolist(), indices, slots.tolist())
            shares.append((member, member.started(part)))
        return shares


def _are_blocks(indices: Sequence[Any]) -> bool:
    """Whether the sampler is itself a batch sampler, which plain arrays allow."""
    return len(indices) > 0 and (
        isinstance(indices[0], list | tuple | range | slice) or getattr(indices[0], "ndim", 0) > 0
    )


def _form_of(member: Reader) -> tuple[Any, ...]:
    """The shapes and dtypes of a member's fields, which must match for members to share a batch."""
    fields = member.batch(RowSelection.whole(np.empty(0, np.int64), 0, ()), Output())
    return *member.field_names, *map(_form_of_field, fields)


def _form_of_field(field: Any) -> Any:
    if isinstance(field, LooseFields):
        return field.key
    return list if isinstance(field, list) else (field.shape, field.dtype)


def _plan_for_gpu(gpu: StageSettings, shares: Shares, draws: Draws, allocate: Allocate) -> list[Any] | None:
    """The batch's fields, with its images planned for a GPU. None if the CPU had better make them."""
    parts = cast("ImageShares", shares)
    if not are_alike([member for member, _ in parts]) or not isinstance(parts[0][0].images, ImageFiles):
        return None
    rewind = Rewind() if parts[0][0].pipeline.plan.draws_in_turn else None
    fields = _plan_batch(gpu, parts, draws, allocate)
    if fields is None and rewind:  # The CPU is to make the same draws.
        rewind()
    return fields


def _plan_batch(gpu: StageSettings, parts: ImageShares, draws: Draws, allocate: Allocate) -> list[Any] | None:
    from ...transforms.backends.cuda.images import PendingBatch
    from ...transforms.backends.cuda.planning import plan_decoding, plan_decoding_to_pixels

    plan = plan_decoding_to_pixels if gpu.sends_uint8 else plan_decoding
    try:
        inputs = inputs_of(parts)
        images = plan(parts[0][0].plan_for(inputs), inputs, draws, allocate)
    except Exception as error:
        # An earlier file may have damage that only decoding shows, and the CPU names the first.
        if is_samples_fault(error) and take_culprit(error):
            return None
        raise
    pending = images.pixels if isinstance(images, Deferred) else images
    if not isinstance(pending, PendingBatch):
        return None
    result_bytes, scratch_bytes = pending.commands.result_bytes, pending.commands.scratch_bytes
    if result_bytes <= gpu.memory_bytes and result_bytes + scratch_bytes > gpu.memory_bytes:
        return None  # Only the scratch memory does not fit, and the CPU gives the same batch without it.
    return [images, *columns_of(parts, draws.positions, allocate)]


def _decoded_on_gpu(fields: Sequence[Any]) -> int:
    """How many of a fused batch's images are left for a GPU to decode."""
    images = fields[0].pixels if fields and isinstance(fields[0], Deferred) else next(iter(fields), None)
    return getattr(images, "decoded", 0)
