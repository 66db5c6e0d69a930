"""Puts batches on the trainer's GPU, on a thread and a stream of their own, while the trainer works."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..job.devices.bridges import Bridge, Cargo
from ..transforms.cuda import cupy_device
from ..transforms.cuda.check import self_check
from ..transforms.cuda.device import DeviceArray, DeviceError, Memory
from ..transforms.cuda.renderer import Renderer


class Courier:
    def __init__(self, bridge: Bridge) -> None:
        """Raises DeviceError if the GPU cannot be used, or does not give what the CPU gives."""
        self._bridge = bridge
        self._pid = os.getpid()
        # Only this thread touches the device, so the trainer's own current device never changes.
        self._thread = ThreadPoolExecutor(1, "feedline-courier")
        self._renderer = self._thread.submit(_checked_renderer, bridge.index).result()
        # The trainer has dropped these, but work that it queued may still read them. Finalizers add to it.
        self._dropped: deque[Memory] = deque()

    def send(self, batch: Any) -> Callable[[], Any]:
        """Start on the batch. The result waits for it, and is to be called on the trainer's thread."""
        if self._pid != os.getpid():
            raise DeviceError("this loader opened CUDA before the process forked, and a fork cannot use it")
        carried = self._thread.submit(self._carry, self._bridge.cargo(batch))
        return lambda: self._bridge.rebuild(batch, carried.result())

    def _carry(self, cargo: Cargo) -> list[Any]:
        if count := len(self._dropped):
            # Whoever took an array by DLPack may read it on any stream. Only this thread is held up.
            self._renderer.device.synchronize_all()
            for _ in range(count):
                self._dropped.popleft()
        return self._bridge.carry(cargo, self._renderer, self._lend)

    def _lend(self, array: DeviceArray) -> DeviceArray:
        lent = _Lent(array.memory.address)
        weakref.finalize(lent, self._dropped.append, array.memory).atexit = False
        return replace(array, memory=lent)


def _checked_renderer(index: int) -> Renderer:
    renderer = Renderer(cupy_device.CupyDevice(index), threads=1)
    self_check(renderer, decoding=False)
    return renderer


class _Lent:
    """The base of every view of one array on the device, so it is collected after the last of them."""

    def __init__(self, address: int) -> None:
        self.address = address
