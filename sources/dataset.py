"""The base classes of datasets, which have Gluon's dataset methods, and the views that those return.

The views are plain classes with public fields, so that they pickle.
"""

from __future__ import annotations

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..compat.torchvision.array_steps import ArrayConversion, for_array_images, yielded
from ..samplers.mix_epoch import mixes_in, tell_mixes
from .description import Description, MapOf, SubsetOf
from .gluon_blocks import for_numpy_samples
from .ordering.layouts import Layout

_STEP_HOMES = ("feedline.transforms.", "torchvision.transforms.")


class Dataset(ABC):
    """A map-style dataset. No method changes it: each returns a new dataset."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: SupportsIndex) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        # Python's own fallback would take an IndexError inside a transform for the end of the data.
        for index in range(len(self)):
            yield self[index]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transform":
            self._assign_transform(value)
        elif name == "target_transform":
            raise AttributeError(
                f"{type(self).__name__} has no target_transform: "
                "use dataset = dataset.transform(lambda image, label: (image, fn(label)))"
            )
        else:
            super().__setattr__(name, value)

    def _assign_transform(self, transform: Any) -> None:
        """Handle `dataset.transform = ...`, which would otherwise hide the method and do nothing."""
        raise AttributeError(
            f"assigning to the transform of a {type(self).__name__} would have no effect: "
            "use dataset = dataset.transform_first(fn)"
        )

    def _describe(self) -> Description | None:
        """Describe the samples to the compiler. It asks only if no subclass changes how they load."""
        return None

    def _blocks(self) -> NDArray[np.int64] | None:
        """Where each block of samples starts, and then the length, if a shuffle is to keep to a few."""
        return None

    def _layout(self) -> Layout | None:
        """How to shuffle the dataset, if `_blocks` cannot say."""
        return None

    def _yields_array_images(self) -> bool:
        """Whether the first field is known to be a uint8 NumPy image."""
        return False

    def _yields_clips(self) -> bool:
        """Whether the first field is a clip of video, or what a transform has made of one."""
        return False

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> Dataset:
        """Apply `fn` to each sample. A sample that is a tuple is unpacked into arguments.

        With `lazy=False` it runs once, immediately, and the results are kept in memory.
        """
        mapped = Mapped(self, fn, first_only=False)
        return mapped if lazy else Materialized(mapped)

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> Dataset:
        """Like `transform`, but `fn` gets only the first field, and the others are kept."""
        if self._yields_array_images():
            fn = for_array_images(fn)
        elif self._yields_clips() and callable(fn):
            from ..compat.clip_steps import ClipTransform

            fn = ClipTransform(fn)
        mapped = Mapped(self, fn, first_only=True)
        return mapped if lazy else Materialized(mapped)

    def filter(self, fn: Callable[[Any], object]) -> Selection:
        """The samples for which `fn(sample)` is true. Reads every sample now."""
        return self.sample(index for index, sample in enumerate(self) if fn(sample))

    def shard(self, num_shards: int, index: int) -> Selection:
        """One of `num_shards` contiguous ranges; the first `len(self) % num_shards` have one sample more."""
        if not 0 <= index < num_shards:  # Gluon raises AssertionError too.
            raise AssertionError(f"shard needs 0 <= index < num_shards, but got {index=} and {num_shards=}")
        size, longer = divmod(len(self), num_shards)
        start = index * size + min(index, longer)
        return Selection(self, np.arange(start, start + size + (index < longer), dtype=np.int64))

    def take(self, count: int | None) -> Selection:
        """The first `count` samples; all of them if `count` is None or too large."""
        stop = len(self) if count is None else min(operator.index(count), len(self))
        return Selection(self, np.arange(stop, dtype=np.int64))

    def sample(self, sampler: Iterable[SupportsIndex]) -> Selection:
        """The samples at the indices that `sampler` yields now, in that order."""
        try:
            indices = np.fromiter(map(_as_index, sampler), np.int64)
        except TypeError as error:
            raise TypeError(f"sample needs a sampler or another iterable of indices: {error}") from error
        outside = indices[(indices < -len(self)) | (indices >= len(self))]
        if len(outside):
            raise IndexError(f"index {outside[0]} is out of range for {len(self)} samples")
        indices[indices < 0] += len(self)
        return Selection(self, indices)


class LabelledDataset(Dataset):
    """A dataset of `(data, label)` that holds its labels in an array, and has a transform of its own."""

    _integer_labels = False  # Whether each label must be one integer.

    def __init__(
        self,
        root: Path | str,
        labels: NDArray[Any],
        classes: Sequence[str],
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.root = root
        self.labels = labels
        self.classes = list(classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self._assign_transform(transform)

    @property
    def targets(self) -> NDArray[Any]:
        """torchvision's name for `labels`."""
        return self.labels

    @targets.setter
    def targets(self, labels: ArrayLike) -> None:
        replacement = np.asarray(labels)
        if self._integer_labels:
            replacement = replacement.astype(np.int64, casting="same_kind")
        if replacement.shape[: None if self._integer_labels else 1] != (len(self),):
            raise ValueError(
                f"expected {len(self)} labels, one for each sample, but got shape {replacement.shape}: "
                "to select samples, use dataset.sample(indices)"
            )
        self.labels = replacement


