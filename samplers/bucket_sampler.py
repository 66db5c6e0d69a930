"""A batch sampler that groups like lengths or aspect ratios.

An epoch shuffles the steps, and the samples within each bucket. That second shuffle is computed and not
stored, so a pass can begin at any step at once.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..job.seeding import derive
from ..transforms.steps.buckets import SHAPES, checked_buckets
from .buckets import Buckets, by_length, by_shape
from .mix_epoch import Told, in_epoch
from .mix_sizes import origin_of
from .permutations import permute, stored_permutation, subkeys
from .ranks import Ranks, check_ranks, resolve_ranks

_SAMPLES_AT_ONCE = 1 << 14


class GlobalStep(NamedTuple):
    """One batch for all ranks. `start` counts the samples of the epoch that come before it."""

    start: int
    indices: list[int]
    alike: NDArray[np.uint32]  # Samples that would leave the batch of one shape, and within its budget.

    def spares(self, count: int) -> list[int]:
        """Samples that may replace a bad one."""
        places = (self.start + np.arange(min(count, len(self.alike)))) % len(self.alike)
        spares: list[int] = self.alike[places].tolist()
        return spares


class Steps:
    """The buckets, cut into steps."""

    def __init__(self, buckets: Buckets) -> None:
        self._order, found = buckets
        self._starts, ends, self._batch_sizes = np.array(found, np.int64).T
        self._counts = ends - self._starts
        self._step_counts = -(-self._counts // self._batch_sizes)

    def __len__(self) -> int:
        return int(self._step_counts.sum())

    def _alike(self, bucket: int) -> NDArray[np.uint32]:
        bucket = bucket if self._counts[bucket] > 1 else int(self._counts.argmax())
        return self._order[self._starts[bucket] :][: self._counts[bucket]]

    def shuffled(self, key: int, position: int) -> Iterator[GlobalStep]:
        shuffled = stored_permutation(len(self), key)
        buckets = np.repeat(np.arange(len(self._counts)), self._step_counts)[shuffled]
        first_steps = np.cumsum(self._step_counts) - self._step_counts
        offsets = (shuffled - first_steps[buckets]) * self._batch_sizes[buckets]
        counts = np.minimum(self._batch_sizes[buckets], self._counts[buckets] - offsets)
        ends = np.cumsum(counts)
        at = int(np.searchsorted(ends, position, "right"))
        while at < len(ends):
            some = slice(at, int(np.searchsorted(ends, ends[at] + _SAMPLES_AT_ONCE, "right")))
            starts, bucket = ends[some] - counts[some], buckets[some].repeat(counts[some])
            places = np.arange(starts[0], ends[some][-1]) + (offsets[some] - starts).repeat(counts[some])
            places = permute(places, self._counts[bucket], subkeys(key, bucket))
            indices = self._order[self._starts[bucket] + places].tolist()
            first = int(starts[0])
            for start, end, number in zip(
                starts.tolist(), ends[some].tolist(), buckets[some].tolist(), strict=True
            ):
                yield GlobalStep(start, indices[start - first : end - first], self._alike(number))
            at = some.stop


class BucketSampler:
    """Yields batches of indices whose samples have like lengths, or like aspect ratios.

    Each epoch has every sample once, in an order that depends only on `seed` and the epoch's number. Each
    pass is the next epoch, unless `set_epoch` says otherwise. `batch_size` and `max_total` are limits on the
    global batch, which the ranks then share.

    Args:
        sizes: Each sample's length, or its (height, width). Given a Mix's own `lengths`, `durations` or
            `image_sizes`, the sampler moves that Mix on to each epoch, and sorts its samples anew.
        batch_size: The most samples in a batch.
        max_total: The most that a batch may hold once it is padded: its count times its longest length, or
            for images, times its greatest height and width.
        seed: The same on every rank.
        buckets: The (height, width) of each aspect bucket, if `ResizeToBucket` is given such a list.
        rank, world_size: For torch's own loader, which cannot divide batches. `rank` may be `"auto"`.
    """

    def __init__(
        self,
        sizes: ArrayLike,
        batch_size: int | None = None,
        max_total: float | None = None,
        seed: int = 0,
        *,
        buckets: Sequence[Sequence[int]] | None = None,
        rank: int | str | None = None,
        world_size: int | str | None = None,
    ) -> None:
        values, self._limits = _checked_sizes(sizes), _checked_limits(batch_size, max_total)
        self.seed = operator.index(seed)
        check_ranks(rank, world_size, "pad", seed=self.seed, stream=False, samplers=())
        self._given_ranks = rank, world_size
        if buckets is not None and values.ndim != 2:
            raise ValueError(
                "buckets are aspect ratios, so sizes must have a (height, width) for each sample"
            )
        self._shapes = SHAPES if buckets is None else checked_buckets(buckets)
        self._mix, self._size_count = origin_of(values), len(values)
        self._epoch, self._steps = 0, self._sorted(values)
        self._sorted_epoch = self._mix.noted_in if self._mix else 0
        self._obeyed: Told | None = None
        self._sort_for(self.epoch)

    def check_length(self, length: int | None) -> None:
        """Refuse a dataset that the sizes are not of, as its batches would be unalike, or leave rows out."""
        if length not in (None, self._size_count):
            raise ValueError(
                f"the BucketSampler has {self._size_count} sizes, but the dataset has {length} samples: give "
                "it one size for each. For a subset, that is sizes[subset.indices]"
            )

    def _sorted(self, sizes: NDArray[Any]) -> Steps:
        limits = self._limits
        return Steps(by_shape(sizes, self._shapes, *limits) if sizes.ndim == 2 else by_length(sizes, *limits))

    def _sort_for(self, epoch: int) -> None:
        """Move any Mix to that epoch, and sort the samples that it has there."""
        if self._mix is None:
            return
        self._mix.epoch.move_to(epoch)
        if epoch != self._sorted_epoch:
            with in_epoch(epoch):
                self._steps, self._sorted_epoch = self._sorted(_checked_sizes(self._mix.gather())), epoch

    def _obey_mix(self) -> None:
        """Take a new call of the Mix's `set_epoch` as one of the sampler's."""
        if self._mix and (told := self._mix.epoch.told) and told != self._obeyed:
            self.set_epoch(told.epoch)

    @property
    def moves_a_mix(self) -> bool:
        return self._mix is not None

    @property
    def epoch(self) -> int:
        """That of the next pass."""
        self._obey_mix()
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch, self._obeyed = operator.index(epoch), self._mix.epoch.told if self._mix else None

    def __len__(self) -> int:
        self._obey_mix()
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        self._sort_for(self.epoch)  # Before torch's loader starts its workers.
        return self._next_pass()

    def _next_pass(self) -> Iterator[list[int]]:
        # As a generator, it counts no pass until the first pull. torch's loader calls `iter()` twice.
        epoch, self.epoch = self.epoch, self.epoch + 1
        for step in self.steps(epoch):
            yield self.share_of(step)

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass the order of this epoch."""
        self.epoch = epoch
        self._sort_for(self._epoch)

    @property
    def _ranks(self) -> Ranks | None:
        return resolve_ranks(*self._given_ranks, "pad")

    @property
    def rank(self) -> int | None:
        return None if self._ranks is None else self._ranks.rank

    @property
    def world_size(self) -> int | None:
        return None if self._ranks is None else self._ranks.world_size

    def share_of(self, step: GlobalStep) -> list[int]:
        """This rank's indices. A batch with fewer samples than there are ranks repeats some."""
        ranks, whole = self._ranks, step.indices
        return (
            whole
            if ranks is None
            else [whole[at % len(whole)] for at in ranks.share(len(whole), equal=False)]
        )

    def steps(self, epoch: int, position: int = 0) -> Iterator[GlobalStep]:
        """An epoch's steps, from the one that holds the sample at `position`."""
        self._sort_for(epoch)
        return self._steps.shuffled(derive(self.seed, epoch, "buckets"), position)


