"""The iterator of a loader that has workers, whether on a private pool or a shared service."""

from __future__ import annotations

import itertools
import logging
import time
import weakref
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from typing import Any, NoReturn

from ..job.blame import StrayStopError
from ..job.failures import fresh, one_line
from ..job.spec import BatchRequest, Job, describe_indices
from ..protocol import messages as m
from ..protocol.limits import MAX_MESSAGE_BYTES
from ..samplers.mix_epoch import index_text
from ..serialise.first_batch.check import FirstBatchCheck
from ..streams.checkpoints import ReplayError
from ..streams.replay_notice import ReplayNotice
from .iterators import EpochIterator, Pacing
from .ordering.epoch import Epoch
from .transport.run import ABANDONED, Arrival, Run, Send, WorkerStateLostError
from .transport.session import Session
from .workers.fork_watch import NOTICE_S, ForkWatch
from .workers.template import Template

log = logging.getLogger("feedline")

_WINDOW_BYTES = 2 << 30
_MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES - 1024
_START_UP_ALLOWANCE_S = 60.0
_ATTACH_ALLOWANCE_S = 3.0
_POLL_S = 0.25
_SENT_AHEAD = 2  # Batches on their way to the trainer's device, beyond the one that it is given.
_FIRST_NOTICE_S = 5.0
_NOTICE_INTERVAL_S = 60.0
_LONG_WAIT_S = 30.0
_MAX_CRASHES = 3  # Of stateful workers, on the way to one batch.
_MAX_LOSSES = 10  # These include lost pools and links, as a sample can use up a machine's memory.
_USES_CUDA = "the dataset uses CUDA, which a fork cannot once the trainer has initialised it"
_STATE_IS_LOST = ", and any state that the dataset kept in the old ones starts afresh"

_Tasks = dict[int, tuple[BatchRequest, int | None]]  # By number, each with its stateful worker, if any.


