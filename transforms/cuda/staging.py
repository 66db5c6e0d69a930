"""Sends bytes to a device through a few page-locked buffers, which are used again and again."""

from __future__ import annotations

from collections.abc import Callable

from ..program import Array
from .device import Device, Event, Memory

# A batch takes three or four, so one batch can be filled in while another is on its way.
_MOST_BUFFERS = 8


class Staging:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: list[tuple[Array, Event]] = []  # Oldest first. The stream reads each until its event.

    def send(self, nbytes: int, fill: Callable[[Array], object]) -> Memory:
        """New device memory, with a copy queued of the bytes that `fill` writes."""
        memory = self._device.allocate(nbytes)
        if nbytes:
            buffer = self._take(nbytes)
            try:
                fill(buffer[:nbytes])
                self._device.copy_in(memory.address, buffer[:nbytes])
            finally:
                self._buffers.append((buffer, self._device.record()))
        return memory

    def close(self) -> None:
        while self._buffers:
            self._buffers.pop()[1].wait()

    def _take(self, nbytes: int) -> Array:
        """Locking and unlocking pages is slow and may wait for the whole device, so buffers only grow."""
        size = 1 << (nbytes - 1).bit_length()  # So that batches of about one size share buffers.
        lengths = [len(buffer) for buffer, _ in self._buffers]
        has_idle_match = size in lengths and self._buffers[lengths.index(size)][1].done()
        if not has_idle_match and len(lengths) < _MOST_BUFFERS:
            return self._device.pinned(size)
        length = min((length for length in lengths if length >= size), default=min(lengths))
        buffer, event = self._buffers.pop(lengths.index(length))
        event.wait()
        return buffer if length >= size else self._device.pinned(size)