def _checked_sizes(sizes: ArrayLike) -> NDArray[Any]:
    wanted = "sizes must have a length or a (height, width) for each sample, as dataset.image_sizes has"
    # NumPy would load every sample of a dataset that is passed by mistake.
    if not isinstance(sizes, Sequence) and not hasattr(sizes, "__array__"):
        raise TypeError(f"{wanted}, but it is a {type(sizes).__name__}")
    values = np.asarray(sizes)
    if values.dtype.kind not in "iuf" or not values.ndim or values.shape[1:] not in ((), (2,)):
        raise TypeError(f"{wanted}, but it is {values.dtype} of shape {values.shape}")
    if not 0 < len(values) <= 2**32:
        raise ValueError(f"BucketSampler takes from 1 to {2**32:,} samples, but sizes has {len(values):,}")
    if not 0 <= values.min() <= values.max() < 2.0**63:
        odd = np.argwhere(~((values >= 0) & (values < 2.0**63)))[0, 0]
        raise ValueError(f"sizes must be finite and not negative, but that of sample {odd} is {values[odd]}")
    return values


def _checked_limits(batch_size: Any, max_total: Any) -> tuple[int | None, float | None]:
    if batch_size is None and max_total is None:
        raise ValueError("BucketSampler needs batch_size, max_total or both")
    if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and int(batch_size) > 0):
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
    if max_total is not None and not (
        isinstance(max_total, numbers.Real) and 0 < float(max_total) < math.inf
    ):
        raise ValueError(f"max_total must be a positive number, not {max_total!r}")
    return None if batch_size is None else int(batch_size), np.asarray(max_total).item()
