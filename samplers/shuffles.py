"""The orders that take the place of the framework's shuffle. Each can begin at any step, with no replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..job import registry
from ..job.seeding import derive
from ..state.checksums import LOW_BITS
from .mix_epoch import Told, last_told
from .permutations import LONGEST_STORED, WINDOW, permute, stored_permutation
from .plain import RandomSampler
from .sampling import SHUFFLE

PIECE = 8192  # The steps that are computed at once.

Order = Callable[[NDArray[np.int64]], NDArray[Any]]  # Gives the indices at these steps of an epoch.


@dataclass(frozen=True)
class Shuffle:
    """One way to shuffle a dataset. A checkpoint holds its name."""

    length: int
    is_stored: bool
    layout: registry.Layout | None = None

    @classmethod
    def of(cls, dataset: Any, length: int, named: str | None = None) -> Shuffle:
        """The shuffle that suits the dataset, unless a checkpoint has `named` one that suits any."""
        for plain in (cls(length, is_stored=True), cls(length, is_stored=False)):
            if plain.name == named:
                return plain
        layout = registry.layout_of(dataset)
        return cls(length, layout is None and length <= LONGEST_STORED, layout)

    @property
    def name(self) -> str:
        if self.layout is not None:
            return self.layout.name
        return f"{SHUFFLE if self.is_stored else 'computed'}({self.length})"

    @property
    def spans_epochs(self) -> bool:
        """Whether all epochs need one key, as a Mix may take several to go once through a dataset."""
        return self.layout is not None and self.layout.has_mix

    @property
    def keeps_to_blocks(self) -> bool:
        """Whether there are more blocks than one window holds."""
        return self.layout is not None and self.layout.block_count > WINDOW

    def describe(self) -> Iterator[str]:
        if self.spans_epochs:
            yield "Shuffles each dataset of a Mix by itself, and keeps their shares evenly spread."
        if self.layout is not None and self.keeps_to_blocks:
            yield f"Shuffles {self.layout.block_count:,} blocks, and samples in windows of up to {WINDOW}."

    def key_from(self, seed: int, epoch: int) -> int:
        return derive(seed, "order") if self.spans_epochs else derive(seed, epoch, "order")

    def order(self, key: int, mix_epoch: int) -> Order:
        if self.layout is not None:
            return partial(self.layout.indices, key=key, epoch=mix_epoch if self.spans_epochs else 0)
        if self.is_stored:
            return stored_permutation(self.length, key).take
        return partial(permute, lengths=self.length, keys=key)


def in_pieces(order: Order, start: int, stop: int) -> Iterator[int]:
    for first in range(start, stop, PIECE):
        yield from order(np.arange(first, min(first + PIECE, stop))).tolist()


@dataclass
class MixPlace:
    """What a loader keeps from one epoch to the next for any Mix in its dataset."""

    lead: int = 0  # How far the Mix's epoch is ahead of the loader's.
    key: int | None = None  # Of its shuffle, if the loader has no seed.
    obeyed: Told | None = None

    def follow(self, dataset: Any, number: int) -> None:
        """Obey a new call of the Mix's own `set_epoch`, which is meant for the loader's epoch `number`."""
        if (told := last_told(dataset)) is not None and told != self.obeyed:
            self.lead, self.obeyed = told.epoch - number, told

    def overrule(self, dataset: Any, lead: int) -> None:
        self.lead, self.obeyed = lead, last_told(dataset)


class EpochShuffle:
    """One epoch of a shuffle. With no `key`, it draws one when `sampler` would have drawn its order."""

    def __init__(self, shuffle: Shuffle, key: int | None, sampler: Any, place: MixPlace, number: int) -> None:
        self.checksum = 0  # Of a key that was drawn, which decides all the indices.
        self._shuffle, self._key, self._sampler = shuffle, key, sampler
        self._place, self._mix_epoch = place, number + place.lead

    def indices(self, start: int) -> Iterator[int]:
        key = self._drawn_key() if self._key is None else self._key
        yield from in_pieces(self._shuffle.order(key, self._mix_epoch), start, self._shuffle.length)

    def _drawn_key(self) -> int:
        # A short shuffle of the same kind draws from the same generator. Gluon's uses NumPy's global one.
        kind = type(self._sampler) if hasattr(self._sampler, "generator") else RandomSampler
        key = derive(*kind(range(32), generator=getattr(self._sampler, "generator", None)))
        if self._shuffle.spans_epochs:
            key = self._place.key = key if self._place.key is None else self._place.key
        self.checksum = key & LOW_BITS
        return key
