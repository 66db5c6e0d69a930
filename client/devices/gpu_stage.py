"""The GPU stage of a private pool, which runs in the trainer's process and on the trainer's thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...gpu.batch_transform import transform_on_gpu
from ...gpu.stage import Stage
from ...job.batch_maker import adopt_arrays
from ...job.blame import note_culprit
from ...job.spec import BatchRequest, Job
from ...protocol.messages import Report
from ..transport.recycling import Recycler
from ..transport.run import Finish, Transfer
from .delivery import Chained, Delivery


class TrainerStage:
    """Takes one epoch's batches from the workers, through `stage`, to where the trainer wants them."""

    def __init__(self, job: Job, stage: Stage, delivery: Delivery | None, finish: Finish | None) -> None:
        assert stage.memory_limit is not None
        self._job, self._stage, self._delivery, self._finish = job, stage, delivery, finish
        self._stays_on_gpu = bool(delivery and delivery.stage and delivery.stage.device is stage.device)
        self._recycler = Recycler()
        self.workers_job = replace(job, defers=self._stays_on_gpu).for_gpu_stage(stage.memory_limit)

    def send(self, batch: Any, request: BatchRequest, report: Report) -> Transfer:
        if self._stays_on_gpu and self._job.batch_transform is None:
            return self._stage.start(batch)
        deliver: Callable[[Any], Any] = partial(self._deliver, request, report)
        if self._job.batch_transform is not None:
            return Chained(
                Chained(self._stage.start(batch), partial(self._transform, request, report)), deliver
            )
        if not report.gpu_decoded:
            return Chained(None, lambda _: deliver(batch))
        queued = self._stage.start_for_host(batch, self._recycler.allocate)
        return Chained(queued, lambda made: deliver(adopt_arrays(self._job.framework, made)))

    def _transform(self, request: BatchRequest, report: Report, batch: Any) -> Any:
        try:
            return transform_on_gpu(
                self._job, self._stage, batch, request, report, keep_on_gpu=self._stays_on_gpu
            )
        except Exception as error:
            note_culprit(error)
            raise

    def _deliver(self, request: BatchRequest, report: Report, batch: Any) -> Any:
        """Do the last steps, as the loader would for a batch from CPU workers."""
        if self._delivery is not None:
            return self._delivery.send(batch, request, report).take()
        return self._finish(batch) if self._finish else batch
