"""The value of `state_dict()`. docs/formats.md describes it, and every release must open every version."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import msgspec

from ...job.seeding import derive
from ...samplers.sampling import RANGE, STREAM
from ...state.generators import States
from ...streams.checkpoints import ATTRIBUTES, Pass, WorkerCheckpoint
from .sampler_state import SamplerState

FORMAT = "feedline-checkpoint"
VERSION = 2

# The stored keys and their types. All but "mix" are required, so that damage is noticed.
_SAMPLERS = {"told": int | None, "epochs": dict, "states": dict, "generators": dict, "rollover": list}
_PROGRESS = {
    **dict.fromkeys(("batches", "position"), int),
    **dict.fromkeys(("overtaken", "queue", "retired"), tuple[int, ...]),
    "checksum": int | None,
    "sampler": tuple[int, int, dict[str, Any]] | None,
    "batch_sizes": tuple[tuple[int, int], ...],
}
_VERSION_1 = {
    **dict.fromkeys(("seed", "dataset_length", "workers", "base_seed", "key", "shared_seed"), int | None),
    "order": str,
    "shard": tuple[int, int] | None,
    "epoch": int,
    "samplers": _SAMPLERS,
    "progress": _PROGRESS,
    "lanes": tuple[WorkerCheckpoint, ...],  # The stored name of `Checkpoint.worker_checkpoints`.
}
_SINCE_VERSION_2 = {
    "generators": dict,
    "dataset_state": Any,
    "inexact": str | None,
    "unordered_rank": tuple[int, int] | None,
}
_MIX = {"mix": tuple[int, int | None]}  # It is left out while it has its default value.


class SamplerSnapshot(NamedTuple):
    """A sampler's own `state_dict()`, and the position in the epoch at which it was taken."""

    position: int
    checksum: int
    states: dict[str, Any]


class Progress(NamedTuple):
    """How much of an epoch has been yielded. Positions count samples in the global order."""

    batches: int = 0
    position: int = 0  # The end of the furthest batch.
    overtaken: tuple[int, ...] = ()  # The starts of earlier batches that have not been yielded.
    checksum: int | None = 0  # Of the indices up to `position`. None if they are another rank's.
    sampler: SamplerSnapshot | None = None
    batch_sizes: tuple[tuple[int, int], ...] = ()
    queue: tuple[int, ...] = ()  # The workers that the following batches were assigned to.
    retired: tuple[int, ...] = ()  # The workers that get no more turns.


@dataclass(frozen=True)
class LoaderIdentity:
    """What a loader must share with the one whose checkpoint it loads."""

    seed: int | None
    dataset_length: int | None
    order: str
    workers: int | None  # The number of stateful workers, or 0 for a stream in process.
    shard: tuple[int, int] | None  # The process's rank and world size, unless the loader has `rank`.


