"""Settles `worker_device` as the CPU or CUDA, given the job and the pools that exist."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...gpu.errors import DeviceError
from ...job.options import Wording
from ...protocol import messages as m
from ...system.device_names import CPU, CUDA, memory_limit

if TYPE_CHECKING:
    from ...gpu.stage import Stage

log = logging.getLogger("feedline")


@dataclass(eq=False)
class WorkerDevice:
    """The kind of device that one loader's workers use: the CPU or CUDA."""

    kind: str  # AUTO only until a service has said which pools it has.
    stage: Stage | None = None  # For a private pool, whose GPU stage is in this process.
    why_not_cuda: str = ""
    worded: Wording = str
    _confirmed: bool = False

    def matching(self, pools: tuple[m.PoolInfo, ...]) -> tuple[m.PoolInfo, ...]:
        """The pools that may serve the job. The first call raises if CUDA is required and absent."""
        if self.stage is not None:
            return pools
        on_gpus = tuple(pool for pool in pools if pool.device != CPU)
        if not self._confirmed and self.kind != CPU:
            if on_gpus:
                self.kind = CUDA
            else:
                self.do_without_cuda(
                    "the service has no CUDA pool: add one with `feedline worker ADDRESS --device cuda:0`"
                )
        self._confirmed = True
        return on_gpus if self.kind == CUDA else tuple(pool for pool in pools if pool.device == CPU)

    def open_stage(self, index: int, framework: str) -> None:
        """Open a private pool's GPU stage on that GPU, or else do without CUDA."""
        from ...gpu.check import checked_stage

        try:
            self.stage, _ = checked_stage(index, framework, memory_limit())
        except DeviceError as error:
            self.do_without_cuda(str(error))
        else:
            self.kind = CUDA

    def do_without_cuda(self, reason: str) -> None:
        if self.kind == CUDA:
            raise DeviceError(self.worded(f"worker_device asks for CUDA, but {reason}")) from None
        self.kind, self.why_not_cuda = CPU, reason
        log.warning(
            "%s", self.worded(f"worker_device='auto' runs on the CPU and not on CUDA, because {reason}")
        )
