"""A worker's hold on its GPU: one context for one job, checked before it serves."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from ...protocol.messages import GpuShare
from ...transforms.cuda import cupy_device
from ...transforms.cuda.check import self_check
from ...transforms.cuda.device import DeviceMemoryError
from ...transforms.cuda.renderer import Renderer
from . import driver
from .bridges import BRIDGES, to_host
from .names import MEMORY_VARIABLE, describe_size
from .pending import wait_for_devices


class Station:
    def __init__(self, share: GpuShare, *, readers: int) -> None:
        """Raises DeviceError if the GPU cannot be used, or does not give what the CPU gives."""
        self._share = share
        self._gpu = driver.find_gpu(share.index)
        self.renderer = Renderer(cupy_device.CupyDevice(share.index, share.memory_bytes), threads=readers)
        try:
            self.verdict = self_check(self.renderer)
        except Exception as error:
            self.raise_if_out_of_memory(error)
            raise

    def transform(self, function: Callable[[Any], Any], batch: Any, framework: str, seed: int) -> Any:
        """Call `function` with the batch on the device, and bring its result back."""
        device, bridge = self.renderer.device, BRIDGES[framework](self._share.index)
        batch = bridge.rebuild(batch, bridge.carry(bridge.cargo(batch), self.renderer, lambda array: array))
        bridge.seed(seed)
        with device.for_user_code():
            self._prepare_libraries(seed)
            try:
                result = function(batch)
            finally:
                # It may have used any stream, and the next batch is given the memory of this one.
                wait_for_devices()
                device.synchronize_all()
            return to_host(result)

    def _prepare_libraries(self, seed: int) -> None:
        if cupy := sys.modules.get("cupy"):
            # Not `cupy.random.seed`, which would need cuRAND even if nothing draws.
            os.environ["CUPY_SEED"] = str(seed)
            cupy.random.reset_states()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.manual_seed(seed)
            fraction = min(self._share.memory_bytes / self._gpu.memory_bytes, 1.0)
            torch.cuda.set_per_process_memory_fraction(fraction, self._share.index)

    def raise_if_out_of_memory(self, error: Exception) -> None:
        """One error that names the way out, whichever library ran short."""
        # CuPy's class and torch's have this name, and nothing else in common.
        if isinstance(error, DeviceMemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise DeviceMemoryError(
                f"CUDA is out of memory on cuda:{self._share.index} ({self._gpu.name}), where a job may take "
                f"{describe_size(self._share.memory_bytes)}: use smaller batches, free some of the GPU, "
                f"or raise {MEMORY_VARIABLE} (--gpu-memory on a service)"
            ) from error
