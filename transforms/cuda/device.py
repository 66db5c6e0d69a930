"""All that the back end asks of a GPU, and arrays in its memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ..program import Array

Window = tuple[int, int, int, int]  # Top, left, height, width.


class DeviceError(RuntimeError):
    """A device cannot be used, or gave a wrong result. The message is one line that names CUDA."""


class DeviceMemoryError(MemoryError):
    """The device, or the share of it that the limit allows, is full. The device can still be used."""

    @classmethod
    def of(cls, device: str, nbytes: int, limit: int | None) -> DeviceMemoryError:
        room = "what is free" if limit is None else f"what is free within the limit of {limit:,} bytes"
        fix = "use smaller batches" + ("" if limit is None else ", or raise the limit")
        return cls(f"CUDA is out of memory on {device}: {nbytes:,} more bytes exceed {room}; {fix}")


class Memory(Protocol):
    """Bytes on a device. Once it is dropped, later work on the device's stream may be given them."""

    @property
    def address(self) -> int: ...


class Event(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> None: ...


class WindowDecoder(Protocol):
    def decode(self, files: Sequence[bytes], windows: Sequence[Window]) -> list[Memory | None]:
        """Queue the decoding of each JPEG's window to packed RGB. None for a file that is refused.

        The memory is the decoder's own: keep it until the work that reads it is done.
        """


class Device(Protocol):
    """One stream on one device. Work is queued in order, and only the calls that say so wait for it."""

    @property
    def name(self) -> str: ...

    @property
    def stream(self) -> int:
        """The stream's handle, for other libraries."""

    def current(self) -> AbstractContextManager[object]:
        """Inside, CuPy works on this device and stream, and allocates within its limit."""

    def for_user_code(self) -> AbstractContextManager[object]:
        """Like `current`, but on the default stream: code that mixes CuPy and torch needs them on one."""

    def allocate(self, nbytes: int) -> Memory:
        """Raises DeviceMemoryError."""

    def set_aside(self, nbytes: int) -> AbstractContextManager[object]:
        """Inside, count another library's memory against the limit. Raises DeviceMemoryError."""

    def pinned(self, nbytes: int) -> Array:
        """Page-locked bytes on the host."""

    def copy_in(self, address: int, source: Array) -> None:
        """`source` is contiguous, and must stay as it is until an event recorded after this is done."""

    def copy_out(self, address: int, out: Array) -> None:
        """Fill `out`, which is contiguous, and wait for that."""

    def launch(self, blocks: int, threads: int, passes: int, count: int) -> None:
        """Queue `render` of `kernels/render.cu`. `passes` and `count` are its arguments."""

    def record(self) -> Event:
        """An event that is done when all the work queued so far is."""

    def synchronize(self) -> None:
        """Wait for all the work queued so far."""

    def synchronize_all(self) -> None:
        """Wait for every stream of the device, other libraries' too."""

    def view(self, array: DeviceArray) -> Any:
        """A CuPy array that shares the memory and keeps it alive. bfloat16 shows as uint16."""

    def open_decoder(self, threads: int) -> WindowDecoder: ...


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array without gaps, which work already queued on its device's stream may still be filling."""

    memory: Memory
    stored_shape: tuple[int, ...]  # With the axes in memory's order.
    dtype: np.dtype[Any]
    channels_last: bool = False  # Whether the last axis in memory shows as the third from last.

    @property
    def address(self) -> int:
        return self.memory.address

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shown(self.stored_shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        axes = range(len(self.stored_shape))
        return self._shown(tuple(math.prod(self.stored_shape[n + 1 :]) * self.dtype.itemsize for n in axes))

    def with_channels_last(self) -> DeviceArray:
        return replace(self, channels_last=True)

    def _shown(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return (*axes[:-3], axes[-1], *axes[-3:-1]) if self.channels_last else axes