@dataclass(frozen=True)
class Checkpoint:
    """A loader's position, with everything that is needed to go on from there."""

    identity: LoaderIdentity
    epoch: int  # The one under way or, if there is no progress, the next.
    samplers: SamplerState  # As that epoch began.
    base_seed: int | None = None
    key: int | None = None
    shared_seed: int | None = None
    progress: Progress | None = None
    worker_checkpoints: tuple[WorkerCheckpoint, ...] = ()
    generators: States = field(default_factory=dict)  # The trainer's, if a stream draws from them.
    dataset_state: Any = None  # The state of the trainer's copy of a stream, before any reading.
    inexact: str | None = None  # Why this may not be the position that training has reached.
    unordered_rank: tuple[int, int] | None = None  # With in_order=False, the only rank that it suits.
    mix: tuple[int, int | None] = (0, None)  # The lead and the key of a `MixPlace`.
    from_version_1: bool = False  # Not stored.

    def to_dict(self) -> dict[str, Any]:
        state = {
            "format": FORMAT,
            "version": VERSION,
            **vars(self.identity),
            **{name: getattr(self, name) for name in ("epoch", "base_seed", "key", "shared_seed")},
            "lanes": self.worker_checkpoints,
            **{name: getattr(self, name) for name in _SINCE_VERSION_2},
            "samplers": vars(self.samplers),
            "progress": self.progress and self.progress._asdict(),
            **({"mix": self.mix} if self.mix != (0, None) else {}),
        }
        copy: dict[str, Any] = json.loads(json.dumps(state))
        return copy

    @classmethod
    def from_dict(cls, state: Any, *, match_torch: bool) -> Checkpoint:
        """Check and read a stored checkpoint. Unknown keys are ignored, as Accelerate adds one."""
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError(f"this {type(state).__name__} is not from a Feedline loader's state_dict()")
        version = state.get("version")
        if version not in (1, VERSION):
            raise ValueError(
                f"the checkpoint has version {version!r}, and this release of Feedline opens "
                f"only versions up to {VERSION}: upgrade it"
            )
        read = _read(state, _VERSION_1 if version == 1 else _VERSION_1 | _SINCE_VERSION_2, "state")
        read |= _read(state, _MIX, "state") if "mix" in state else {}
        field_count = 8 if version == 1 else len(WorkerCheckpoint._fields)
        if any(len(each) != field_count for each in state["lanes"]):
            raise _damaged("state['lanes']")
        identity = LoaderIdentity(**{each.name: read.pop(each.name) for each in fields(LoaderIdentity)})
        read["samplers"], read["worker_checkpoints"] = SamplerState(**read["samplers"]), read.pop("lanes")
        if progress := read["progress"]:
            snapshot = progress["sampler"]
            read["progress"] = Progress(**progress | {"sampler": snapshot and SamplerSnapshot(*snapshot)})
        checkpoint = cls(identity, **read)
        checkpoint._check_consistent()
        return checkpoint._upgraded(match_torch) if version == 1 else checkpoint

    def _upgraded(self, match_torch: bool) -> Checkpoint:
        """Fill in what version 1 leaves out of a stream's worker checkpoints, which had eight fields."""
        is_unseeded = self.identity.seed is None
        draws_in_trainer = is_unseeded and self.identity.workers == 0

        def upgraded(saved: WorkerCheckpoint) -> WorkerCheckpoint:
            if self.identity.order != STREAM or not (saved.tasks_since or saved.earlier):
                return saved
            if draws_in_trainer:
                whole = saved.from_start._replace(generators=self.samplers.generators)
                saved = saved._replace(earlier=(*saved.earlier[:-1], whole)) if saved.earlier else whole
            about = Pass(by_position=is_unseeded and not match_torch)
            return saved._replace(about=about, from_version_1=True)

        checkpoints = tuple(map(upgraded, self.worker_checkpoints))
        return replace(self, worker_checkpoints=checkpoints, from_version_1=True)

    def state_error(self) -> str | None:
        """Why a stream's own state could not be saved, if so."""
        errors = (each.about.state_error for each in self.worker_checkpoints if each.about)
        return next(filter(None, errors), None)

    def _check_consistent(self) -> None:
        workers, progress = self.identity.workers, self.progress
        worker_ids = range(0 if workers is None else max(workers, 1))
        if self.worker_checkpoints and len(self.worker_checkpoints) != len(worker_ids):
            raise _damaged("state['lanes']")
        if progress and (
            None in (self.base_seed, self.key)
            or min(progress.batches, progress.position, *(size - 1 for _, size in progress.batch_sizes)) < 0
            or not all(worker_id in worker_ids for worker_id in (*progress.queue, *progress.retired))
        ):
            raise _damaged("state['progress']")

    def why_incompatible(
        self, own: LoaderIdentity, batch_size: int | None, *, is_sharded: bool
    ) -> str | None:
        """Why a loader with the identity `own` cannot go on from here, if so."""
        saved, progress = self.identity, self.progress
        if saved.seed != own.seed:
            return f"it was made with seed={saved.seed}, and this loader has seed={own.seed}"
        if saved.dataset_length != own.dataset_length and STREAM not in (saved.order, own.order):
            return f"its dataset's length was {saved.dataset_length}, and this one's is {own.dataset_length}"
        if saved.order != own.order:
            return f"its order came from {saved.order}, and this loader's comes from {own.order}"
        if progress is None or not progress.position:
            return None
        if saved.workers != own.workers and own.order == STREAM:
            return (
                f"it was made in mid-epoch with num_workers={saved.workers}, and this loader has "
                f"num_workers={own.workers}. The batches of a stream depend on that"
            )
        if own.order == STREAM and (sizes := progress.batch_sizes) and sizes[-1][1] != batch_size:
            return f"its stream was read in batches of {sizes[-1][1]}, and this loader's are of {batch_size}"
        depends_on_ranks = is_sharded or own.order == STREAM
        if depends_on_ranks and saved.shard and own.shard and saved.shard[1] != own.shard[1]:
            return (
                f"it was made in mid-epoch on {saved.shard[1]} ranks, and there are now {own.shard[1]}. "
                "Only a loader with seed, rank and world_size can change their number there"
            )
        return None

    def why_risky(self, own: LoaderIdentity, rank: tuple[int, int] | None, *, is_sharded: bool) -> str | None:
        """Why that loader might repeat or miss samples without any check noticing, if so."""
        saved, in_mid_epoch = self.identity, bool(self.progress and self.progress.position)
        if self.inexact:
            return self.inexact
        if in_mid_epoch and self.unordered_rank not in (None, rank):
            return f"with in_order=False it holds only for the rank and world size {self.unordered_rank}"
        if self._belongs_to_another_rank(own):
            has_own_generator = any("." in name for name in self.samplers.generators)
            is_repeatable = own.seed is not None or (
                own.order != STREAM and (is_sharded or own.order.startswith(RANGE) or has_own_generator)
            )
            if self._carries_states() or (in_mid_epoch and not is_repeatable):
                lacking = "stream state" if self._carries_states() else "random draws, as there is no seed"
                return (
                    f"it is rank {saved.shard and saved.shard[0]}'s, and does not hold this rank's "
                    f"{lacking}. Save and load one state for each rank, or give ranks that read the same "
                    "stream the same stream_shard"
                )
        elif self._carries_states() and not in_mid_epoch and saved.workers != own.workers:
            return (
                f"it holds what each copy of the stream keeps from one epoch to the next, for "
                f"num_workers={saved.workers}, and this loader has num_workers={own.workers}"
            )
        return None

    def _belongs_to_another_rank(self, own: LoaderIdentity) -> bool:
        return bool(self.identity.shard and own.shard and self.identity.shard[0] != own.shard[0])

    def _carries_states(self) -> bool:
        """Whether an earlier epoch has changed the state of any copy of the stream."""
        starts = [each.from_start for each in self.worker_checkpoints if not each.from_start.items]
        return any(start.last_pass or ATTRIBUTES in (start.states or ()) for start in starts)

    def moved_to(self, epoch: int, *, keeps_copies: bool) -> Checkpoint:
        """The start of another epoch. With `keeps_copies`, workers keep their streams' states."""
        if self.progress is None:
            return replace(self, epoch=epoch)
        kept = self.worker_checkpoints if keeps_copies else ()
        carried = tuple(each.next_pass()._replace(generators=None) for each in kept)
        samplers = replace(self.samplers, generators={})
        return Checkpoint(
            self.identity,
            epoch,
            samplers,
            worker_checkpoints=carried,
            dataset_state=self.dataset_state,
            mix=self.mix,
        )

    def adapted_to(self, own: LoaderIdentity, *, is_sharded: bool) -> Checkpoint:
        """This checkpoint for another rank or worker count. Lightning gives all ranks that of rank 0."""
        saved, progress = self.identity, self.progress
        if saved.workers != own.workers:
            progress = progress and progress._replace(queue=(), retired=())
        if own.shard is None or not self._belongs_to_another_rank(own):
            if saved.workers == own.workers:
                return replace(self, identity=own)
            base_seed = self.base_seed
            if base_seed is not None and self.worker_checkpoints and own.order != STREAM:
                # Workers that were seeded as the old ones were would repeat those workers' draws.
                base_seed = derive(base_seed, self.epoch, progress.position if progress else 0)
            return replace(self, identity=own, base_seed=base_seed, progress=progress, worker_checkpoints=())
        if progress is not None:
            progress = progress._replace(checksum=None, sampler=None, retired=())
            if own.order == STREAM:
                progress = Progress(progress.batches)
        base_seed, key = (
            None if seed is None else derive(seed, own.shard[0]) for seed in (self.base_seed, self.key)
        )
        # Sharding samplers need the same generators on every rank. Others would repeat rank 0's order.
        generators = self.samplers.generators if is_sharded else {}
        samplers = replace(self.samplers, states={}, generators=generators)
        mix = self.mix[0], None
        return Checkpoint(own, self.epoch, samplers, base_seed, key, self.shared_seed, progress, mix=mix)


def _read(stored: Any, types: Mapping[str, Any], path: str) -> dict[str, Any]:
    read = {}
    for key, kind in sorted(types.items()):
        try:
            if not isinstance(kind, dict):
                read[key] = msgspec.convert(json.loads(json.dumps(stored[key])), kind)
            elif kind is _PROGRESS and stored[key] is None:
                read[key] = None
            else:
                read[key] = _read(stored[key], kind, f"{path}[{key!r}]")
        except (KeyError, TypeError, msgspec.ValidationError):
            raise _damaged(f"{path}[{key!r}]") from None
    return read


def _damaged(path: str) -> ValueError:
    return ValueError(f"the checkpoint is damaged: {path} is missing or wrong")
