"""Descriptions of how a dataset makes its samples, from which the compiler builds a faster reader."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..job.reader import Reader
from ..samplers.mix_epoch import MixEpoch
from .ordering.interleaving import ABSOLUTE, Interleaving
from .storage.byte_source import ByteSource, Rows


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Sample `i` is `(transform(images[i]), labels[i])`, where the transform is given a uint8 HWC array."""

    images: ByteSource | NDArray[np.uint8]
    labels: Any  # None if each label is stored in its image's record.
    transform: Callable[[Any], Any] | None
    class_labels: bool = True  # Whether each label is given as an int.
    exif_rotation: bool = False


@dataclass(frozen=True, eq=False)
class ImagesWithFields:
    """Sample `i` is a dict of its fields, with `transform(images[i])` under `key`, as in `LabelledImages`."""

    images: ByteSource
    key: str
    # It starts reading these rows' other fields. Calling a result waits for one row's dict, in which `key`
    # holds None to mark the image's place, or raises that row's own error. It runs none of users' code.
    fields: Callable[[Rows], Sequence[Callable[[], dict[str, Any]]]]
    transform: Callable[[Any], Any] | None
    exif_rotation: bool = False
    # It decodes the dict's audio and video, after the image has been transformed.
    decode: Callable[[dict[str, Any]], dict[str, Any]] | None = None


@dataclass(frozen=True, eq=False)
class Arrays:
    """Sample `i` is a tuple of row `i` of each array. With `unwraps` and one array, it is the bare row."""

    arrays: Sequence[Any]
    unwraps: bool


@dataclass(frozen=True, eq=False)
class SubsetOf:
    """Sample `i` is `base[indices[i]]`."""

    base: Any
    indices: Any


@dataclass(frozen=True, eq=False)
class MapOf:
    """`function` is applied to each sample of `base`, or only to its first field."""

    base: Any
    function: Callable[..., Any]
    first_only: bool


@dataclass(frozen=True, eq=False)
class Concatenation:
    """The samples of each piece in turn. `ends` are the running totals of their lengths."""

    pieces: Sequence[Any]
    ends: Sequence[int]


@dataclass(frozen=True, eq=False)
class Mixture(Concatenation):
    """The pieces take `turns`, and each begins again when it is used up. An epoch has `length` turns."""

    turns: Interleaving
    length: int
    epoch: MixEpoch

    def locate(self, indices: Rows) -> tuple[Rows, Rows]:
        """Each index's piece, and how many samples that has given before, in all epochs."""
        start = self.epoch.get() * self.length
        return self.turns.locate(np.where(indices >= ABSOLUTE, indices - ABSOLUTE, indices + start))


Description = LabelledImages | ImagesWithFields | Arrays | SubsetOf | MapOf | Concatenation | Reader
