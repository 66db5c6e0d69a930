"""One loader's two devices: its workers', and the one that its batches are delivered on.

Both are opened when the first epoch starts, because a rank has chosen its GPU by then.
"""

from __future__ import annotations

from typing import Any

from ...job import registry
from ...job.options import Wording
from ...job.report import Note, remark
from ...job.spec import Job
from ...system.device_names import AUTO, CPU, CUDA, describe_size, parse_device
from ..loaders.front_end import FrontEnd
from ..loaders.options import LoaderOptions
from .delivery import Delivery, current_gpu, kind_of, open_delivery
from .worker_device import WorkerDevice


class Devices:
    """Opens one loader's devices on first use, and keeps them from one epoch to the next."""

    def __init__(self, framework: str, options: LoaderOptions, worded: Wording) -> None:
        kind_of(framework, options.device)  # A mistyped device fails here.
        if parse_device("worker_device", options.worker_device)[1] is not None and options.service():
            named = worded(f"worker_device={options.worker_device!r}")
            raise ValueError(f"{named} names one GPU, but a service's pools choose their own: use 'cuda'")
        self._worded = worded
        self._framework = framework
        self._deliveries: dict[tuple[str, int | None], Delivery] = {}
        self._worker_devices: dict[tuple[str, bool], WorkerDevice] = {}

    def delivery(self, device: Any) -> Delivery | None:
        kind, index = kind_of(self._framework, device)
        if kind == CPU:
            return None
        key = kind, current_gpu() if kind == CUDA and index is None else index
        if key not in self._deliveries:
            self._deliveries[key] = open_delivery(self._framework, *key)
        return self._deliveries[key]

    def worker_device(self, front: FrontEnd, job: Job) -> WorkerDevice:
        """Settle `worker_device` once, so that all the loader's epochs come from one kind of device."""
        on_service = front.service is not None and not (front.in_process or front.threads)
        key = str(front.options.worker_device), on_service
        if key not in self._worker_devices:
            self._worker_devices[key] = self._choose_worker_device(front, job, on_service)
        return self._worker_devices[key]

    def _choose_worker_device(self, front: FrontEnd, job: Job, on_service: bool) -> WorkerDevice:
        kind, index = parse_device("worker_device", front.options.worker_device)
        worker_device = WorkerDevice(kind, worded=self._worded)
        if kind == CPU:
            return worker_device
        if job.scaled_decode:
            worker_device.do_without_cuda("scaled_decode=True decodes on the CPU")
        elif kind == AUTO and not on_service and (front.threads or front.num_workers <= 0):
            worker_device.do_without_cuda("the loader has no worker processes")
        elif kind == AUTO and not registry.compiler().gains_from_gpu(job):
            worker_device.do_without_cuda(
                "a GPU gains only where image files are read and every step has a kernel"
            )
        elif not on_service:
            if index is None:
                delivered_on, index = kind_of(self._framework, front.options.device)
                index = index if delivered_on == CUDA and index is not None else current_gpu()
            worker_device.open_stage(index, job.framework)
        return worker_device

    def explain(self, front: FrontEnd, job: Job) -> list[Note]:
        """The notes for `explain()`. This opens the devices, so it raises whatever an epoch would."""
        worker_device, notes = self.worker_device(front, job), []
        if worker_device.kind == AUTO:
            notes.append(
                remark("Workers will use CUDA if the service has a CUDA pool when the first epoch starts.")
            )
        elif worker_device.why_not_cuda:
            notes.append(remark(f"Workers use the CPU and not CUDA, because {worker_device.why_not_cuda}."))
        elif worker_device.kind == CUDA:
            where = "in one process on each CUDA pool"
            if (stage := worker_device.stage) and stage.memory_limit:
                limit = describe_size(stage.memory_limit)
                where = f"in the trainer's process on cuda:{stage.device.index}, within {limit}"
            notes.append(remark(f"CPU workers feed a GPU stage, which runs {where}."))
            notes += registry.compiler().explain_gpu(job)
        if delivery := self.delivery(front.options.device):
            notes.append(remark(delivery.note))
        return notes

    def close(self) -> None:
        users: list[Delivery | WorkerDevice] = [*self._deliveries.values(), *self._worker_devices.values()]
        for user in users:
            if user.stage is not None:
                user.stage.close()
        self._deliveries.clear()
