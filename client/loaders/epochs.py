"""The sequence of a loader's epochs, and its checkpoints."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...job import registry
from ...job.seeding import derive
from ...samplers.bucket_sampler import BucketSampler
from ...samplers.mix_epoch import NEVER_SET, last_told, leaves_samples_out, plan_mixes
from ...samplers.ranks import launched_as, shard_of
from ...samplers.sampling import SAMPLER, SHUFFLE, STREAM, Sampling, shuffles_freely
from ...samplers.shuffles import EpochShuffle, MixPlace, Shuffle
from ...state.generators import States, global_generators, states_of
from ...streams.checkpoints import WorkerCheckpoint
from ...streams.origin import StreamOrigin
from ..ordering.assignment import AnyWorker, Assignment, StatefulWorkers
from ..ordering.bucket_cursor import cursor_class
from ..ordering.checkpoint import FORMAT, Checkpoint, LoaderIdentity
from ..ordering.epoch import Epoch, LatestEpoch, Seeds
from ..ordering.sampler_cursor import Keys
from ..ordering.sampler_state import SamplerParts, nested_samplers, tell_epoch
from ..stats import Meter
from .front_end import FrontEnd
from .options import integer

_AFRESH = "the loader begins an epoch afresh, as its state does not fit"
_OR_TRUST = "trust_state=True goes on anyway, and may repeat or miss samples"
_STUCK_MIX = (
    "the BucketSampler has the sizes of only one epoch of a Mix, so the Mix cannot move on, and some of its "
    "samples would never come. Give the sampler mix.lengths, mix.durations or mix.image_sizes itself, or "
    "call mix.set_epoch(n) and make a new sampler for each epoch. To repeat one epoch, call that once"
)


class Epochs:
    """Numbers one loader's epochs, begins each, and saves and restores the position in them."""

    def __init__(self) -> None:
        self.next_number = 0
        self.checkpoint: Checkpoint | None = None  # One that was loaded, until an epoch has started from it.
        self.latest = LatestEpoch()
        self.postpones_errors = False  # If set, `state_dict` stores its error and does not raise it.
        self.mix_place = MixPlace()
        self._named_order: str | None = None  # A loaded checkpoint's, which later epochs keep to.
        self._told_epoch: int | None = None
        self._globals_at_load: States = {}  # The generators that differed from a loaded checkpoint's.
        self._stream_origin: StreamOrigin | None = None  # Set before this process reads the stream.

    def set_epoch(self, front: FrontEnd, epoch: int) -> None:
        self.next_number = self._told_epoch = integer("epoch", epoch)
        if (record := self.latest.record) is not None:
            self.latest.record = replace(record, finished=True)
        if (loaded := self.checkpoint) is None or loaded.epoch != self.next_number:
            self.checkpoint = loaded and loaded.moved_to(self.next_number, keeps_copies=front.keeps_copies)
            self.mix_place.overrule(front.job().dataset, 0)
        tell_epoch((*front.samplers(), front.job().dataset), epoch)

    def state_dict(self, front: FrontEnd) -> dict[str, Any]:
        checkpoint, error = self._checkpoint_now(front)
        if self.checkpoint is None:
            is_read_here = checkpoint.identity.workers == 0
            origin = (self._stream_origin if is_read_here else None) or StreamOrigin.of(front.job())
            checkpoint, error = replace(checkpoint, dataset_state=origin.state), error or origin.error
        checkpoint = replace(checkpoint, mix=(self.mix_place.lead, self.mix_place.key))
        error = error or checkpoint.state_error()
        if error and not self.postpones_errors:
            raise TypeError(error)
        return (replace(checkpoint, inexact=error) if error else checkpoint).to_dict()

    def _checkpoint_now(self, front: FrontEnd) -> tuple[Checkpoint, str | None]:
        """The current position, and the error if the sampler's own state could not be taken."""
        loaded, record = self.checkpoint, self.latest.record
        if loaded is not None and loaded.progress is not None:
            return loaded, None
        if loaded is None and record is not None and not record.finished:
            consumed = registry.libraries().consumed_by_lightning()
            if not (consumed.whole_epoch and record.latest.progress.batches):
                checkpoint = record.checkpoint(one_behind=consumed.all_but_one)
                rank = _rank_of(front, record.identity)
                if rank is not None and rank[1] > 1 and not front.in_order:
                    checkpoint = replace(checkpoint, unordered_rank=rank)
                return replace(checkpoint, inexact=consumed.inexact), record.sampler_states.error
        sampling = front.sampling()
        parts = self._sampler_parts(front, sampling)
        generators = parts.generator_states(with_globals=True)
        if sampling.kind != STREAM:
            self.mix_place.follow(front.job().dataset, self.next_number)
        if loaded is not None:  # Its samplers are restored, and may have been told an epoch since.
            now = parts.state(generators | self._generators_to_borrow(loaded))
            return replace(loaded, samplers=replace(now, states=loaded.samplers.states)), None
        identity = _identity_of(front, sampling, _shuffle_of(front, sampling, self._named_order))
        kept_seed = front.kept_seed
        samplers, carried = parts.state(generators), self._carried_checkpoints(identity, kept_seed)
        checkpoint = Checkpoint(identity, self.next_number, samplers, kept_seed, worker_checkpoints=carried)
        return checkpoint, parts.own_states.error

    def load_state(
        self, front: FrontEnd, state_dict: Any, *, by_lightning: bool, to_next_epoch: bool = False
    ) -> None:
        """Check a checkpoint, and make the next epoch start from it.

        Lightning loads one unasked, even to use a model's weights on other data. So under Lightning, a
        checkpoint that does not fit is ignored if it was taken between epochs.
        """
        trust_state = front.options.trust_state
        way_out = f". {_OR_TRUST}" if by_lightning else ""
        try:
            checkpoint = Checkpoint.from_dict(state_dict, match_torch=front.options.match_torch)
        except ValueError as error:
            if not (by_lightning and trust_state):
                raise ValueError(f"{error}{way_out}") from None
            warnings.warn(f"{_AFRESH}: {error}", stacklevel=3)
            return
        if to_next_epoch:
            number = checkpoint.epoch + (checkpoint.progress is not None)
            checkpoint = checkpoint.moved_to(number, keeps_copies=front.keeps_copies)
        sampling = front.sampling()
        identity = _identity_of(front, sampling, _shuffle_of(front, sampling, checkpoint.identity.order))
        is_sharded = shard_of(nested_samplers(sampling.source).values()) is not None
        mismatch = checkpoint.why_incompatible(identity, sampling.global_size(), is_sharded=is_sharded)
        if mismatch is None:
            rank = _rank_of(front, identity)
            if not trust_state and (risk := checkpoint.why_risky(identity, rank, is_sharded=is_sharded)):
                raise ValueError(f"this loader cannot go on from that checkpoint: {risk}. {_OR_TRUST}")
            checkpoint = checkpoint.adapted_to(identity, is_sharded=is_sharded)
            self._stream_origin = StreamOrigin(checkpoint.dataset_state)
            self._stream_origin.restore(front.job())
            self._sampler_parts(front, sampling).restore(checkpoint.samplers)
            self._told_epoch, self._named_order = checkpoint.samplers.told, identity.order
            lead, self.mix_place.key = checkpoint.mix
            self.mix_place.overrule(front.job().dataset, lead)
            saved, now = checkpoint.samplers.generators, states_of(global_generators())
            self._globals_at_load = {name: state for name, state in now.items() if state != saved.get(name)}
        elif by_lightning and (trust_state or checkpoint.progress is None):
            warnings.warn(f"{_AFRESH}: {mismatch}", stacklevel=3)
        else:
            raise ValueError(f"this loader cannot go on from that checkpoint: {mismatch}{way_out}")
        front.drop_kept_work()
        self.checkpoint = None if mismatch else checkpoint
        self.next_number, self.latest.record = checkpoint.epoch, None

    def load_what_lightning_left(self, front: FrontEnd) -> None:
        """Load a state that Lightning saved and did not restore. Lightning then begins the next epoch."""
        state = registry.libraries().state_left_by_lightning(front.loader)
        if isinstance(state, Mapping) and state.get("format") == FORMAT:
            self.load_state(front, state, by_lightning=True, to_next_epoch=True)

    def begin(self, front: FrontEnd, kept_seed: int | None = None) -> Epoch:
        """The next epoch. Call `note_started` once it has an iterator."""
        loaded, seed, sampling = self.checkpoint, front.options.seed, front.sampling()
        number = self.next_number if loaded is None else loaded.epoch
        self.next_number = number + 1
        shuffle = _shuffle_of(front, sampling, self._named_order)
        identity, parts = _identity_of(front, sampling, shuffle), self._sampler_parts(front, sampling)
        in_mid_epoch = loaded is not None and loaded.progress is not None
        if loaded is not None and in_mid_epoch:
            parts.restore(loaded.samplers)
        mix_epoch = self._mix_epoch(front, sampling, number, in_mid_epoch)
        if mix_epoch is not None:
            plan_mixes(front.job().dataset, mix_epoch)
        keys = None if seed is None else Keys(derive(seed, number, "order"), front.epoch_key(seed, number))
        on_error = front.options.on_error
        needs_spares = on_error != "raise" and not sampling.covers(identity.dataset_length)
        # A replacement from anywhere else would cost a whole block.
        needs_spares |= on_error == "replace" and shuffle is not None and shuffle.keeps_to_blocks
        saved = loaded.samplers if loaded else None
        if loaded is not None and not in_mid_epoch:
            saved = replace(loaded.samplers, generators=self._generators_to_borrow(loaded))
        key = None if seed is None or shuffle is None else shuffle.key_from(seed, number)
        order = (
            None if shuffle is None else EpochShuffle(shuffle, key, sampling.sampler, self.mix_place, number)
        )
        cursor = cursor_class(sampling)(parts, keys, saved, order, needs_spares=needs_spares)
        if seed is not None and keys is not None:
            seeds = Seeds(keys.draws, keys.draws, front.shared_seed(seed, number))
            if not in_mid_epoch:
                cursor.open()
        elif loaded is not None and loaded.base_seed is not None and loaded.key is not None:
            seeds = Seeds(loaded.base_seed, loaded.key, loaded.shared_seed)
        else:
            with cursor.borrowed:
                seeds = front.draw_seeds(number, cursor, loaded.base_seed if loaded else kept_seed)
        assignment: Assignment = AnyWorker()
        trust_state = front.options.trust_state
        if identity.workers == 0 and self._stream_origin is None:
            self._stream_origin = StreamOrigin.of(front.job())
        if identity.workers is not None:
            carried = loaded.worker_checkpoints if loaded else self._carried_checkpoints(identity, kept_seed)
            assignment = StatefulWorkers(
                max(identity.workers, 1), carried, stream=sampling.kind == STREAM, trust_state=trust_state
            )
            if carried and loaded is None and self.latest.record is not None:
                assignment.to_restore |= self.latest.record.to_restore
        share, takes_cache = front.options.max_error_share, not front.is_adopted
        is_stream, traces = sampling.kind == STREAM, self.latest.traces
        meter = Meter(number, on_error, share, identity.dataset_length, is_stream, traces, takes_cache)
        epoch = Epoch(identity, number, seeds, cursor, assignment, meter, self.latest)
        epoch.mix_epoch = mix_epoch
        epoch.stream_mixes = {key: mix.told for key, mix in front.job().mixes_of_stream().items()} or None
        if loaded is not None:
            epoch.resume(loaded, trust_state=trust_state)
        return epoch

    def describe_order(self, front: FrontEnd) -> list[str]:
        """What `explain()` says of the order, if that is not an ordinary one."""
        sampling = front.sampling()
        if (shuffle := _shuffle_of(front, sampling, self._named_order)) is not None:
            return list(shuffle.describe())
        return list(filter(None, [self.why_order_is_slow(front)]))

    def why_order_is_slow(self, front: FrontEnd) -> str | None:
        """Advice, if one of torch's samplers shuffles a dataset with no regard to its blocks."""
        sampling, dataset = front.sampling(), front.job().dataset
        for sampler in nested_samplers(sampling.source).values() if sampling.kind == SAMPLER else ():
            if shuffles_freely(sampler) and Shuffle.of(dataset, 0).keeps_to_blocks:
                return (
                    f"{type(sampler).__name__} shuffles with no regard to the dataset's blocks, so a whole "
                    "block may be read for each sample. Use feedline.ShuffleSampler in its place."
                )
        return None

    def _mix_epoch(self, front: FrontEnd, sampling: Sampling, number: int, in_mid_epoch: bool) -> int | None:
        """The epoch that any Mix in the dataset is in during the loader's epoch `number`."""
        if sampling.kind == STREAM:  # Only `set_epoch` moves a Mix that a stream reads.
            return None
        dataset, place = front.job().dataset, self.mix_place
        samplers = nested_samplers(sampling.source).values()
        buckets = next((each for each in samplers if isinstance(each, BucketSampler)), None)
        if buckets is not None and buckets.moves_a_mix:
            return buckets.epoch
        # An adopted loader must give the framework's batches, and other buckets are of one epoch's sizes.
        if front.is_adopted or buckets is not None:
            if (told := last_told(dataset)) is not None:
                return told.epoch
            is_again = self.latest.record is not None and self.latest.record.finished and number > 0
            if is_again and leaves_samples_out(dataset):
                if not front.is_adopted:
                    raise ValueError(_STUCK_MIX)
                warnings.warn(NEVER_SET, stacklevel=2)  # A fused Mix cannot count its own reads.
            return None
        if in_mid_epoch:
            place.overrule(dataset, place.lead)
        place.follow(dataset, number)
        return number + place.lead

    def _generators_to_borrow(self, loaded: Checkpoint) -> States:
        """The saved states of the global generators that the trainer has not touched since loading."""
        now, saved = states_of(global_generators()), loaded.samplers.generators
        untouched = [name for name, state in self._globals_at_load.items() if state == now[name]]
        return {name: saved[name] for name in untouched if name in saved}

    def note_started(self, epoch: Epoch) -> None:
        """Use up any loaded checkpoint. This comes last, so that a failed `iter()` can be tried again."""
        self.checkpoint = None
        epoch.announce()

    def _carried_checkpoints(
        self, identity: LoaderIdentity, kept_seed: int | None
    ) -> tuple[WorkerCheckpoint, ...]:
        """The state that stateful workers take into the next epoch, if their datasets live on."""
        record = self.latest.record
        if record is None or record.identity != identity or (identity.workers and kept_seed is None):
            return ()
        checkpoints = (each.next_pass() for each in record.latest.worker_checkpoints)
        keeps_generators = identity.seed is None and identity.workers != 0
        return tuple(each if keeps_generators else each._replace(generators=None) for each in checkpoints)

    def _sampler_parts(self, front: FrontEnd, sampling: Sampling) -> SamplerParts:
        dataset, seeded = front.job().dataset, front.options.seed is not None
        return SamplerParts(sampling, dataset, front.generator, seeded=seeded, told=self._told_epoch)


