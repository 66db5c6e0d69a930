"""One epoch as this rank's requests, and the record of which of them have been yielded."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...job.spec import BatchRequest
from ...samplers.mix_epoch import Told
from ...samplers.sampling import STREAM
from ...state.generators import States
from ...state.own_state import OwnStates
from ...streams.checkpoints import WorkerCheckpoint
from ...streams.draws import TrainersDraws
from ..stats import Meter
from ..traces import TraceLog
from .assignment import Assignment
from .checkpoint import Checkpoint, LoaderIdentity, Progress
from .sampler_cursor import GlobalBatch, SamplerCursor, as_list
from .sampler_state import SamplerState


class Seeds(NamedTuple):
    """The numbers that all of an epoch's random draws come from."""

    base_seed: int  # As in torch, stateful worker k is seeded with this plus k.
    key: int  # Each batch's seed, and each step's draws, are derived from this and a position.
    shared_seed: int | None = None  # For the shufflers in every copy of an IterDataPipe.


class Position(NamedTuple):
    """The epoch's progress and the workers' checkpoints, after one batch."""

    progress: Progress
    worker_checkpoints: tuple[WorkerCheckpoint, ...]


@dataclass
class EpochProgress:
    """What a loader keeps of an epoch. It holds no worker, so dropping the iterator still ends the work."""

    identity: LoaderIdentity
    number: int
    seeds: Seeds
    origin: SamplerState | SamplerCursor  # The starting state, or the cursor until its first pull.
    latest: Position
    previous: Position  # One batch earlier.
    to_restore: Set[int]  # Shared with the `Assignment`, which keeps it up to date.
    sampler_states: OwnStates  # Holds the error if the sampler's own state could not be taken.
    stream_draws: TrainersDraws | None = None  # Set if a stream uses the trainer's generators.
    finished: bool = False

    def checkpoint(self, *, one_behind: bool) -> Checkpoint:
        progress, workers = self.previous if one_behind else self.latest
        origin = self.origin.settled_origin() if isinstance(self.origin, SamplerCursor) else self.origin
        draws = self.stream_draws
        generators = {} if draws is None or one_behind or not progress.batches else draws.now()
        if draws is not None and not progress.batches:  # The stream will be opened again.
            origin = replace(origin, generators=origin.generators | draws.at_start)
        return Checkpoint(self.identity, self.number, origin, *self.seeds, progress, workers, generators)


@dataclass
class LatestEpoch:
    """The epoch that last started or yielded a batch, which `state_dict()` and `stats()` describe."""

    record: EpochProgress | None = None
    meter: Meter | None = None
    traces: TraceLog = field(default_factory=TraceLog)


