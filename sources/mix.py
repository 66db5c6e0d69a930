"""A dataset that takes its samples from several others, in exact shares."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..job.blame import blame_on
from ..samplers.mix_epoch import ABSOLUTE, MixEpoch, in_epoch, leaves_samples_out, mixes_in
from ..samplers.mix_sizes import MixSizes, noted
from .dataset import Dataset
from .description import Mixture
from .ordering.interleaving import LARGEST_RATIO, Interleaving, each_value
from .ordering.layouts import Layout, Mixed, Plain
from .ordering.views import layout_or_plain, within_epochs


class Mix(Dataset):
    """Takes samples from map-style `datasets` in turn, in the shares that `weights` give.

    Each dataset is used up before it repeats, and goes on from there in the next epoch. `length` is that of
    an epoch. By default it is the shortest that holds all of every dataset. Under any loader but Feedline's,
    call `set_epoch` before each epoch.
    """

    def __init__(self, datasets: Iterable[Any], weights: Iterable[float], length: int | None = None) -> None:
        if hasattr(datasets, "__getitem__") and not isinstance(datasets, list | tuple):
            raise TypeError(f"Mix takes a list of datasets, not a {type(datasets).__name__}")
        self.datasets = tuple(datasets)
        self._sizes = [_size_of(dataset, number) for number, dataset in enumerate(self.datasets)]
        self._turns = Interleaving(_checked_weights(weights, self._sizes))
        covering = self._covering_length()
        self._length = covering if length is None else _count("length", length, 1, ABSOLUTE)
        self.mix_epoch = MixEpoch(self._length < covering or leaves_samples_out(self.datasets))

    def _covering_length(self) -> int:
        shares = self._turns.shares
        used = [source for source, share in enumerate(shares) if share]
        last_turns = self._turns.turns_of(np.array(used), np.array(self._sizes)[used] - 1)
        by_shares = round(max(self._sizes[source] / shares[source] for source in used))
        return max(by_shares, int(last_turns.max()) + 1)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Any:
        index = operator.index(index)
        if index >= ABSOLUTE:
            turn = index - ABSOLUTE
        elif -self._length <= index < self._length:
            turn = self.mix_epoch.get() * self._length + index % self._length
        else:
            raise IndexError(f"index {index} is out of range for {self._length} samples")
        self.mix_epoch.count_read(self._length)
        source, count = self._turns.locate_one(turn)
        return Repeated(self.datasets[source], self._sizes[source], source)[count]

    def set_epoch(self, epoch: int) -> None:
        """Give the samples of that epoch, in workers too. Feedline's loaders count epochs without this."""
        self.mix_epoch.set(epoch := _count("epoch", epoch, 0, ABSOLUTE // self._length))
        with in_epoch(epoch):
            for dataset in self.datasets:
                if callable(tell := getattr(dataset, "set_epoch", None)):
                    tell(epoch)

    def locate(self, indices: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each index, the number of the dataset that it comes from in this epoch, and its row there."""
        rows = np.atleast_1d(indices).astype(np.int64, casting="same_kind" if np.size(indices) else "unsafe")
        outside = rows[(rows < -self._length) | ((rows >= self._length) & (rows < ABSOLUTE))]
        if len(outside):
            raise IndexError(f"index {outside[0]} is out of range for {self._length} samples")
        sources, counts = self._describe().locate(np.where(rows < 0, rows + self._length, rows))
        return sources, counts % np.array(self._sizes)[sources]

    @property
    def lengths(self) -> NDArray[Any]:
        """The `lengths` of this epoch's samples, if all the datasets have them."""
        return self._sizes_named("lengths")

    @property
    def durations(self) -> NDArray[Any]:
        """The `durations` of this epoch's samples, if all the datasets have them."""
        return self._sizes_named("durations")

    @property
    def image_sizes(self) -> NDArray[Any]:
        """The `image_sizes` of this epoch's samples, if all the datasets have them."""
        return self._sizes_named("image_sizes")

    def _sizes_named(self, name: str) -> NDArray[Any]:
        return noted(MixSizes(self.mix_epoch, self.mix_epoch.get(), partial(self._gathered, name)))

    def _gathered(self, name: str) -> NDArray[Any]:
        sources, counts = self._describe().locate(np.arange(self._length))
        places, values = [], []
        for source, its_own in each_value(sources):
            dataset = self.datasets[source]
            passes, rows = np.divmod(counts[its_own], self._sizes[source])
            for epoch, some in each_value(passes * bool(mixes_in(dataset))):
                with in_epoch(epoch):
                    values.append(np.asarray(getattr(dataset, name))[rows[some]])
                places.append(its_own[some])
        return np.concatenate(values)[np.argsort(np.concatenate(places), kind="stable")]

    def _describe(self) -> Mixture:
        return Mixture(
            self.datasets, list(accumulate(self._sizes)), self._turns, self._length, self.mix_epoch
        )

    def _layout(self) -> Layout:
        parts = zip(self.datasets, self._sizes, self._turns.shares, strict=True)
        layouts = [layout_or_plain(dataset, size) if share else Plain(0) for dataset, size, share in parts]
        layout = Mixed(self._length, layouts, self._turns)
        # A subclass's own code may use an index for something else, so it gets no absolute ones.
        is_overridden = type(self).__getitem__ is not Mix.__getitem__ or hasattr(self, "__getitems__")
        return within_epochs(layout) if is_overridden else layout

    def _yields_array_images(self) -> bool:
        return all(isinstance(each, Dataset) and each._yields_array_images() for each in self.datasets)

    def _yields_clips(self) -> bool:
        return all(isinstance(each, Dataset) and each._yields_clips() for each in self.datasets)

    def __repr__(self) -> str:
        parts = zip(self._turns.shares, self.datasets, strict=True)
        shares = ", ".join(f"{float(share):.1%} {type(dataset).__name__}" for share, dataset in parts)
        return f"<Mix of {self._length} samples: {shares}>"


class Repeated:
    """One dataset of a Mix, over and over. For any Mix inside it, each pass is an epoch."""

    def __init__(self, dataset: Any, size: int, number: int) -> None:
        self.dataset, self._size, self._number = dataset, size, number

    def __getitem__(self, count: int) -> Any:
        epoch, row = divmod(count, self._size)
        try:
            with in_epoch(epoch):
                return self.dataset[row]
        except Exception as error:
            blame_on(error, f"sample {row} of the Mix's dataset {self._number}")
            raise


def _size_of(dataset: Any, number: int) -> int:
    kind = type(dataset)
    is_stream = any(base.__name__ == "IterableDataset" for base in kind.__mro__)
    if (
        is_stream
        or isinstance(dataset, str)
        or not (hasattr(kind, "__getitem__") and hasattr(kind, "__len__"))
    ):
        raise TypeError(
            f"Mix needs datasets that have indices and a length, but dataset {number} is a "
            f"{'stream' if is_stream else kind.__name__}"
        )
    return len(dataset)


def _checked_weights(weights: Any, sizes: list[int]) -> list[Fraction]:
    if not isinstance(weights, Iterable) or isinstance(weights, str | dict | set):
        raise TypeError(f"Mix's weights must be a list with a number for each dataset, not {weights!r}")
    exact = [_exact(weight, number) for number, weight in enumerate(weights)]
    if len(exact) != len(sizes):
        raise ValueError(f"Mix has {len(sizes)} datasets but {len(exact)} weights")
    if not (total := sum(exact)):
        raise ValueError("Mix needs at least one dataset with a weight above 0")
    for number, (weight, size) in enumerate(zip(exact, sizes, strict=True)):
        if weight and not size:
            raise ValueError(f"Mix's dataset {number} is empty: leave it out, or give it the weight 0")
        if weight and total / weight > min(LARGEST_RATIO, ABSOLUTE // size):
            raise ValueError(f"Mix's weight {number} is too small beside the others: make it 0, or larger")
    return exact


def _exact(weight: Any, number: int) -> Fraction:
    if not hasattr(weight, "__float__") or getattr(weight, "shape", ()) != ():
        raise TypeError(f"Mix's weights must be numbers, but weight {number} is {weight!r}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"Mix's weights must be finite and not negative, but weight {number} is {weight}")
    return Fraction(repr(float(weight)))  # As it was written, so that 0.3 is three times 0.1.


def _count(name: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"a Mix's {name} must be an integer, not {value!r}")
    if not lowest <= (count := operator.index(value)) <= highest:
        raise ValueError(f"a Mix's {name} must be from {lowest} to {highest:,}, not {count}")
    return count
