"""What `iter(loader)` returns. Neither is a generator, as iteration goes on after an exception."""

from __future__ import annotations

import itertools
import logging
import time
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..job.blame import take_culprit
from ..job.failures import fresh
from ..job.fetch import Fetcher, adopt_arrays, describe_indices
from ..job.spec import Job, Order
from ..protocol import messages as m
from ..protocol.wire import MAX_MESSAGE_BYTES
from .epoch import Epoch
from .run import ABANDONED, Arrival, Finish, Run, Send
from .session import Session

log = logging.getLogger("feedline")

_WINDOW_BYTES = 2 << 30
_MAX_ORDER_BYTES = MAX_MESSAGE_BYTES - 1024
_START_UP_ALLOWANCE_S = 60.0
_ATTACH_ALLOWANCE_S = 3.0
_POLL_S = 0.25
_SENT_AHEAD = 2  # Batches on their way to the trainer's device, beyond the one that it is given.
_FIRST_NOTICE_S = 5.0
_NOTICE_INTERVAL_S = 60.0
_NOTE = "It was raised while loading"


class BatchIterator(Iterator[Any]):
    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._yielded = 0

    @abstractmethod
    def _next_batch(self) -> Any: ...

    def __next__(self) -> Any:
        batch = self._next_batch()
        self._yielded += 1
        if self._epoch.on_yield is not None:
            self._epoch.on_yield(self._yielded)
        return batch

    def __len__(self) -> int:
        return self._epoch.length()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled")


class InProcessIterator(BatchIterator):
    def __init__(self, job: Job, epoch: Epoch, finish: Finish | None, send: Send | None) -> None:
        super().__init__(epoch)
        self._framework = job.framework
        self._defers = job.defers
        self._finish = finish
        self._send = send
        self._fetcher = Fetcher(job)
        if job.stream:
            with epoch.isolated("stream", 0):
                self._fetcher.open_stream(epoch.shared_seed)

    def _next_batch(self) -> Any:
        order = self._epoch.next_order()
        if order is None:
            raise StopIteration
        try:
            with self._epoch.isolated("task", order.position):
                kind, batch = self._fetcher.fetch(order)
        except Exception as error:
            _note_culprit(error)
            raise
        if kind == m.END:
            raise StopIteration
        if kind == m.ARRAYS:
            batch = adopt_arrays(self._framework, batch, for_device=self._defers)
        batch = self._finish(batch) if self._finish else batch
        return self._send(batch)() if self._send else batch


def _note_culprit(error: Exception) -> None:
    """As `add_note`, which Python 3.10 lacks and frozen classes refuse. An earlier such note goes."""
    if culprit := take_culprit(error):
        notes = [note for note in vars(error).get("__notes__", ()) if not str(note).startswith(_NOTE)]
        vars(error)["__notes__"] = [*notes, f"{_NOTE} {culprit}."]


@dataclass(frozen=True)
class Pacing:
    workers: int  # Logical workers. A shared service's own count decides where there are no lanes.
    prefetch: int  # Batches asked for ahead, on those workers together.
    in_order: bool = True
    persistent: bool = False
    timeout_s: float = 0
    timeout_error: Callable[[str], Exception] = RuntimeError


