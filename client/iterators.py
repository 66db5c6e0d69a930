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

from ..job.blame import culprit_of
from ..job.fetch import Fetcher, adopt_arrays, describe_indices
from ..job.spec import Job, Order
from ..protocol import messages as m
from ..protocol.wire import MAX_MESSAGE_BYTES
from .epoch import Epoch
from .run import ABANDONED, Arrival, Finish, Run
from .session import Session

log = logging.getLogger("feedline")

_WINDOW_BYTES = 2 << 30
_MAX_ORDER_BYTES = MAX_MESSAGE_BYTES - 1024
_START_UP_ALLOWANCE_S = 60.0
_POLL_S = 0.25
_FIRST_NOTICE_S = 5.0
_NOTICE_INTERVAL_S = 60.0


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
    def __init__(self, job: Job, epoch: Epoch, finish: Finish | None) -> None:
        super().__init__(epoch)
        self._framework = job.framework
        self._finish = finish
        self._fetcher = Fetcher(job)
        if job.stream:
            with epoch.isolated("stream", 0):
                self._fetcher.open_stream(epoch.number)

    def _next_batch(self) -> Any:
        order = self._epoch.next_order()
        if order is None:
            raise StopIteration
        try:
            with self._epoch.isolated("task", order.position):
                kind, batch = self._fetcher.fetch(order)
        except Exception as error:
            if (culprit := culprit_of(error)) and hasattr(error, "add_note"):
                error.add_note(f"It was raised while loading {culprit}.")
            raise
        if kind == m.END:
            raise StopIteration
        if kind == m.ARRAYS:
            batch = adopt_arrays(self._framework, batch)
        return self._finish(batch) if self._finish else batch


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
        self._batch_bytes = 1
        self._close = weakref.finalize(self, session.post, m.Close(run.spec.run))
        session.post(run)
        self.restart(epoch)

    @property
    def usable(self) -> bool:
        return self._close.alive and self._run.failure is None and self._session.usable

    def restart(self, epoch: Epoch) -> None:
        """Begin an epoch on the same workers. As under torch, they finish what they were given first."""
        self._epoch, self._yielded = epoch, 0
        self._outstanding.clear()
        self._live_lanes = list(range(self._pacing.workers))
        self._lane_turns = itertools.cycle(range(self._pacing.workers))
        self._exhausted = False
        self._fill()

    def close(self) -> None:
        self._close()

    def _next_batch(self) -> Any:
        while self._outstanding or self._fill():
            number = self._await_arrival()
            order, lane = self._outstanding.pop(number)
            arrival = self._run.arrived.pop(number)
            self._batch_bytes = max(self._batch_bytes, arrival.size)
            if arrival.kind == m.END and lane in self._live_lanes:
                self._live_lanes.remove(lane)
            self._fill()
            if arrival.kind != m.END:
                return self._open(arrival, order)
        if not self._pacing.persistent:
            self.close()
        raise StopIteration

    def _open(self, arrival: Arrival, order: Order) -> Any:
        if arrival.kind == ABANDONED:
            raise RuntimeError(f"{arrival.take()} at loading {describe_indices(self._job, order.indices)}")
        if arrival.kind == m.ERROR:
            raise arrival.take().rebuild(self._run.shipment.codec)
        return arrival.take()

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
        oldest = next(iter(self._outstanding))
        arrived = list(self._run.arrived)
        for stale in (number for number in arrived if number not in self._outstanding):
            self._run.arrived.pop(stale, None)  # Of an epoch that was cut short.
        if self._pacing.in_order:
            return oldest if oldest in arrived else None
        return next((number for number in arrived if number in self._outstanding), None)

    def _await_arrival(self) -> int:
        began = progressed_at = time.monotonic()
        notice_at = began + _FIRST_NOTICE_S
        progress = None
        while True:
            self._check_alive()
            if (number := self._arrived_number()) is not None:
                return number
            if failure := self._run.failure or self._session.failure:
                raise failure
            now = time.monotonic()
            if progress != (progress := (len(self._run.arrived), self._run.working)):
                progressed_at = now
            self._check_timeout(now - progressed_at)
            if now >= notice_at and not self._session.pools:
                notice_at = now + _NOTICE_INTERVAL_S
                log.warning(
                    "waiting for workers: the service has none. Add some with `feedline worker ADDRESS`"
                )
            self._fill()  # The window grows as pools join.
            self._run.wait(min(_POLL_S, self._pacing.timeout_s / 10 or _POLL_S))

    def _check_alive(self) -> None:
        if not self._session.owned_here:
            raise RuntimeError("this iterator belongs to the parent process: call iter(loader) after a fork")
        if not self._close.alive:
            raise RuntimeError("the loader was closed")

    def _check_timeout(self, waited_s: float) -> None:
        timeout_s = self._pacing.timeout_s
        starting = not self._run.working and self._session.pools
        if timeout_s and waited_s >= timeout_s + (_START_UP_ALLOWANCE_S if starting else 0):
            raise self._pacing.timeout_error(f"DataLoader timed out after {timeout_s} seconds")
