"""Feedline's shuffle as a sampler, for loaders that would shuffle with no regard to blocks or to a Mix."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .mix_epoch import Told, last_told, tell_mixes
from .permutations import subkeys
from .ranks import check_ranks, resolve_ranks
from .shuffles import Shuffle, in_pieces


class ShuffleSampler:
    """Yields the order that Feedline's loaders give `dataset` with `shuffle=True` and this `seed`.

    Call `set_epoch` before each epoch. With `rank` and `world_size` it yields one rank's share, which is
    padded to the length of the others', as DistributedSampler's is. The indices of a Mix are far beyond its
    length, as they name samples of any epoch.
    """

    def __init__(
        self, dataset: Any, seed: int = 0, rank: int | str | None = None, world_size: int | str | None = None
    ) -> None:
        self.dataset, self.seed, self.epoch = dataset, operator.index(seed), 0
        check_ranks(rank, world_size, "pad", seed=self.seed, stream=False, samplers=())
        ranks = resolve_ranks(rank, world_size, "pad")
        self.rank = None if ranks is None else ranks.rank
        self.world_size = None if ranks is None else ranks.world_size
        self._overruled: Told | None = None  # A call of a Mix's own `set_epoch` that came before this one's.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, for any Mix in the dataset too."""
        self.epoch = operator.index(epoch)
        tell_mixes(self.dataset, self.epoch)
        self._overruled = last_told(self.dataset)

    def __len__(self) -> int:
        return -(-len(self.dataset) // (self.world_size or 1))

    def __iter__(self) -> Iterator[int]:
        shuffle, told = Shuffle.of(self.dataset, len(self.dataset)), last_told(self.dataset)
        epoch = self.epoch if told is None or told == self._overruled else told.epoch
        key = shuffle.key_from(self.seed, epoch)
        order = shuffle.order(key, epoch)
        rank, ranks = self.rank or 0, self.world_size or 1

        def share(steps: NDArray[np.int64]) -> NDArray[Any]:
            # The ranks change places at each step, or one of them might get all of a Mix's first dataset.
            shifts = (subkeys(key, steps) % np.uint64(ranks)).astype(np.int64)
            return order((steps * ranks + (rank + shifts) % ranks) % shuffle.length)

        return in_pieces(share, 0, len(self))
