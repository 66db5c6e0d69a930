"""Reads the sampler, and seeks or replays it to resume from a checkpoint."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ...job.seeding import derive, globals_seeded
from ...samplers.sampling import RANGE, SAMPLER, SHUFFLE, STREAM
from ...samplers.shuffles import EpochShuffle
from ...state.checksums import LOW_BITS, UNREADABLE, checksum, checksum_of_simple
from ...state.generators import Borrowed, States
from ...streams.checkpoints import ReplayError
from .checkpoint import Progress, SamplerSnapshot
from .sampler_state import SamplerParts, SamplerState

SPARES = 256  # How many nearby indices go with a batch, to replace its bad samples.

_NO_SCOPE = nullcontext()
_END: Any = object()


class GlobalBatch(NamedTuple):
    """The indices of one step for all ranks. If the loader does not batch, there is one for each rank."""

    start: int
    end: int
    indices: Any
    checksum: int  # Of all indices up to `end`.
    snapshot: SamplerSnapshot | None  # The latest one before this batch.
    spares: list[Any] | None = None


class Keys(NamedTuple):
    """The keys of a seeded epoch: one for its order, and one for all other draws."""

    order: int
    draws: int


class SamplerCursor:
    """One pass over the sampler, as global batches. A new cursor can `seek` to a saved position."""

    def __init__(
        self,
        parts: SamplerParts,
        keys: Keys | None,
        saved: SamplerState | None,
        shuffle: EpochShuffle | None,
        *,
        needs_spares: bool,
    ) -> None:
        """`shuffle` takes the sampler's place, if there is one."""
        self.sampling = sampling = parts.sampling
        self.sizes: tuple[tuple[int, int], ...] = ()  # Each global batch size, and where it began.
        self.sampler_states = parts.own_states
        self._parts = parts
        self._keys = keys
        self._saved = saved
        self._shuffle = shuffle
        self._needs_spares = needs_spares
        self._is_checked = sampling.kind == SAMPLER or (sampling.kind == SHUFFLE and shuffle is None)
        self._checksum_of = checksum_of_simple if sampling.has_plain_integers else checksum
        self._borrow()

    def _borrow(self) -> None:
        self.borrowed = Borrowed(self._saved.generators) if self._saved else _NO_SCOPE

    def open(self) -> None:
        """Call `iter()` on the sampler. torch's loader does so twice if it starts workers."""
        self._position = self._checksum = 0
        self._sizes_fixed_until = 0
        self._snapshot: SamplerSnapshot | None = None
        self._ahead: deque[GlobalBatch] = deque()
        self._behind: deque[Any] = deque(maxlen=SPARES)
        self._has_pulled = False
        self.origin = self._parts.state({})
        # Note where each generator stood, if opening draws from it. The rest matter from the first pull.
        with self.borrowed:
            before = self._generator_states()
            self._open_source()
            after = self._generator_states()
        drawn = {name: state for name, state in before.items() if state != after.get(name)}
        self.origin = replace(self.origin, generators=drawn | self.origin.generators)

    def settled_origin(self) -> SamplerState:
        """The state that the pass began from, or would begin from if it were first pulled now."""
        if self._has_pulled:
            return self.origin
        with self.borrowed:
            return replace(self.origin, generators=self._generator_states() | self.origin.generators)

    def _generator_states(self) -> States:
        return self._parts.generator_states(with_globals=self.sampling.kind != RANGE)

    def _open_source(self) -> None:
        sampling, keys = self.sampling, self._keys
        sampler = sampling.sampler if self._shuffle is None else self._shuffle.indices(0)
        if sampling.batch_size is not None or (keys and sampling.starts_lazily):
            # As a batch sampler would, this calls `iter()` at the first pull.
            self._source: Iterator[Any] = itertools.chain.from_iterable([sampler])
            return
        with globals_seeded(keys.order) if keys and sampling.kind == SAMPLER else _NO_SCOPE:
            self._source = iter(sampler)

    def next_batch(self) -> GlobalBatch | None:
        if not self._needs_spares:
            return self._pull()
        ahead = self._ahead
        while (not ahead or ahead[-1].end - ahead[0].end < SPARES) and (pulled := self._pull()):
            ahead.append(pulled)
        if not ahead:
            return None
        batch = ahead.popleft()
        own = as_list(batch.indices) or []
        following = itertools.chain.from_iterable(as_list(each.indices) or () for each in ahead)
        spares = list(itertools.islice(itertools.chain(following, reversed(self._behind), own), SPARES))
        self._behind.extend(own)
        return batch._replace(spares=spares)

    def _pull(self) -> GlobalBatch | None:
        start, size = self._position, self._size()
        if is_first := not self._has_pulled:
            self.origin, self._has_pulled = self.settled_origin(), True
        owners = self._parts.state_owners
        if start and owners and (states := self.sampler_states.take_if_due(owners)):
            self._snapshot = SamplerSnapshot(start, self._checksum, states)
        indices = self._draw(size, is_first)
        if indices is _END and not start and is_first and self._saved and self._saved.states:
            # The saved state was from the end of the last pass, so the sampler was empty. Open it again.
            with self.borrowed:
                self._open_source()
            indices = self._draw(size, is_first)
        if indices is _END:
            return None
        is_counted = type(indices) is list or (isinstance(indices, Sized) and _is_batch(indices))
        self._position += (len(indices) or 1) if is_counted else 1
        if self._is_checked:
            self._checksum = self._checksum_of(indices, self._checksum)
        elif self._shuffle is not None:
            self._checksum = self._shuffle.checksum
        return GlobalBatch(start, self._position, indices, self._checksum, self._snapshot)

    def _size(self) -> int:
        """The next batch's size. A replay uses the saved sizes, as a sampler's draws may depend on them."""
        if self._position < self._sizes_fixed_until:
            return next((size for start, size in reversed(self.sizes) if start <= self._position), 1)
        size = self.sampling.global_size()
        if size is not None and (not self.sizes or self.sizes[-1][1] != size):
            self.sizes += ((self._position, size),)
        return size or 1

    def _scope(self, position: int) -> AbstractContextManager[None]:
        if self._keys and self.sampling.kind == SAMPLER and self.sampling.may_draw:
            return globals_seeded(derive(self._keys.draws, "sampler", position))
        return self.borrowed if self.sampling.kind == SAMPLER or not position else _NO_SCOPE

    def _draw(self, size: int, is_first: bool) -> Any:
        if not self.sampling.batched:
            drawn = []
            for position in range(self._position, self._position + size):
                with self._scope(position):
                    if (index := next(self._source, _END)) is _END:
                        break
                drawn.append(index)
            return drawn or _END
        with self._scope(self._position):
            if self.sampling.batch_size is not None:
                return self._group(size, is_first)
            indices = next(self._source, _END)
            # A sampler may reuse its list while the task still needs it, so the list is copied.
            is_fleeting = type(indices) is list or (_is_batch(indices) and not isinstance(indices, Sized))
            return list(indices) if is_fleeting else indices

    def _group(self, size: int, is_first: bool) -> Any:
        """Group indices as the stock batch sampler does, but at the global batch size."""
        last_batch, rollover = self.sampling.last_batch, self.sampling.rollover
        if rollover and is_first:
            self._source = itertools.chain(rollover.get(), self._source)
            rollover.set([])
        source, self._source = self._source, iter(())  # An exception ends the pass, as it ends a generator.
        batch = list(itertools.islice(source, size))
        self._source = source
        if len(batch) == size or (batch and last_batch == "keep"):
            return batch
        if batch and rollover:
            rollover.set(batch)
        return _END

    def seek(self, progress: Progress, *, trust_state: bool, is_old: bool) -> list[GlobalBatch]:
        """Open the pass and go past what had been yielded. Returns the batches that had been overtaken."""
        if self.sampling.kind == STREAM:
            self.open()
            self._position, self.sizes = progress.position, progress.batch_sizes
            return []
        # Loading the sampler's own state is faster than a replay, but it may be incomplete, so it is
        # checked too. If neither way matches, only the user can vouch for that state. Spare indices
        # come from earlier batches too, so a cursor that needs them tries the full replay first.
        snapshot = progress.sampler if self._parts.state_owners else None
        starts = [None] if snapshot is None else [None, snapshot] if self._needs_spares else [snapshot, None]
        for start in starts:
            overtaken, (position, reached) = self._replay(progress, start)
            is_equal = progress.checksum in (reached, reached & LOW_BITS)  # Version 1 kept those bits.
            if progress.checksum is None or (position == progress.position and is_equal):
                if not reached & UNREADABLE or is_old or trust_state:
                    return overtaken
                raise ReplayError(
                    "the sampler's indices hold objects that have no checksum, so nothing can show that it "
                    "is back at its place. Yield indices that pickle can save, or pass trust_state=True"
                )
        if snapshot is not None and (trust_state or is_old):
            return self._replay(progress, snapshot)[0]
        if trust_state:
            return overtaken
        raise ReplayError(
            f"the sampler gave other indices when its first {progress.position:,} were replayed, so the "
            "place in the epoch cannot be found. Use the sampler and batching that the checkpoint was made "
            "with. One that draws as it goes needs seed=, or its generator in a state_dict() of its own. "
            "Or pass trust_state=True to the loader to go on unchecked, which may repeat or miss samples"
        )

    def _replay(
        self, progress: Progress, snapshot: SamplerSnapshot | None
    ) -> tuple[list[GlobalBatch], tuple[int, int]]:
        assert self._saved is not None
        self._parts.restore(self._saved)
        if snapshot is not None:
            self._parts.load_own_states(snapshot.states)
        self._borrow()
        self.open()
        if snapshot is not None:
            self._position, self._checksum, self._snapshot = snapshot.position, snapshot.checksum, snapshot
            self.origin, self._has_pulled = self._saved, True
            if self.sampling.rollover:
                self.sampling.rollover.set([])
        elif not self._is_checked:
            self._skip_to(min(progress.overtaken, default=progress.position))
        self.sizes, self._sizes_fixed_until = progress.batch_sizes, progress.position
        overtaken, reached, wanted = [], (self._position, self._checksum), set(progress.overtaken)
        while reached[0] < progress.position and (batch := self.next_batch()):
            reached = batch.end, batch.checksum
            if batch.start in wanted:
                overtaken.append(batch)
        return overtaken, reached

    def _skip_to(self, position: int) -> None:
        """Go straight to a batch of a range or of Feedline's shuffle. Only its spare indices are pulled."""
        sampler, rollover, shuffle = self.sampling.sampler, self.sampling.rollover, self._shuffle
        start = position - SPARES - (len(rollover.get()) if rollover else 0)
        if not 0 <= start <= len(sampler) - SPARES:
            return
        self.origin, self._has_pulled = self.settled_origin(), True
        if rollover:
            rollover.set([])
        self._source = iter(range(start, len(sampler))) if shuffle is None else shuffle.indices(start)
        with self.borrowed:
            self._behind.extend(itertools.islice(self._source, SPARES))
        self._position, self._checksum = position, 0 if shuffle is None else shuffle.checksum


def _is_batch(indices: object) -> bool:
    """Whether `indices` can be iterated over. A batch sampler may yield anything, such as a slice."""
    return type(indices) is list or isinstance(indices, Iterable)


def as_list(indices: Any) -> list[Any] | None:
    if not _is_batch(indices):
        return None
    return list(indices.tolist() if hasattr(indices, "tolist") else indices)