class ServiceIterator(EpochIterator):
    """An iterator that keeps a window of tasks outstanding, and sends another for each batch it yields."""

    def __init__(
        self,
        job: Job,
        epoch: Epoch,
        pacing: Pacing,
        session: Session,
        new_run: Callable[[], Run],
        leave_forks: Callable[[str], bool],
        check: FirstBatchCheck | None,
        watch: ForkWatch | None,
        owner: object,
    ) -> None:
        super().__init__(epoch)
        self._job = job
        self._pacing = pacing
        self._session = session
        self._new_run = new_run
        self._leave_forks = leave_forks
        self._watch = watch
        self._check = check  # Until the first batch has come.
        self._as_sent: dict[int, BatchRequest] = {}  # For the check: requests with their checkpoints.
        self._owner = owner  # Collecting it would close the session.
        self._numbers = itertools.count()
        self._outstanding: _Tasks = {}
        # Tasks of an epoch that was cut short. Their batches are dropped, but their draws still count.
        self._left_over: _Tasks = {}
        self._stale: set[int] = set()  # Tasks whose answers are of no use at all.
        self._batch_bytes = 1
        self._poll_s = min(_POLL_S, pacing.timeout_s / 10 or _POLL_S)
        self._stuck_at: tuple[int, int] | None = None  # The oldest task and the findings, at the last loss.
        self._losses = self._crashes = 0
        self._failure: BaseException | None = None
        self._open_run()
        self.restart(epoch)

    def _open_run(self) -> None:
        self._run = self._new_run()
        self._run.is_being_checked = self._check is not None
        self._last_task_of: dict[int, int] = {}
        self._close = weakref.finalize(self, _end_work, self._session, self._run)
        self._session.post(self._run)

    @property
    def usable(self) -> bool:
        """Whether it can begin another epoch. This may compare large shared values, so ask once an epoch."""
        can_go_on = isinstance(self._run.failure, WorkerStateLostError | None)
        return self._close.alive and can_go_on and self._session.usable and self._run.job_source.is_current()

    @property
    def base_seed(self) -> int:
        """The base seed that the workers began with."""
        return self._run.spec.base_seed

    def restart(self, epoch: Epoch) -> None:
        """Begin an epoch on the same workers. As under torch, they finish what they were given first."""
        self.epoch = epoch
        if self._run.spec.replaces_workers:
            self._left_over |= self._outstanding
        else:
            self._stale.update(self._outstanding)
        self._outstanding.clear()
        self._exhausted = False
        self._fill()

    @property
    def closed(self) -> bool:
        return not self._close.alive

    def close(self) -> None:
        if self._check is not None:
            self._check.close()
        self._close()

    _shutdown_workers = close  # torch's name, which programs call although it is private.

    def _next_batch(self) -> tuple[Any, m.Report, Arrival]:
        assignment = self.epoch.assignment
        while self._left_over:
            number = self._await_arrival(self._left_over, in_order=True)
            if self._check is not None:
                self._check_first_batch(number, *self._left_over[number])
            _, worker_id = self._left_over.pop(number)
            assignment.advance(worker_id, self._run.arrived.pop(number).report.checkpoint)
        while self._outstanding or self._failure or self._fill():
            number = self._await_arrival(self._outstanding, in_order=self._pacing.in_order)
            if self._run.arrived[number].report.used_cuda and self._leave_forks(_USES_CUDA):
                self._watch = None
                self._replace_run()
                continue
            if self._watch is not None and self._leave_stopped_forks():
                continue
            if self._check is not None:
                self._check_first_batch(number, *self._outstanding[number])
            if self._ask_again_if_declined(number):
                continue
            request, worker_id = self._outstanding.pop(number)
            arrival = self._run.arrived.pop(number)
            self._batch_bytes = max(self._batch_bytes, arrival.size)
            self.epoch.take(request)
            assignment.take(worker_id, is_end=arrival.kind == m.END)
            assignment.advance(worker_id, arrival.report.checkpoint)
            self._fill()
            if arrival.kind != m.END:
                return self._open(arrival, request), arrival.report, arrival
        if not self._pacing.persistent:
            self.close()
        raise StopIteration

    def _check_first_batch(self, number: int, request: BatchRequest, worker_id: int | None) -> None:
        if self._run.arrived[number].kind == m.END:  # Another worker's stream may have a batch.
            return
        check, self._check = self._check, None
        assert check is not None
        if self._job.stream:
            request = self._as_sent[number]
        elif worker_id is not None:
            request = request._replace(resume=self.epoch.assignment.checkpoints[worker_id])
        self._as_sent.clear()
        self._run.is_being_checked = False
        if difference := check.run(request, worker_id, self._run.arrived[number]):
            self._give_up(difference)

    def _ask_again_if_declined(self, number: int) -> bool:
        """Wait for any GPU's work on the batch. If the GPU declines it, ask the CPU and return True."""
        arrived = self._run.arrived
        if self._run.send is not None:
            self._send_ahead(number, self._run.send)
        if number in arrived and not arrived[number].wait_and_check_declined():
            return False
        worker_id = self._outstanding[number][1]
        self.epoch.assignment.rewind(worker_id)  # The CPU may draw differently, if a sample fails.
        outstanding = {}
        for old, (request, its_worker) in self._outstanding.items():
            declined = its_worker == worker_id and old in arrived and arrived[old].wait_and_check_declined()
            # A stateful worker's later tasks are sent again too, all at once so that they overlap.
            if declined or (worker_id is not None and its_worker == worker_id):
                new = next(self._numbers)
                self._post(new, request._replace(on_cpu=declined), worker_id)
                self._stale.add(old)
                outstanding[new] = request, worker_id
            else:
                outstanding[old] = request, its_worker
        self._outstanding = outstanding
        return True

    def _send_ahead(self, first: int, send: Send) -> None:
        arrived = self._run.arrived
        upcoming = self._outstanding if self._pacing.in_order else list(arrived)
        later = (number for number in upcoming if number != first and number in self._outstanding)
        for number in (first, *itertools.islice(later, _SENT_AHEAD)):
            if arrival := arrived.get(number):
                arrival.send(send, self._outstanding[number][0])

    def _open(self, arrival: Arrival, request: BatchRequest) -> Any:
        if arrival.kind == ABANDONED:
            raise RuntimeError(f"{arrival.take()} at loading {describe_indices(self._job, request.indices)}")
        try:
            if arrival.kind == m.ERROR:
                raise arrival.take().rebuild(self._run.job_source.codec)
            return arrival.take()
        except ReplayError as error:
            self._give_up(error)
        except StopIteration as error:  # From worker_init_fn, say. It would end the loop without a word.
            culprit = describe_indices(self._job, request.indices)
            raise StrayStopError.at(culprit) from error

    def _window(self) -> int:
        pacing = self._pacing
        if self._run.spec.max_workers is not None:
            return pacing.prefetch
        workers = max(sum(pool.workers for pool, _ in self._session.state.pools.attached), 1)
        wanted = -(-pacing.prefetch * workers // pacing.workers)
        return min(wanted, max(_WINDOW_BYTES // self._batch_bytes, 2))

    def _fill(self) -> bool:
        """Pull the sampler, here on the trainer's thread. Returns whether anything is outstanding."""
        window, assignment = self._window(), self.epoch.assignment
        while len(self._outstanding) < window and assignment.live and not self._exhausted:
            request = self.epoch.next_request()
            if request is None:
                self._exhausted = True
            else:
                self._submit(request)
        return bool(self._outstanding)

    def _submit(self, request: BatchRequest) -> None:
        number, busy = next(self._numbers), (worker_id for _, worker_id in self._outstanding.values())
        worker_id = self.epoch.assignment.assign(busy, in_order=self._pacing.in_order)
        try:
            self._post(number, request, worker_id)
        except Exception:
            self.epoch.take(request)
            self.epoch.assignment.unassign()
            raise
        self._outstanding[number] = request, worker_id

    def _post(
        self, number: int, request: BatchRequest, worker_id: int | None, *, watched: bool = False
    ) -> None:
        request = self.epoch.assignment.addressed(request, worker_id)
        if self._check is not None:
            self._as_sent[number] = request
        pickled = self._run.job_source.encode_request(request)
        if len(pickled) > _MAX_REQUEST_BYTES:
            raise ValueError(
                f"one batch's indices take {len(pickled):,} bytes, over the limit of {_MAX_REQUEST_BYTES:,}: "
                "keep the data in the dataset, and yield keys to it from the sampler"
            )
        if worker_id is None:
            self._session.post(m.Task(self._run.spec.run, number, None, pickled, (), None, watched))
            return
        try:
            after, self._last_task_of[worker_id] = self._last_task_of.get(worker_id), number
            self._session.post(m.Task(self._run.spec.run, number, worker_id, pickled, (), after, watched))
        except BaseException:  # The worker's next task would wait for this one, which may not have been sent.
            self._run.fail(WorkerStateLostError("the trainer was interrupted while it asked for a batch"))
            raise

    def _arrived_number(self, tasks: _Tasks, in_order: bool) -> int | None:
        if not self._session.owned_here:
            raise RuntimeError("this iterator belongs to the parent process: call iter(loader) after a fork")
        arrived = self._run.arrived
        if self._stale:
            self._stale = {number for number in self._stale if arrived.pop(number, None) is None}
        if not self._close.alive or self._session.closed:
            return None
        if in_order:
            oldest = next(iter(tasks))
            return oldest if oldest in arrived else None
        return next((number for number in list(arrived) if number in tasks), None)

    def _await_arrival(self, tasks: _Tasks, *, in_order: bool) -> int:
        began = progressed_at = time.monotonic()
        notice_at = began + _FIRST_NOTICE_S
        progress, has_told, replay_notice = None, False, ReplayNotice()
        while (number := self._arrived_number(tasks, in_order)) is None:
            self._check_alive()
            now = time.monotonic()
            if progress != (progress := (len(self._run.arrived), len(self._stale), self._run.working)):
                progressed_at = now
            self._check_timeout(now - progressed_at)
            if now >= notice_at and self._session.state.has_no_pools:
                notice_at = now + _NOTICE_INTERVAL_S
                kind = self._session.worker_device.kind
                log.warning(
                    "waiting for workers: the service has none whose device is %s. "
                    "Add some with `feedline worker ADDRESS --device %s`",
                    kind,
                    kind,
                )
            elif any(self.epoch.assignment.replaying):
                replay_notice.tell(*_replay_progress(tasks, self._run, self.epoch.assignment.replaying))
            elif now - began > _LONG_WAIT_S and not has_told and not self._session.state.has_no_pools:
                has_told = True
                log.warning("%s", _describe_wait(self._job, tasks, self._run, now - began))
            self._fill()  # The window grows as pools join.
            self._run.wait(self._poll_s, next(iter(tasks)))
        return number

    def _check_alive(self) -> None:
        failure, is_open = self._failure or self._run.failure, self._close.alive and not self._session.closed
        if isinstance(failure, WorkerStateLostError) and is_open:
            if not self._leave_stopped_forks():
                self._replace_workers(failure)
        elif failure := failure or self._session.failure:
            self._give_up(failure)
        elif not is_open:
            raise RuntimeError("the loader was closed")
        else:
            self._leave_stopped_forks()

    def _leave_stopped_forks(self) -> bool:
        """Go on in fresh processes if a library has stopped a fork. Returns whether it did."""
        if self._watch is None or not (cause := self._watch.trouble(self._run)):
            return False
        self._watch = None
        if not self._leave_forks(cause):
            return False
        log.warning(
            "%s. Fresh processes go on, with the dataset by pickle and none of the trainer's other state. "
            'Pass multiprocessing_context="spawn" to begin with them, or "fork" to keep forks',
            cause,
        )
        self._replace_run()
        return True

    def _give_up(self, failure: BaseException) -> NoReturn:
        self._failure = fresh(failure)
        self.close()
        raise fresh(failure)

    def _replace_workers(self, loss: WorkerStateLostError) -> None:
        oldest = next(iter(self._left_over or self._outstanding))
        if (stuck_at := (oldest, self._session.state.trials.findings)) != self._stuck_at:
            self._stuck_at, self._losses, self._crashes = stuck_at, 0, 0
        self._losses += 1
        self._crashes += loss.crashed
        if self._crashes >= _MAX_CRASHES or self._losses >= _MAX_LOSSES:
            message = (
                f"{loss}. The workers were lost {self._losses} times before the same batch, so the epoch "
                "cannot go on. Run with num_workers=0 and `python -X faulthandler` to see where a crash "
                "happens"
            )
            self._give_up(RuntimeError(message))
        afresh = _STATE_IS_LOST if self._run.spec.runs_user_code and not self._job.stream else ""
        log.warning("%s; new workers go on from where its epoch had got to%s", loss, afresh)
        self._replace_run()

    def _replace_run(self) -> None:
        """Open a run on new processes, and ask it for everything that has not been taken."""
        old, close_old = self._run, self._close
        self._open_run()  # This comes first, because a session with no run does not reconnect.
        close_old.detach()
        self._session.close_run(old)
        if isinstance(old.job_source, Template) and old.job_source is not self._run.job_source:
            old.job_source.close()
        self._stale.clear()
        self.epoch.assignment.lose_processes()
        for number, (request, worker_id) in (self._left_over | self._outstanding).items():
            self._post(number, request, worker_id, watched=True)  # It may be what took the pool down.

    def _check_timeout(self, waited_s: float) -> None:
        """Raise after `timeout`. Workers' start-up does not count, as torch's workers have none."""
        timeout_s = self._pacing.timeout_s
        allowance_s = _START_UP_ALLOWANCE_S if self._session.state.pools.attached else _ATTACH_ALLOWANCE_S
        replaying = max(self.epoch.assignment.replaying)
        if self._run.working:
            allowance_s = 0 if self._watch is None else NOTICE_S
        if timeout_s and waited_s >= timeout_s * (1 + replaying) + allowance_s:
            raise self._pacing.timeout_error(f"DataLoader timed out after {timeout_s} seconds")


def _end_work(session: Session, run: Run) -> None:
    session.close_run(run)
    if isinstance(run.job_source, Template):
        run.job_source.close()


def _describe_wait(job: Job, tasks: _Tasks, run: Run, waited_s: float) -> str:
    """Say what the trainer is waiting for. `tasks` are the unanswered ones, oldest first."""
    overdue = run.overdue.copy()
    waited = f"the trainer has waited {waited_s:.0f} s for"
    number = next((number for number in (*tasks, *overdue) if number in overdue), None)
    if number is None:
        request, _ = next(iter(tasks.values()))
        what = one_line(describe_indices(job, request.indices))
        return f"{waited} {what}, which no worker has had for long: the workers are still starting, or busy"
    late, pool = overdue[number]
    what = _describe_sample(job, tasks[number][0], late.sample) if number in tasks else "an earlier batch"
    host = pool.rpartition("/")[0]
    return one_line(f"{waited} worker {late.worker} (pid {late.pid} on {host}), which is loading {what}")


def _replay_progress(tasks: _Tasks, run: Run, replaying: Sequence[int]) -> tuple[int | None, int]:
    """How many batches the slowest worker has replayed, if its pool has said, and out of how many."""
    reported = []
    for number, (late, _) in run.overdue.copy().items():
        request, worker_id = tasks.get(number, (None, None))
        if request is not None and worker_id is not None and replaying[worker_id] and late.sample is not None:
            size = len(request.indices) if isinstance(request.indices, Sized) else 1
            reported.append((late.sample // size, replaying[worker_id]))
    return min(reported, default=(None, max(replaying)))


def _describe_sample(job: Job, request: BatchRequest, position: int | None) -> str:
    if position is not None and job.stream:
        return f"item {position} of the stream"
    if position is not None and job.batched:
        with suppress(TypeError, LookupError):  # `__getitems__` takes anything: a slice, say.
            return f"sample {index_text(request.indices[position - request.position])}"
    return describe_indices(job, request.indices)
