"""One machine's share of the service: it runs leased tasks on workers and hands trainers the results.

It never unpickles anything, so no job can harm it or, through it, another job.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import socket
from collections.abc import Callable

from ..protocol import messages as m
from ..protocol.keys import Key
from ..protocol.launch import python_version, start_method
from .crew import Crew
from .loop import Ticker
from .outlets import Outlet, Outlets
from .templates import Template, Templates

_EXPIRY_INTERVAL_S = 1.0


class Pool:
    def __init__(
        self,
        *,
        workers: int,
        key: Key,
        folder: str,
        endpoint: str | None,
        advertise: str,
        gpu: m.GpuShare | None = None,
        importer_linger_s: float = 60.0,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._send: Callable[[m.Message], None] | None = None
        self._sessions: dict[str, Outlet] = {}
        self._specs: dict[str, m.Open] = {}
        self._crews: dict[str, Crew] = {}  # By run, longest unserved first.
        self._last_used: dict[Outlet, Template] = {}  # Kept for the trainer's next epoch.
        self._pump_due = False
        self._gpu = gpu
        # A mere import may initialise CUDA, and no fork of that process could use it.
        fork = start_method() == "fork" and gpu is None
        self._templates = Templates(fork=fork, importer_linger_s=importer_linger_s, on_change=self._pump_soon)
        self._outlets = Outlets(folder, endpoint, key, self)
        self._ticker = Ticker(_EXPIRY_INTERVAL_S, self._templates.expire)
        self.info = m.PoolInfo(
            id=secrets.token_hex(8),
            name=f"{socket.gethostname()}/{os.getpid()}",
            workers=workers,
            python=python_version(),
            local_path=os.fsencode(self._outlets.local_path),
            host=advertise,
            port=self._outlets.port,
            device="cpu" if gpu is None else f"cuda:{gpu.index}",
        )

    def register(self, send: Callable[[m.Message], None]) -> None:
        self._send = send
        send(m.Register(self.info))

    def unregister(self) -> None:
        """The dispatcher has forgotten this pool's leases, or soon will."""
        self._send = None
        for run in list(self._specs):
            self._close_run(run)

    def on_dispatcher_message(self, message: m.Message) -> None:
        if isinstance(message, m.Lease):
            self._accept(message)
        elif isinstance(message, m.Open):
            self._specs[message.run] = message
        elif isinstance(message, m.Close):
            self._close_run(message.run)

    def on_attach(self, outlet: Outlet, session: str) -> None:
        self._sessions[session] = outlet
        outlet.send(m.Attached(self.info.id))

    def on_detach(self, outlet: Outlet) -> None:
        self._sessions = {session: other for session, other in self._sessions.items() if other is not outlet}
        for run in [run for run, crew in self._crews.items() if crew.outlet is outlet]:
            self._dismiss(run)
        if template := self._last_used.pop(outlet, None):
            self._templates.release(template, outlet, linger=True)

    def on_job(self, digest: str, job: int | OSError) -> None:
        self._templates.supply(digest, job)

    def on_slot_dropped(self, outlet: Outlet, slot_id: int) -> None:
        if self._outlets.is_local(outlet):
            outlet.send(m.Forget(slot_id))
        for crew in self._crews.values():
            if crew.outlet is outlet:
                crew.forget_slot(slot_id)

    def _report(self, outcome: m.Done | m.Lost) -> None:
        if self._send is not None:
            self._send(outcome)
        self._pump_soon()

    def _accept(self, lease: m.Lease) -> None:
        spec = self._specs.get(lease.task.run)
        outlet = self._sessions.get(spec.session) if spec else None
        if spec is None or outlet is None:
            return  # The trainer lost its link. It tells the dispatcher, which takes the lease back.
        crew = self._crews.get(spec.run)
        if crew is None:
            crew = self._crews[spec.run] = Crew(
                spec,
                self._template_for(spec, outlet),
                outlet,
                size=spec.max_workers or self.info.workers,
                local=self._outlets.is_local(outlet),
                gpu=self._gpu,
                report=self._report,
            )
        crew.queue.append(lease)
        self._pump_soon()

    def _template_for(self, spec: m.Open, outlet: Outlet) -> Template:
        template = self._templates.acquire(spec, spec.run)
        if template.job is None and not template.death:
            outlet.send(m.NeedJob(spec.digest))
        template.users.add(outlet)
        earlier = self._last_used.get(outlet)
        self._last_used[outlet] = template
        if earlier is not None and earlier is not template:
            self._templates.release(earlier, outlet, linger=False)
        return template

    def _close_run(self, run: str) -> None:
        self._specs.pop(run, None)
        if run in self._crews:
            self._dismiss(run)

    def _dismiss(self, run: str) -> None:
        crew = self._crews.pop(run)
        crew.close()
        self._templates.release(crew.template, run, linger=True)
        self._pump_soon()

    def _pump_soon(self) -> None:
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        """Start tasks, the runs taking turns, until as many run as there are workers."""
        self._pump_due = False
        for crew in list(self._crews.values()):
            if crew.template.death and crew.queue:
                self._replace_template(crew, crew.template.death)
        turns = list(self._crews.values())
        while turns and sum(crew.running for crew in self._crews.values()) < self.info.workers:
            crew = turns.pop(0)
            if crew.start_one():
                self._crews[crew.spec.run] = self._crews.pop(crew.spec.run)
                turns.append(crew)

    def _replace_template(self, crew: Crew, cause: str) -> None:
        dead = crew.template
        if not dead.ready:  # The job itself may be what kills, so this counts as a try.
            lost, crew.queue = crew.queue, []
            for lease in lost:
                self._report(m.Lost(lease.id, cause))
        crew.template = self._template_for(crew.spec, crew.outlet)
        self._templates.release(dead, crew.spec.run, linger=False)
        self._pump_soon()

    def close(self) -> None:
        self.unregister()
        self._ticker.close()
        self._templates.close()
        self._outlets.close()
