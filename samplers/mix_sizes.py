"""Lets a BucketSampler that was given a Mix's sizes get those of other epochs, which hold other samples.

The sizes are a plain array, so they are recognised by its identity.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .mix_epoch import MixEpoch


class MixSizes(NamedTuple):
    """Where an array of sizes came from."""

    epoch: MixEpoch
    noted_in: int  # The epoch that the array is of.
    gather: Callable[[], NDArray[Any]]  # Gives the sizes in the epoch that the Mix is in.


_origins: dict[int, tuple[MixSizes, int]] = {}  # With each array's checksum, by its id.


def noted(origin: MixSizes) -> NDArray[Any]:
    """The sizes in this epoch, as an array that `origin_of` knows."""
    sizes = origin.gather()
    _origins[id(sizes)] = origin, zlib.crc32(sizes.tobytes())
    weakref.finalize(sizes, _origins.pop, id(sizes))
    return sizes


def origin_of(sizes: NDArray[Any]) -> MixSizes | None:
    """None unless a Mix gave this very array, and it is unchanged."""
    origin, checksum = _origins.get(id(sizes), (None, 0))
    return origin if origin and checksum == zlib.crc32(sizes.tobytes()) else None