def _rank_of(front: FrontEnd, identity: LoaderIdentity) -> tuple[int, int] | None:
    ranks = front.ranks()
    return identity.shard if ranks is None else (ranks.rank, ranks.world_size)


def _shuffle_of(front: FrontEnd, sampling: Sampling, named: str | None) -> Shuffle | None:
    """The shuffle that takes the place of the framework's, if any does."""
    if sampling.kind != SHUFFLE:
        return None
    dataset, length, is_seeded = front.job().dataset, len(sampling.sampler), front.options.seed is not None
    is_of_dataset = (
        getattr(sampling.sampler, "data_source", dataset) is dataset and _length_of(dataset) == length
    )
    # A loader that `feedline run` has adopted must keep the framework's order.
    shuffle = Shuffle.of(
        dataset if is_of_dataset and (is_seeded or not front.is_adopted) else None, length, named
    )
    return shuffle if is_seeded or shuffle.layout else None


def _identity_of(front: FrontEnd, sampling: Sampling, shuffle: Shuffle | None) -> LoaderIdentity:
    shard = None
    if sampling.ranks is None:
        told = front.options.stream_shard or shard_of(nested_samplers(sampling.source).values())
        shard = told or launched_as() or (0, 1)
    length = None if sampling.kind == STREAM else _length_of(front.job().dataset)
    if isinstance(sampling.source, BucketSampler):
        sampling.source.check_length(length)
    order = sampling.describe() if shuffle is None else shuffle.name
    return LoaderIdentity(front.options.seed, length, order, front.stateful_workers, shard)


def _length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:  # A dataset that has a custom sampler needs no length.
        return None