class ServiceIterator(BatchIterator):
    """Keeps a window of tasks outstanding. A place in it is a credit, returned when a batch is yielded."""

    def __init__(
        self, job: Job, epoch: Epoch, pacing: Pacing, session: Session, run: Run, *, owner: object
    ) -> None:
        super().__init__(epoch)
        self._job = job
        self._pacing = pacing
        self._session = session
        self._run = run
        self._owner = owner  # Collecting it would close the session.
        self._numbers = itertools.count()
        self._outstanding: dict[int, tuple[Order, int | None]] = {}
        self._stale: set[int] = set()  # Tasks of an epoch that was cut short.
        self._batch_bytes = 1
        self._close = weakref.finalize(self, session.post, m.Close(run.spec.run))
        session.post(run)
        self.restart(epoch)

    @property
    def usable(self) -> bool:
        """Whether it can begin another epoch. This may compare large shared values, so ask once an epoch."""
        alive = self._close.alive and self._run.failure is None and self._session.usable
        return alive and self._run.shipment.is_current()

    @property
    def base_seed(self) -> int:
        """The one that its workers began with."""
        return self._run.spec.base_seed

    def restart(self, epoch: Epoch) -> None:
        """Begin an epoch on the same workers. As under torch, they finish what they were given first."""
        self._epoch, self._yielded = epoch, 0
        self._stale.update(self._outstanding)
        self._outstanding.clear()
        self._live_lanes = list(range(self._pacing.workers))
        self._lane_turns = itertools.cycle(range(self._pacing.workers))
        self._exhausted = False
        self._fill()

    def close(self) -> None:
        self._close()

    _shutdown_workers = close  # torch's name, which programs call although it is private.

    def _next_batch(self) -> Any:
        while self._outstanding or self._fill():
            number = self._await_arrival()
            order, lane = self._outstanding.pop(number)
            arrival = self._run.arrived.pop(number)
            self._batch_bytes = max(self._batch_bytes, arrival.size)
            if arrival.kind == m.END and lane in self._live_lanes:
                self._live_lanes.remove(lane)
            self._fill()
            if self._run.send is not None:
                self._send_ahead(arrival, self._run.send)
            if arrival.kind != m.END:
                return self._open(arrival, order)
        if not self._pacing.persistent:
            self.close()
        raise StopIteration

    def _send_ahead(self, arrival: Arrival, send: Send) -> None:
        arrival.send(send)
        arrived = self._run.arrived
        upcoming = self._outstanding if self._pacing.in_order else list(arrived)
        for number in itertools.islice(filter(self._outstanding.__contains__, upcoming), _SENT_AHEAD):
            if following := arrived.get(number):
                following.send(send)

    def _open(self, arrival: Arrival, order: Order) -> Any:
        if arrival.kind == ABANDONED:
            raise RuntimeError(f"{arrival.take()} at loading {describe_indices(self._job, order.indices)}")
        try:
            if arrival.kind == m.ERROR:
                raise arrival.take().rebuild(self._run.shipment.codec)
            return arrival.take()
        except StopIteration as error:  # From worker_init_fn, say. It would end the loop without a word.
            culprit = describe_indices(self._job, order.indices)
            raise RuntimeError(f"StopIteration was raised while loading {culprit}") from error

    def _window(self) -> int:
        pacing = self._pacing
        if self._run.spec.max_workers is not None:
            return pacing.prefetch
        workers = max(sum(pool.workers for pool, _ in self._session.pools), 1)
        wanted = -(-pacing.prefetch * workers // pacing.workers)
        return min(wanted, max(_WINDOW_BYTES // self._batch_bytes, 2))

    def _fill(self) -> bool:
        """Pull the sampler, here on the trainer's thread. Returns whether anything is outstanding."""
        window = self._window()
        while len(self._outstanding) < window and self._live_lanes and not self._exhausted:
            order = self._epoch.next_order()
            if order is None:
                self._exhausted = True
            else:
                self._submit(order)
        return bool(self._outstanding)

    def _submit(self, order: Order) -> None:
        pickled = self._run.shipment.encode_order(order)
        if len(pickled) > _MAX_ORDER_BYTES:
            raise ValueError(
                f"one batch's indices take {len(pickled):,} bytes, over the limit of {_MAX_ORDER_BYTES:,}: "
                "keep the data in the dataset, and yield keys to it from the sampler"
            )
        number, lane = next(self._numbers), self._next_lane()
        self._session.post(m.Task(self._run.spec.run, number, lane, pickled))
        self._outstanding[number] = order, lane

    def _next_lane(self) -> int | None:
        if not self._job.has_lanes:
            return None
        if self._pacing.in_order:
            return next(lane for lane in self._lane_turns if lane in self._live_lanes)
        busy = Counter(lane for _, lane in self._outstanding.values())
        return min(self._live_lanes, key=busy.__getitem__)

    def _arrived_number(self) -> int | None:
        if not self._session.owned_here:
            raise RuntimeError("this iterator belongs to the parent process: call iter(loader) after a fork")
        arrived = self._run.arrived
        if self._stale:
            self._stale = {number for number in self._stale if arrived.pop(number, None) is None}
        if not self._close.alive or self._session.closed:
            return None
        if self._pacing.in_order:
            oldest = next(iter(self._outstanding))
            return oldest if oldest in arrived else None
        return next((number for number in list(arrived) if number in self._outstanding), None)

    def _await_arrival(self) -> int:
        began = progressed_at = time.monotonic()
        notice_at = began + _FIRST_NOTICE_S
        progress = None
        while (number := self._arrived_number()) is None:
            self._check_alive()
            now = time.monotonic()
            if progress != (progress := (len(self._run.arrived), len(self._stale), self._run.working)):
                progressed_at = now
            self._check_timeout(now - progressed_at)
            if now >= notice_at and not self._session.pools:
                notice_at = now + _NOTICE_INTERVAL_S
                kind = self._session.backend.kind
                log.warning(
                    "waiting for workers: the service has none for worker_device=%r. "
                    "Add some with `feedline worker ADDRESS --device %s`",
                    kind,
                    kind,
                )
            self._fill()  # The window grows as pools join.
            self._run.wait(min(_POLL_S, self._pacing.timeout_s / 10 or _POLL_S))
        return number

    def _check_alive(self) -> None:
        if failure := self._run.failure or self._session.failure:
            self.close()
            raise fresh(failure)
        if not self._close.alive or self._session.closed:
            raise RuntimeError("the loader was closed")

    def _check_timeout(self, waited_s: float) -> None:
        """The time that workers take to start does not count, as under torch they are forked at once."""
        timeout_s = self._pacing.timeout_s
        allowance_s = _START_UP_ALLOWANCE_S if self._session.pools else _ATTACH_ALLOWANCE_S
        if timeout_s and waited_s >= timeout_s + (0 if self._run.working else allowance_s):
            raise self._pacing.timeout_error(f"DataLoader timed out after {timeout_s} seconds")