class Epoch:
    """Turns the sampler's global batches into this rank's requests, and records each yield."""

    def __init__(
        self,
        identity: LoaderIdentity,
        number: int,
        seeds: Seeds,
        cursor: SamplerCursor,
        assignment: Assignment,
        meter: Meter,
        latest: LatestEpoch,
    ) -> None:
        self.number = number
        self.base_seed, self.key, self.shared_seed = seeds
        self.seeded = identity.seed is not None  # Then users' code draws from `key`, in process too.
        self.cursor = cursor
        self.assignment = assignment
        self.meter = meter
        self.on_yield: Callable[[int], None] | None = None  # Called with the number of batches yielded.
        self.mix_epoch: int | None = None  # This and the next are copied into each request.
        self.stream_mixes: dict[tuple[str, int], Told | None] | None = None
        self.to_discard = 0  # Batches yielded before a resume, which must be loaded again to be skipped.
        start = Position(Progress(), tuple(assignment.checkpoints))
        self.record = EpochProgress(
            identity, number, seeds, cursor, start, start, assignment.to_restore, cursor.sampler_states
        )
        self.generators_at_checkpoint: States = {}  # For an unseeded stream in the trainer's process.
        self._latest = latest
        self._overtaken: deque[GlobalBatch] = deque()  # Left over from before a resume. They come first.
        self._outstanding: dict[int, GlobalBatch] = {}  # By `id(request)`, as padding repeats positions.
        self._taken: GlobalBatch | None = None

    def resume(self, checkpoint: Checkpoint, *, trust_state: bool) -> None:
        self.generators_at_checkpoint = checkpoint.generators
        progress = checkpoint.progress
        if progress is not None:
            self._overtaken.extend(
                self.cursor.seek(progress, trust_state=trust_state, is_old=checkpoint.from_version_1)
            )
            if self.cursor.sampling.kind == STREAM and not checkpoint.worker_checkpoints:
                self.to_discard = progress.batches
            else:
                self.record.latest = self.record.previous = Position(progress, checkpoint.worker_checkpoints)
        progress = progress or Progress()
        self.assignment.resume(progress.queue, progress.retired)

    def announce(self) -> None:
        self._latest.record, self._latest.meter = self.record, self.meter

    def next_request(self) -> BatchRequest | None:
        while batch := self._overtaken.popleft() if self._overtaken else self.cursor.next_batch():
            if request := self._request_for(batch):
                self._outstanding[id(request)] = batch
                self.record.origin = self.cursor.origin
                return request
        return None

    def _request_for(self, batch: GlobalBatch) -> BatchRequest | None:
        """This rank's share of a global batch, or None if it has no share."""
        sampling, position, indices = self.cursor.sampling, batch.start, batch.indices
        if sampling.ranks is not None and sampling.ranks.world_size > 1:
            whole = as_list(indices)
            if whole is None:
                raise TypeError(f"rank and world_size need batches of indices to divide, not {indices!r}")
            share = sampling.ranks.share(len(whole), equal=sampling.per_rank)
            if not share:
                return None
            position, indices = position + share.start, [whole[at % len(whole)] for at in share]
        indices = indices if sampling.batched else indices[0]
        return BatchRequest(
            self.number,
            self.base_seed,
            self.key,
            position,
            indices,
            batch.spares,
            shared_seed=self.shared_seed,
            traced=self.meter.count_request(),
            mix_epoch=self.mix_epoch,
            stream_mixes=self.stream_mixes,
        )

    def take(self, request: BatchRequest) -> None:
        """Note that the request was answered. After an error, only a later batch moves the position."""
        self._taken = self._outstanding.pop(id(request))

    def count_yield(self) -> None:
        """Move the position past the answer that was taken last, which is being yielded."""
        assert self._taken is not None
        record, batch, assignment = self.record, self._taken, self.assignment
        last = record.latest.progress
        position, checksum = (
            (batch.end, batch.checksum) if batch.end > last.position else (last.position, last.checksum)
        )
        overtaken: tuple[int, ...] = ()
        snapshot = batch.snapshot
        if (self._outstanding or self._overtaken) and (left := self._left_before(position)):
            overtaken = tuple(each.start for each in left)
            snapshot = min([batch, *left], key=lambda each: each.start).snapshot
        progress = Progress(
            last.batches + 1,
            position,
            overtaken,
            checksum,
            snapshot,
            self.cursor.sizes,
            assignment.upcoming,
            assignment.retired,
        )
        record.previous, record.latest = record.latest, Position(progress, tuple(assignment.checkpoints))
        self.announce()
        if self.on_yield is not None:
            self.on_yield(progress.batches)

    def _left_before(self, position: int) -> list[GlobalBatch]:
        if self.cursor.sampling.kind == STREAM:  # A stream's requests are all alike.
            return []
        waiting = itertools.chain(self._outstanding.values(), self._overtaken)
        return list(itertools.takewhile(lambda each: each.start < position, waiting))

    def finish(self) -> None:
        if not self.record.finished:
            self.record.finished = True
            self.record.origin = self.cursor.origin
            self.record.latest = Position(self.record.latest.progress, tuple(self.assignment.checkpoints))
