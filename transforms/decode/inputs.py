"""The images that a plan is run on, before any back end has opened them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, overload

import numpy as np
from numpy.typing import NDArray

from ..core.program import Array
from .orientation import UPRIGHT, orientation_of, upright
from .pillow_decode import (
    damage_is_allowed,
    damaged,
    decode_strictly,
    decode_with_pillow,
    open_as_torchvision,
)

Encoded = bytes | memoryview  # A view is of contiguous bytes, which must not change while a plan runs.
AnyBytes = bytes | bytearray | memoryview  # The forms in which users give a step an encoded image.


@dataclass(frozen=True, slots=True)
class Files:
    """Paths as spans of one flat array, so that native code reads them with no Python for each."""

    blob: NDArray[np.uint8]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, part: slice) -> Files:
        return Files(self.blob, self.starts[part], self.ends[part])

    def read(self, row: int) -> bytes:
        with open(os.fsdecode(self.blob[self.starts[row] : self.ends[row]].tobytes()), "rb") as file:
            return file.read()


@dataclass(frozen=True, slots=True)
class Gathered:
    """Some rows of an (images, height, width, channels) uint8 array, which native code reads in place."""

    images: Array  # With any strides.
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> Gathered:
        return Gathered(self.images, self.rows[part])

    def read(self, row: int) -> Array:
        return np.array(self.images[self.rows[row]], order="C")


@dataclass(frozen=True, eq=False)
class Arriving(Sequence[Encoded | Array]):
    """Images that are still being read. Each is waited for in turn, so that decoding overlaps reading."""

    reads: Sequence[Callable[[], Encoded | Array]]

    def __len__(self) -> int:
        return len(self.reads)

    @overload
    def __getitem__(self, part: int) -> Encoded | Array: ...
    @overload
    def __getitem__(self, part: slice) -> Arriving: ...
    def __getitem__(self, part: int | slice) -> Encoded | Array | Arriving:
        return Arriving(self.reads[part]) if isinstance(part, slice) else self.reads[part]()


@dataclass(frozen=True)
class Decoder:
    """Decodes what native code does not. A subclass follows another library on odd and damaged files."""

    follows_pillow: ClassVar[bool] = True  # If not, native code leaves CMYK JPEGs and WebPs to `decode`.
    blue_first: ClassVar[bool] = False  # Whether native code is to give BGR. It must then get only JPEGs.

    exif_rotation: bool = field(default=False, kw_only=True)

    def orientation(self, data: Encoded) -> int:
        """How the result of `decode` is to be turned, as EXIF's code."""
        return orientation_of(bytes(data)) if self.exif_rotation else UPRIGHT

    def decode(self, data: bytes, damage: str) -> Array:
        """Decode to RGB. `damage` is what native code found wrong with the data, if anything."""
        if damage_is_allowed():
            return decode_with_pillow(data)
        if damage:
            raise damaged(damage)
        return decode_strictly(data)


class TorchvisionDecoder(Decoder):
    """Decodes odd and damaged files as torchvision's default loader does."""

    def decode(self, data: bytes, damage: str) -> Array:
        return np.asarray(open_as_torchvision(data))


@dataclass(frozen=True, slots=True)
class Inputs:
    """Files, encoded images or HWC uint8 arrays, all with `channels` once they are decoded."""

    items: Files | Gathered | Array | Sequence[Encoded | Array]
    channels: int = 3
    decoder: Decoder = Decoder()
    on_error: Callable[[Exception, int], None] | None = None  # Called with the row of an image that fails.
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.items)

    def part(self, rows: slice) -> Inputs:
        return replace(self, items=self.items[rows], first_row=self.first_row + rows.start)

    def take(self, rows: NDArray[np.int64]) -> Inputs:
        """The inputs at `rows`. An error is still reported with its row in these inputs."""
        items, chosen = self.items, rows.tolist()
        taken: Files | Arriving
        if isinstance(items, Files):
            taken = Files(items.blob, items.starts[rows], items.ends[rows])
        else:
            taken = Arriving([partial(self.read, row) for row in chosen])
        return Inputs(taken, self.channels, self.decoder, lambda error, at: self.report(error, chosen[at]))

    def read(self, row: int) -> Encoded | Array:
        try:
            return self.items.read(row) if isinstance(self.items, Files | Gathered) else self.items[row]
        except Exception as error:
            self.report(error, row)
            raise

    def pixels(self, row: int, damage: str = "") -> Array:
        """Load one image without native code. `damage` is what another decoder found wrong with it."""
        item = self.read(row)
        if not isinstance(item, Encoded):
            return item
        try:
            data = bytes(item)
            return upright(self.decoder.decode(data, damage), self.decoder.orientation(data))
        except Exception as error:
            self.report(error, row)
            raise

    def report(self, error: Exception, row: int) -> None:
        if self.on_error:
            self.on_error(error, self.first_row + row)
