"""The GPU stage of a private pool, which runs in the trainer's process and on the trainer's thread."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from ..job import frameworks
from ..job.devices.batch_transform import transform_on_gpu
from ..job.devices.stage import Stage
from ..job.spec import Job, Order
from ..protocol.messages import Report
from .delivery import Delivery, Followed
from .recycling import Recycler
from .run import Finish, Send, Transfer


def through_gpu(job: Job, stage: Stage, delivery: Delivery | None, finish: Finish | None) -> tuple[Job, Send]:
    """The workers' share of `job`, and what takes their batches through `stage` to where they are to go."""
    assert stage.memory_limit is not None
    stays = delivery is not None and delivery.stage is not None and delivery.stage.device is stage.device
    recycler = Recycler()

    def hand_on(batch: Any, order: Order, report: Report) -> Any:
        if delivery is not None:
            return delivery.send(batch, order, report).take()
        return finish(batch) if finish else batch

    def send(batch: Any, order: Order, report: Report) -> Transfer:
        if stays and job.batch_transform is None:
            return stage.start(batch)
        onward = functools.partial(hand_on, order=order, report=report)
        if job.batch_transform is not None:
            transform = functools.partial(
                transform_on_gpu, job, stage, order=order, report=report, keep=stays
            )
            return Followed(Followed(stage.start(batch), transform), onward)
        if not report.gpu_decoded:
            return Followed(None, lambda _: onward(batch))
        images, *others = batch
        adopt = frameworks.get(job.framework).adopt
        return Followed(
            stage.start_for_host(images, recycler.allocate), lambda made: onward([adopt(made), *others])
        )

    return replace(job, defers=stays).for_gpu_stage(stage.memory_limit), send
