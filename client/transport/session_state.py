"""What a session says to the dispatcher and the pools.

The session tracks its unanswered tasks, sends them again whenever one may have been lost, and lets only one
answer to each through.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...protocol import messages as m
from ...protocol.connection import PULSE_S
from ...protocol.parts import Frame, Sender
from ..devices.worker_device import WorkerDevice
from ..workers.template import Template
from .dialling import SocketDialler
from .links import Link, Payload
from .missing_dependencies import MissingDependencyRouter, PartialAnswers
from .pool_links import PoolLinks
from .run import ABANDONED, Arrival, Run, WorkerStateLostError
from .stragglers import Stragglers
from .tenant import process_name
from .trials import Trials

log = logging.getLogger("feedline")

# How long to wait for a lost pool to return, as it may have a file or module that the others miss.
_RETURN_S = 10.0
_REPORT_S = 0.9 * PULSE_S  # A quiet session ticks on the dispatcher's pulses, which may come early.

Command = Run | m.Task | m.Close


@dataclass
class _RunState:
    """The session's record of one run."""

    run: Run
    pending: dict[int, m.Task] = field(default_factory=dict)
    partials: dict[int, PartialAnswers] = field(default_factory=dict)
    stragglers: Stragglers = field(default_factory=Stragglers)
    working_pools: set[str] = field(default_factory=set)  # The pools that have workers for it.

    def fail(self, error: BaseException) -> None:
        self.pending.clear()
        self.partials.clear()
        self.run.fail(error)