def check_transform(transform: object, kept_as: str) -> None:
    """Refuse what cannot be a dataset's own transform. `kept_as` names the attribute that holds it."""
    if inspect.ismethod(transform) and transform.__func__ is Dataset.transform:
        raise TypeError(f"dataset.transform is a method: read dataset.{kept_as} for the transform")
    if transform is not None and not callable(transform):
        fix = "the second argument is the transform, so pass the others by name"
        if isinstance(transform, list | tuple) and all(map(callable, transform)):
            fix = "join several steps with feedline.transforms.Compose"
        raise TypeError(f"transform must be callable, but got {type(transform).__name__}: {fix}")
    _refuse_step_classes(transform)


def _refuse_step_classes(transform: object) -> None:
    """A step's class is callable too, and would take each sample for its constructor's argument."""
    if isinstance(transform, type) and transform.__module__.startswith(_STEP_HOMES):
        name = transform.__name__
        raise TypeError(f"the transform has the class {name} in place of a step: write {name}(...)")
    if isinstance(steps := getattr(transform, "transforms", None), list | tuple):
        for step in steps:
            _refuse_step_classes(step)


def first_step(transform: object) -> object:
    """The step that gets the sample itself, however deep it lies in Composes of any library."""
    while isinstance(steps := getattr(transform, "transforms", None), list | tuple) and steps:
        transform = steps[0]
    return transform


def checked_row(index: SupportsIndex, count: int) -> int:
    """The row that `index` names among `count`, as in a list."""
    try:
        row = operator.index(index)
    except TypeError:
        raise TypeError(
            f"a dataset's index is one integer, but got {type(index).__name__}: "
            "for several samples, use dataset.take(count) or dataset.sample(indices)"
        ) from None
    if not -count <= row < count:
        raise IndexError(f"index {row} is out of range for {count} samples")
    return row % count


def _as_index(value: SupportsIndex) -> int:
    # NumPy's, torch's and Python's booleans would all select samples 0 and 1.
    if type(value) is not int and "bool" in str(getattr(value, "dtype", type(value).__name__)):
        raise TypeError("got a mask, so pass numpy.flatnonzero(mask)")
    return operator.index(value)


class View(Dataset):
    """A dataset that takes its samples from another, which may be a Mix or hold one."""

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """Pass an epoch on to any Mix inside. A view of anything else has no epochs, and no such method."""
        if not mixes_in(self):
            raise AttributeError(f"this {type(self).__name__} has no set_epoch, as it holds no Mix")
        return partial(tell_mixes, self)


class Selection(View):
    """Some of a dataset's samples: sample `i` is `base[indices[i]]`. Indices are never negative."""

    def __init__(self, base: Dataset, indices: NDArray[np.int64]) -> None:
        self.base = base
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self.base[int(self.indices[operator.index(index)])]

    def _describe(self) -> Description:
        return SubsetOf(self.base, self.indices)

    def _yields_array_images(self) -> bool:
        return self.base._yields_array_images()

    def _yields_clips(self) -> bool:
        return self.base._yields_clips()

    def __repr__(self) -> str:
        return f"<{len(self)} samples of {self.base!r}>"


def map_sample(fn: Callable[..., Any], sample: Any, *, first_only: bool) -> Any:
    with ArrayConversion():
        if not isinstance(sample, tuple):
            return fn(sample)
        if not first_only:
            return fn(*sample)
        first, *others = sample
        return (fn(first), *others) if others else fn(first)


class Mapped(View):
    """A view that applies `fn`, on every read, to each sample of `base` or only to its first field."""

    def __init__(self, base: Dataset, fn: Callable[..., Any], *, first_only: bool) -> None:
        if not callable(fn):
            raise TypeError(
                f"expected a function to apply to each sample, but got {type(fn).__name__}. "
                "dataset.transform is a method: the constructor's transform is dataset.image_transform"
            )
        _refuse_step_classes(fn)
        self.base = base
        self.fn = for_numpy_samples(fn)
        self.first_only = first_only

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, index: SupportsIndex) -> Any:
        return yielded(map_sample(self.fn, self.base[index], first_only=self.first_only))

    def _describe(self) -> Description:
        return MapOf(self.base, self.fn, self.first_only)

    def _yields_clips(self) -> bool:
        return self.first_only and self.base._yields_clips()

    def __repr__(self) -> str:
        return f"{self.base!r}.{'transform_first' if self.first_only else 'transform'}({self.fn!r})"


class Materialized(Dataset):
    """Samples computed once and kept in a list."""

    def __init__(self, samples: Iterable[Any]) -> None:
        self.samples = list(samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: SupportsIndex) -> Any:
        return yielded(self.samples[index])

    def __repr__(self) -> str:
        return f"<{len(self)} samples in memory>"
