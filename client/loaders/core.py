"""The part of a loader that is the same for every framework."""

from __future__ import annotations

import copy
import functools
import logging
import warnings
from dataclasses import replace

from ...job import registry
from ...job.options import Wording
from ...job.owned_generators import OwnedGenerators, with_labels
from ...job.report import Note, remark
from ...job.spec import Job
from ...protocol.addresses import forces_tcp
from ...transforms.backends.choice import missing_native_reason
from ..devices.choice import Devices
from ..executor import RemoteExecutor, compiled
from ..iterators import InProcessIterator, Pacing
from ..ordering.epoch import Epoch, LatestEpoch
from ..service_iterator import ServiceIterator
from ..stats import Meter, Stats
from ..transport.run import Finish, Send
from ..workers.starter import StartMethod
from .epochs import Epochs
from .front_end import FrontEnd
from .options import LoaderOptions

log = logging.getLogger("feedline")


class LoaderCore:
    """Holds one loader's epochs, session and devices, and starts its iterators."""

    def __init__(self, framework: str, options: LoaderOptions, worded: Wording = str) -> None:
        """`worded` is applied to all advice. Under `feedline run`, it turns keywords into flags."""
        self.worded = worded
        self.epochs = Epochs()
        self.executor = RemoteExecutor()
        self._devices = Devices(framework, options, worded)
        self._framework = framework
        self._has_checked_scaling = self._has_checked_order = False

    def copy(self) -> LoaderCore:
        """The core for a copy of the loader. It has its own workers, so closing it leaves these running."""
        core = LoaderCore(self._framework, LoaderOptions())
        core.epochs = copy.copy(self.epochs)
        core.epochs.latest, core.epochs.mix_place = LatestEpoch(), copy.copy(self.epochs.mix_place)
        return core

    def close(self) -> None:
        self.executor.close()
        self._devices.close()

    def stats(self) -> Stats:
        stats = (self.epochs.latest.meter or Meter()).stats()
        return Stats(stats, advice=self.worded(stats["advice"]))

    def start_method(self, front: FrontEnd) -> StartMethod:
        return self.executor.starter.method(front.asked_start_method(), front.job())

    def explain(self, front: FrontEnd) -> str:
        return self.worded("\n".join(map(str, self.epochs.latest.traces.report(self.plan(front)))))

    def plan(self, front: FrontEnd) -> list[Note]:
        """The notes on the loader that need nothing to have run."""
        job = front.job()
        compiler_notes, notes = registry.compiler().explain(job), [remark(self._describe_location(front))]
        if not (front.in_process or front.threads):
            method = self.start_method(front)
            notes.append(remark(method.describe()))
            if not method.forks:
                notes.append(remark(self.executor.checks.describe()))
        notes += map(remark, self.epochs.describe_order(front))
        return [*notes, *compiler_notes, *self._devices.explain(front, job)]

    def _describe_location(self, front: FrontEnd) -> str:
        if front.threads and front.in_process:
            return "Runs on the trainer's thread, because threads cannot follow a seed."
        if front.threads:
            return f"Runs on {front.threads} threads of the trainer's process."
        if front.in_process:
            return "Runs in the trainer's process."
        if front.service is None:
            transport = "encrypted TCP" if forces_tcp() else "shared memory"
            return (
                f"Runs on a private pool of {max(front.num_workers, 1)} workers; batches come by {transport}."
            )
        pools = [f"{pool.name} ({pool.workers} workers, by {how})" for pool, how in self.executor.pools]
        return f"Runs on the service at {front.service}{': ' if pools else ''}{', '.join(pools)}."

    def iterate_in_process(self, front: FrontEnd, epoch: Epoch, finish: Finish | None) -> InProcessIterator:
        self._give_notices(front)
        job, finish, send = self._delivered(front, front.job_to_run(), finish)
        seeds_batches = epoch.seeded and not job.stream
        job = with_labels(job) if seeds_batches else job
        fused = self.compiled_here(front, job)
        # Search the job that a worker would get, which is uncompiled only if it has a worker_init_fn.
        owned = OwnedGenerators(job if job.worker_init_fn else fused, fused) if seeds_batches else None
        iterator = InProcessIterator(fused, epoch, finish, send, self.executor.keeper, owned)
        self.epochs.note_started(epoch)
        return iterator

    def compiled_here(self, front: FrontEnd, job: Job) -> Job:
        """The job compiled to run in the trainer's own process."""
        self._devices.worker_device(front, job)  # With worker_device="auto", this logs why the CPU is used.
        job = compiled(job)
        registry.compiler().follow_changes(job)
        return job

    def iterate_on_workers(
        self, front: FrontEnd, epoch: Epoch, pacing: Pacing, finish: Finish | None
    ) -> ServiceIterator:
        job = front.job_to_run()
        job = job if job.as_torch else with_labels(job)
        delivery = self._devices.delivery(front.options.device)
        worker_device = self._devices.worker_device(front, job)
        send: Send | None
        if worker_device.stage is None:
            job, finish, send = self._delivered(front, job, finish)
        else:
            from ..devices.gpu_stage import TrainerStage

            stage = TrainerStage(job, worker_device.stage, delivery, finish)
            job, finish, send = stage.workers_job, None, stage.send
        iterator = self.executor.start(front, job, epoch, pacing, worker_device, finish, send)
        self._give_notices(front)  # This is slow, so the workers are started first.
        self.epochs.note_started(epoch)
        return iterator

    def _give_notices(self, front: FrontEnd) -> None:
        _warn_if_slow()
        job = front.job()
        registry.compiler().warn_if_unfused(job, self.worded)
        if not self._has_checked_order:
            self._has_checked_order = True
            if advice := self.epochs.why_order_is_slow(front):
                log.warning(advice)
        if job.scaled_decode and not self._has_checked_scaling:
            self._has_checked_scaling = True
            registry.compiler().warn_if_never_scaled(job, self.worded)

    def _delivered(
        self, front: FrontEnd, job: Job, finish: Finish | None
    ) -> tuple[Job, Finish | None, Send | None]:
        delivery = self._devices.delivery(front.options.device)
        if delivery is None:
            return job, finish, None
        if delivery.stage is None:
            return job, finish, delivery.send
        return replace(job, defers=True), None, delivery.send


@functools.cache
def _warn_if_slow() -> None:
    if reason := missing_native_reason():
        warnings.warn(reason, RuntimeWarning, stacklevel=5)