class SessionState:
    """The client's side of the protocol, as a state machine that tests can drive without sockets."""

    def __init__(
        self, session: str, worker_device: WorkerDevice, dialler: SocketDialler, clock: Callable[[], float]
    ) -> None:
        self.answers = 0
        self.pools: PoolLinks = PoolLinks(
            session, dialler, clock, self._on_pool_message, lambda link: self.trials.on_link_lost(link)
        )
        self.trials = Trials(self.pools, clock, announce=self._send, fail=self._fail_run)
        self._session = session
        self._worker_device = worker_device
        self._clock = clock
        self._runs: dict[str, _RunState] = {}
        self._closing: dict[str, _RunState] = {}  # Closed runs whose workers are still cleaning up.
        self._router = MissingDependencyRouter()
        self._to_dispatcher: Sender | None = None
        self._listed = False  # Whether this connection's dispatcher has said which pools it has.
        self._attached = m.AttachedPools(())  # As the dispatcher knows it.
        self._has_attached = False  # Whether this dispatcher may have placed a stateful worker.
        self._last_loss_at = -math.inf
        self._closed_runs_waited_s = 0.0
        self._received_bytes = 0
        self._progress: m.SessionTotals | None = None
        self._progress_at = -math.inf

    @property
    def has_runs(self) -> bool:
        return bool(self._runs)

    @property
    def has_pending_tasks(self) -> bool:
        return any(state.pending for state in self._runs.values())

    @property
    def has_no_pools(self) -> bool:
        """Whether a dispatcher is there, and says that it has none for this loader."""
        return self._listed and self.pools.is_empty

    def is_quiet(self) -> bool:
        """Whether nothing is about to fall due, so that one tick a second is enough."""
        for state in self._runs.values():
            run, number = state.run, state.run.awaited
            is_waiting = number in state.pending and state.stragglers.has_seen(number, run.waited_s)
            if state.partials or is_waiting:
                return False
        return self._listed and not self.pools.need_checks() and not self.trials.is_busy

    def _send(self, message: m.Message) -> None:
        if self._to_dispatcher is not None:
            self._to_dispatcher(message, ())

    def connect(self, to_dispatcher: Sender) -> None:
        self._to_dispatcher = to_dispatcher
        self._send(m.Hello(self._session, process_name()))
        for killer in self.trials.evidence.found:
            self._send(killer)
        for state in self._runs.values():
            if state.run.failure is None:
                self._send(state.run.spec)
                self._resubmit(state)

    def disconnect(self, reason: str) -> None:
        self._report_progress()
        self._send(m.Goodbye())
        self._to_dispatcher, self._progress, self._listed = None, None, False
        for state in self._runs.values():
            if state.run.has_stateful_workers and self._has_attached:
                state.fail(WorkerStateLostError(reason))
            elif self._has_attached:  # A pool may have died with the dispatcher.
                state.pending = {
                    number: m.replace(task, watched=True) for number, task in state.pending.items()
                }
        self.pools.clear()
        self.flush()
        self._attached, self._has_attached, self._last_loss_at = m.AttachedPools(()), False, self._clock()

    def _fail_run(self, run: str, error: Exception) -> None:
        if state := self._runs.get(run):
            state.fail(error)

    def _fail_all(self, error: BaseException) -> None:
        for state in self._runs.values():
            state.fail(error)

    def end(self, error: BaseException) -> None:
        self._fail_all(error)
        self.disconnect(str(error))
        for state in self._runs.values():
            state.run.ended.set()
        self._runs.clear()

    def on_command(self, command: Command) -> None:
        if isinstance(command, m.Task):
            state = self._runs.get(command.run)
            if state is not None and state.run.failure is None:
                state.pending[command.number] = command
                self._send(command)
        elif isinstance(command, Run):
            if not command.has_stateful_workers:
                self._router.last_resort.clear()  # What was missing may have been installed.
            self._runs[command.spec.run] = _RunState(command)
            self.trials.on_run(command.spec)
            self.flush()
            self._send(command.spec)
        else:
            if state := self._runs.pop(command.run, None):
                state.run.free_memory()
                self._closed_runs_waited_s += state.run.waited_s
                self._closing[command.run] = state
                self._note_ended_runs()
            self._send(command)

    def _note_ended_runs(self) -> None:
        for run, state in list(self._closing.items()):
            if state.working_pools.isdisjoint(self.pools.attached_message.pools):
                self._closing.pop(run).run.ended.set()

    def on_dispatcher_message(self, message: m.Message, frames: Sequence[Frame] = ()) -> None:
        match message:
            case m.Relay():
                self.pools.read_relayed(message, frames)
            case m.Pools():
                self.pools.add(self._worker_device.matching(message.pools))
                self._listed = True
                if self._last_loss_at > -math.inf:
                    self._last_loss_at = self._clock()
            case m.PoolJoined():
                self.pools.add(self._worker_device.matching((message.pool,)))
            case m.PoolKiller():
                self.trials.on_killer(message)
            case m.PoolLeft():
                self.pools.remove(message.pool)
            case m.Abandoned() if state := self._runs.get(message.run):
                if message.number is None:
                    state.fail(WorkerStateLostError(message.reason, message.crashed))
                elif message.number in state.pending:
                    reason = message.reason
                    self._settle(state, message.number, Arrival(lambda: reason, kind=ABANDONED))

    def flush(self) -> None:
        """Tell the dispatcher of changed links. Call it after a burst of events, to send one message."""
        changed, lost = self.pools.take_changes()
        attached = self._without_incomplete_pools(self.pools.attached_message)
        if changed or attached != self._attached:
            self._attached = attached
            self._has_attached |= bool(self._attached.pools)
            self._send(self._attached)
            for state in self._runs.values():
                if lost and not state.run.has_stateful_workers:  # A stateful task must never run twice.
                    self._resubmit(state)
                state.run.notify()
        if lost:
            self._last_loss_at = self._clock()
            self._note_ended_runs()

    def _without_incomplete_pools(self, attached: m.AttachedPools) -> m.AttachedPools:
        last_resort = self._router.last_resort
        if not last_resort:
            return attached
        if self._has_stateful_workers and (self.pools.usable() - last_resort or self._expects_pools_back):
            # A stateful worker cannot move, so it waits for a better pool that is still on its way.
            preferred = tuple(pool for pool in attached.pools if pool not in last_resort)
            return m.replace(attached, pools=preferred)
        return m.replace(attached, last_resort=tuple(sorted(last_resort)))

    @property
    def _expects_pools_back(self) -> bool:
        return self._clock() - self._last_loss_at < _RETURN_S

    @property
    def _has_stateful_workers(self) -> bool:
        return any(state.run.has_stateful_workers for state in self._runs.values())

    def tick(self) -> None:
        self.pools.check(may_switch=not self._has_stateful_workers)
        self.trials.tick(listed=self._listed)
        if not self._expects_pools_back and (error := self.pools.hopeless()):
            self._fail_all(error)
        for state in self._runs.values():
            self._hedge(state)
            for number in list(state.partials):
                self._settle_partial(state, number)
        if self._clock() - self._progress_at >= _REPORT_S:
            self._report_progress()

    def _resubmit(self, state: _RunState) -> None:
        """Send all unanswered tasks again. The dispatcher ignores those that it still has."""
        for task in state.pending.values():
            self._send(task)

    def _hedge(self, state: _RunState) -> None:
        run, number = state.run, state.run.awaited
        if number is None or number not in state.pending or not run.hedges:
            return
        if self.trials.holds_back(run.spec.run, number):
            return
        if copies := state.stragglers.copies_wanted(number, run.waited_s):
            self._send(m.Hedge(run.spec.run, number, copies))

    def _report_progress(self) -> None:
        waited_s = self._closed_runs_waited_s + sum(state.run.waited_s for state in self._runs.values())
        progress = m.SessionTotals(self._worker_device.kind, waited_s, self._received_bytes)
        if self._listed and progress != self._progress:
            self._progress, self._progress_at = progress, self._clock()
            self._send(progress)

    def _on_pool_message(self, link: Link, message: m.Message, payload: Payload) -> None:
        match message:
            case m.Batch() if state := self._runs.get(message.run):
                self.answers += 1
                self._received_bytes += len(message.result.value.pickle) + message.result.value.extent
                if message.number in state.pending:  # Otherwise another copy came first.
                    self._receive(state, link, message, payload)
            case m.Working() if state := self._runs.get(message.run):
                state.run.working = True
                state.working_pools.add(link.pool.id)
                self.trials.on_job_ended(link, message.run, finished=True)
                state.run.notify()
            case m.Closed() if state := self._runs.get(message.run) or self._closing.get(message.run):
                state.working_pools.discard(link.pool.id)
                self.trials.on_job_ended(link, message.run, finished=False)
                self._note_ended_runs()
            case m.Overdue() if state := self._runs.get(message.run):
                if message.number in state.pending:
                    state.run.overdue[message.number] = message, link.pool.name
            case m.WorkerDied() if state := self._runs.get(message.run):
                worker = link.pool.id, message.worker
                if worker not in state.run.deaths and not state.run.is_stream:
                    log.warning(
                        "worker %d of pool %s is replaced, and any state that the dataset kept in it starts "
                        "afresh: %s",
                        message.worker,
                        link.pool.name,
                        message.cause,
                    )
                state.run.deaths[worker] = message.signal
            case m.NeedJob() if state := self._state_of_job(message.digest):
                send_job = functools.partial(self._send_job, link, message.digest)
                self.trials.on_job_wanted(link, state.run.spec, send_job)
            case m.Attached():
                self.trials.on_attached(link)
            case m.Asking() if state := self._runs.get(message.run):
                self.trials.on_asking(link, state.run.spec, message)
            case m.StepEnded():
                self.trials.on_step_ended(link, message)
            case m.Isolated():
                self.trials.on_isolated(link, message.ticket)
            case m.Draining():
                link.send(message)

    def _state_of_job(self, digest: str) -> _RunState | None:
        return next((state for state in self._runs.values() if state.run.spec.digest == digest), None)

    def _send_job(self, link: Link, digest: str) -> None:
        state = self._state_of_job(digest)
        if state is None:
            return
        if not isinstance(state.run.job_source, Template):
            link.send_job(state.run.job_source.snapshot)
        elif not state.run.job_source.lend_to(link.pool):
            state.fail(WorkerStateLostError("the fork of the trainer that workers start from has died"))

    def _receive(self, state: _RunState, link: Link, batch: m.Batch, payload: Payload) -> None:
        number, partial = batch.number, state.partials.get(batch.number)
        arrival = state.run.arrival_of(batch, link, payload)
        arrival.retried += len(partial.answers) if partial else 0
        if not arrival.report.missing:
            if arrival.kind != m.ERROR:
                state.stragglers.note_batch(batch.took_s)
                self._router.note_success(link.pool, partial)
            self._settle(state, number, arrival)
        elif not state.run.has_stateful_workers:
            partial = state.partials[number] = self._router.record(partial, link.pool, arrival)
            if not self._settle_partial(state, number):
                state.pending[number] = m.replace(state.pending[number], avoid=tuple(partial.answers))
                self._send(state.pending[number])
        elif reason := self._router.why_workers_move(link.pool, arrival, self.pools.usable()):
            state.fail(WorkerStateLostError(reason))
        else:
            self._settle(state, number, arrival)

    def _settle_partial(self, state: _RunState, number: int) -> bool:
        """Settle on a partial answer if no pool is left to ask or likely to return. Returns whether so."""
        partial, pools, now = state.partials[number], self.pools.usable(), self._clock()
        if not pools or not pools <= partial.answers.keys():
            partial.all_asked_since = None
            return False
        if partial.all_asked_since is None:
            partial.all_asked_since = now
        if now - min(self._last_loss_at, partial.all_asked_since) < _RETURN_S:
            return False
        self._settle(state, number, self._router.verdict(partial))
        return True

    def _settle(self, state: _RunState, number: int, arrival: Arrival) -> None:
        state.partials.pop(number, None)
        state.run.overdue.pop(number, None)
        state.run.deliver(number, arrival)
        if state.pending.pop(number).avoid:  # It may be waiting for a pool that will never come.
            self._send(m.Withdraw(state.run.spec.run, number))
