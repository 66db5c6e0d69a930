"""The images that a plan is run on, before any back end has opened them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .pillow_decode import damage_is_allowed, decode_with_pillow, open_as_torchvision
from .program import Array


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
class Inputs:
    """Files, encoded images or HWC uint8 arrays. What is decoded has three channels."""

    items: Files | Sequence[bytes | Array]
    channels: int = 3
    as_torchvision: bool = False  # Decode odd and damaged files as torchvision does.
    on_error: Callable[[Exception, int], None] | None = None  # Told the row of an image that fails.
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.items)

    def part(self, rows: slice) -> Inputs:
        return replace(self, items=self.items[rows], first_row=self.first_row + rows.start)

    def pixels(self, row: int, damage: str = "") -> Array:
        """Load one image without native code. `damage` is what another decoder found wrong with it."""
        try:
            if damage and not (self.as_torchvision or damage_is_allowed()):
                raise OSError(f"image file is truncated or damaged ({damage})")
            item = self.items.read(row) if isinstance(self.items, Files) else self.items[row]
            if not isinstance(item, bytes):
                return item
            return np.asarray(open_as_torchvision(item)) if self.as_torchvision else decode_with_pillow(item)
        except Exception as error:
            if self.on_error:
                self.on_error(error, self.first_row + row)
            raise
