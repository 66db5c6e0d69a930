"""The worker processes that serve one run in one pool, and the leases that wait for them."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol import messages as m
from .hints import Hints
from .outlets import Outlet
from .processes import Process
from .shares import Shares
from .stage_process import Holding, StageProcess
from .templates import Template

# A worker that was overtaken may hold a lock of the user's, so it gets a fair chance to finish.
_OVERTAKEN_GRACE_S = 10.0


@dataclass
class _Worker:
    process: Process
    hints: Hints
    holding: Holding | None = None


class Crew:
    def __init__(
        self,
        spec: m.Open,
        template: Template,
        outlet: Outlet,
        *,
        size: int,
        gpu: m.GpuShare | None,
        shares: Shares,
        report: Callable[[m.Done | m.Lost], None],
        on_idle: Callable[[], None],
    ) -> None:
        """`on_idle` is called when a worker is free although its lease is not yet answered."""
        self.spec = spec
        self.tenant = spec.tenant or spec.session
        self.template = template
        self.outlet = outlet
        self.queue: list[m.Lease] = []  # By task number, which is the order that the trainer needs them in.
        self.running = 0
        self._size = size
        self._gpu = gpu
        self._shares = shares
        self._report = report
        self._on_idle = on_idle
        self._workers: dict[int, _Worker] = {}
        self._stage: StageProcess | None = None
        self._dead_lanes: dict[int, str] = {}
        self._cancelled: dict[int, float] = {}  # When each such lease was.

    @property
    def owed(self) -> int:
        """How many batches are still to come from it."""
        return len(self.queue) + self.running + len(self.staged) - len(self._cancelled)

    @property
    def staged(self) -> list[m.Lease]:
        """The leases that have gone on from their workers to the GPU stage."""
        return self._stage.leases if self._stage else []

    def processes(self) -> list[Process]:
        stage = [self._stage.process] if self._stage else []
        return [*(worker.process for worker in self._workers.values()), *stage]

    def accept(self, lease: m.Lease) -> None:
        bisect.insort(self.queue, lease, key=lambda queued: queued.task.number)

    def cancel(self, lease_id: int) -> None:
        held = (worker.holding.lease for worker in self._workers.values() if worker.holding)
        if any(lease.id == lease_id for lease in itertools.chain(self.queue, held, self.staged)):
            self._cancelled[lease_id] = time.monotonic()

    def fail_queue(self, cause: str) -> None:
        lost, self.queue = self.queue, []
        for lease in lost:
            self._answer(m.Lost(lease.id, cause))

    def kill_the_overtaken(self) -> None:
        """A worker that hangs would otherwise be lost to the pool for the rest of the run."""
        for worker in self._workers.values():
            if (held := worker.holding) and (cancelled_at := self._cancelled.get(held.lease.id)):
                grace_s = max(_OVERTAKEN_GRACE_S, cancelled_at - held.since)
                if time.monotonic() - cancelled_at > grace_s:
                    worker.process.kill()

    def start_one(self) -> bool:
        """Hand the first lease that can run to a worker, if there is one."""
        if not self.template.can_start_workers:
            return False
        for place, lease in enumerate(self.queue):
            worker_id = self._worker_for(lease.task.lane)
            if worker_id is not None:
                self._start(self.queue.pop(self._place_for(worker_id, place)), worker_id)
                return True
            if lease.task.lane is None:
                break
        return False

    def hint(self) -> None:
        """Call once free workers have their leases, or one would be promised what another could start now."""
        queued = {lease.id for lease in self.queue}
        for worker in self._workers.values():
            told = worker.hints.lease
            if queued and worker.hints.wanted and worker.holding and (told is None or told.id not in queued):
                spare = self._first_not_hinted(but_to=worker)
                if spare is not None and self.queue[spare].task.lane is None:
                    worker.hints.tell(self.queue[spare])

    def _first_not_hinted(self, *, but_to: _Worker | None) -> int | None:
        others = (worker.hints.lease for worker in self._workers.values() if worker is not but_to)
        hinted = {lease.id for lease in others if lease is not None}
        return next((place for place, lease in enumerate(self.queue) if lease.id not in hinted), None)

    def _place_for(self, worker_id: int, first: int) -> int:
        """It leaves to other workers the leases that they are reading for, unless there is no other."""
        if self.queue[first].task.lane is not None:
            return first
        return self._first_not_hinted(but_to=self._workers.get(worker_id)) or first

    def _worker_for(self, lane: int | None) -> int | None:
        if lane is not None:
            return None if lane in self._workers and self._workers[lane].holding else lane
        if len(self._workers) < self._size and self.running == len(self._workers):
            return next(free for free in itertools.count() if free not in self._workers)
        return next((key for key, worker in self._workers.items() if not worker.holding), None)

    def _start(self, lease: m.Lease, worker_id: int) -> None:
        if lease.id in self._cancelled:  # Only now, so that a pool that is stuck is sent no more.
            self._answer(m.Done(lease.id))
            return
        if lease.task.lane in self._dead_lanes:
            self._answer(m.Lost(lease.id, self._dead_lanes[worker_id]))
            return
        try:
            if self._gpu is not None:
                self._live_stage()  # Now, so that it starts while the workers do.
            worker = self._workers.get(worker_id) or self._hire(worker_id, lease.task.lane)
            slot = self.outlet.slots.take()
        except OSError as error:
            self._answer(m.Lost(lease.id, f"DataLoader worker could not be started: {error}"))
            return
        worker.holding = Holding(lease, slot, time.monotonic())
        self.running += 1
        self._shares.start(self.tenant, worker.holding.since)
        worker.process.send(m.Work(lease.task.order, slot.id, lease.watched, lease.crashes), slot.descriptor)

    def _hire(self, worker_id: int, lane: int | None) -> _Worker:
        hints = Hints()
        try:
            worker = self._workers[worker_id] = _Worker(self.template.start_worker(), hints)
        except OSError:
            hints.close()
            raise
        worker.process.on_message = lambda message: self._on_message(worker, message)
        worker.process.on_death = lambda cause: self._on_death(worker_id, lane, cause)
        begin = m.Begin(worker_id, self._size, self.spec.base_seed, self.outlet.local, self._gpu)
        with hints.workers_end:
            worker.process.send(begin, hints.workers_end.fileno())
        return worker

    def _live_stage(self) -> StageProcess:
        if self._stage is None or self._stage.is_dead:
            self._stage = StageProcess(
                self.template.start_afresh(),
                self.outlet.slots,
                on_begun=lambda: self.outlet.send(m.Working(self.spec.run)),
                on_result=self._deliver,
                on_loss=lambda held, cause: self._answer(m.Lost(held.lease.id, cause)),
            )
            begin = m.Begin(0, self._size, self.spec.base_seed, self.outlet.local, self._gpu, is_stage=True)
            self._stage.process.send(begin)
        return self._stage

    def _answer(self, outcome: m.Done | m.Lost) -> None:
        self._cancelled.pop(outcome.lease, None)
        self._report(outcome)

    def _take_back(self, worker: _Worker) -> Holding | None:
        held, worker.holding = worker.holding, None
        if held is not None:
            self.running -= 1
            self._shares.stop(self.tenant, time.monotonic())
        return held

    def _on_message(self, worker: _Worker, message: m.Message) -> None:
        if isinstance(message, m.Result) and (held := self._take_back(worker)):
            (self._pass_to_stage if message.needs_gpu else self._deliver)(held, message)
        elif isinstance(message, m.Loading) and worker.holding:
            worker.holding.suspect = message.suspect
        elif isinstance(message, m.Begun) and self._gpu is None:
            self.outlet.send(m.Working(self.spec.run))

    def _pass_to_stage(self, held: Holding, made: m.Result) -> None:
        try:
            self._live_stage().finish(held, made)
        except OSError as error:
            self.outlet.slots.drop(held.slot)
            self._answer(m.Lost(held.lease.id, f"the GPU stage could not be given the batch: {error}"))
        self._on_idle()

    def _deliver(self, held: Holding, result: m.Result) -> None:
        lease, task, now = held.lease, held.lease.task, time.monotonic()
        if lease.id in self._cancelled:
            self.outlet.slots.put_back(held.slot)
        else:
            slot_id = held.slot.id if self.outlet.local and result.value.sizes else None
            took_s = now - held.since
            batch = m.Batch(task.run, task.number, result, slot_id, took_s, now, lease.retries, lease.hedged)
            self.outlet.deliver(batch, held.slot)
        self._answer(m.Done(lease.id))

    def _on_death(self, worker_id: int, lane: int | None, cause: str) -> None:
        if lane is not None:
            self._dead_lanes[lane] = cause
        worker = self._workers.pop(worker_id)
        worker.hints.close()
        if held := self._take_back(worker):
            self.outlet.slots.drop(held.slot)
            self._answer(m.Lost(held.lease.id, cause, held.suspect))

    def forget_slot(self, slot_id: int) -> None:
        for process in self.processes():
            process.send(m.Forget(slot_id))

    def close(self) -> None:
        workers, self._workers = self._workers, {}
        self.queue.clear()
        if self._stage is not None:
            self._stage.close()
        for worker in workers.values():
            worker.process.stop()
            worker.hints.close()
            if held := self._take_back(worker):
                worker.process.kill()
                self.outlet.slots.drop(held.slot)
