"""The worker processes that serve one run in one pool, and the leases that wait for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol import messages as m
from .outlets import Outlet
from .processes import Process
from .slots import Slot
from .templates import Template


@dataclass
class _Worker:
    process: Process
    holding: tuple[m.Lease, Slot] | None = None


class Crew:
    def __init__(
        self,
        spec: m.Open,
        template: Template,
        outlet: Outlet,
        *,
        size: int,
        local: bool,
        gpu: m.GpuShare | None,
        report: Callable[[m.Done | m.Lost], None],
    ) -> None:
        self.spec = spec
        self.template = template
        self.outlet = outlet
        self.queue: list[m.Lease] = []
        self.running = 0
        self._size = size
        self._processes = 1 if gpu else size  # Each would have a CUDA context of its own.
        self._local = local
        self._gpu = gpu
        self._report = report
        self._workers: dict[int, _Worker] = {}
        self._dead_lanes: dict[int, str] = {}

    def start_one(self) -> bool:
        """Hand the oldest lease that can run to a worker, if there is one."""
        if not self.template.ready or self.template.death:
            return False
        for lease in self.queue:
            worker_id = self._worker_for(lease.task.lane)
            if worker_id is not None:
                self.queue.remove(lease)
                self._start(lease, worker_id)
                return True
        return False

    def _worker_for(self, lane: int | None) -> int | None:
        if lane is not None:
            return None if lane in self._workers and self._workers[lane].holding else lane
        if len(self._workers) < self._processes and self.running == len(self._workers):
            return next(free for free in itertools.count() if free not in self._workers)
        return next((key for key, worker in self._workers.items() if not worker.holding), None)

    def _start(self, lease: m.Lease, worker_id: int) -> None:
        if lease.task.lane in self._dead_lanes:
            self._report(m.Lost(lease.id, self._dead_lanes[worker_id]))
            return
        try:
            worker = self._workers.get(worker_id) or self._hire(worker_id, lease.task.lane)
            slot = self.outlet.slots.take()
        except OSError as error:
            self._report(m.Lost(lease.id, f"DataLoader worker could not be started: {error}"))
            return
        worker.holding = lease, slot
        self.running += 1
        worker.process.send(m.Work(lease.task.order, slot.id), slot.descriptor)

    def _hire(self, worker_id: int, lane: int | None) -> _Worker:
        worker = self._workers[worker_id] = _Worker(self.template.start_worker())
        worker.process.on_message = lambda message: self._on_message(worker, message)
        worker.process.on_death = lambda cause: self._on_death(worker_id, lane, cause)
        worker.process.send(m.Begin(worker_id, self._size, self.spec.base_seed, self._local, self._gpu))
        return worker

    def _take_back(self, worker: _Worker) -> tuple[m.Lease, Slot] | None:
        held, worker.holding = worker.holding, None
        self.running -= held is not None
        return held

    def _on_message(self, worker: _Worker, message: m.Message) -> None:
        if isinstance(message, m.Result) and (held := self._take_back(worker)):
            lease, slot = held
            self.outlet.deliver(lease.task, message, slot)
            self._report(m.Done(lease.id))
        elif isinstance(message, m.Begun):
            self.outlet.send(m.Working(self.spec.run))

    def _on_death(self, worker_id: int, lane: int | None, cause: str) -> None:
        if lane is not None:
            self._dead_lanes[lane] = cause
        if held := self._take_back(self._workers.pop(worker_id)):
            lease, slot = held
            self.outlet.slots.drop(slot)
            self._report(m.Lost(lease.id, cause))

    def forget_slot(self, slot_id: int) -> None:
        for worker in self._workers.values():
            worker.process.send(m.Forget(slot_id))

    def close(self) -> None:
        workers, self._workers = self._workers, {}
        self.queue.clear()
        for worker in workers.values():
            worker.process.stop()
            if held := self._take_back(worker):
                worker.process.kill()
                self.outlet.slots.drop(held[1])
