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
        size = 1 << (nbytes - 1).bit_length()  # So that batches of about one size share buffers.
        fitting = [number for number, (buffer, _) in enumerate(self._buffers) if len(buffer) == size]
        is_full = len(self._buffers) >= _MOST_BUFFERS
        if is_full or (fitting and self._buffers[fitting[0]][1].done()):
            buffer, event = self._buffers.pop(fitting[0] if fitting else 0)
            event.wait()
            if fitting:
                return buffer
        return self._device.pinned(size)
