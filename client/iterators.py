"""The iterators that `iter(loader)` returns. They are not generators, so they can go on after an error."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..job.batch_maker import BatchMaker, adopt_arrays
from ..job.blame import note_culprit
from ..job.error_policy import Attempt
from ..job.owned_generators import OwnedGenerators
from ..job.seeding import GeneratorStates, derive, globals_seeded, seed_globals
from ..job.spec import BatchRequest, Job
from ..protocol import messages as m
from ..state.generators import global_generators, states_of
from ..streams.draws import SeededDraws, StreamDraws, TrainersDraws
from ..streams.reader import StreamReader
from ..streams.replay_notice import ReplayNotice
from ..streams.stateful_worker import StatefulWorker
from ..system.caches import CacheKeeper
from .ordering.assignment import StatefulWorkers
from .ordering.epoch import Epoch
from .transport.run import Arrival, Finish, Send


class BatchIterator(Iterator[Any]):
    """The base of every loader's iterator."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled")


class EpochIterator(BatchIterator):
    """An iterator over one `Epoch`, which records its progress and statistics."""

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch

    def close(self) -> None:
        """End its work, if it has any under way."""

    @abstractmethod
    def _next_batch(self) -> tuple[Any, m.Report, Arrival | None]:
        """The next batch. This must call `epoch.take` for the request, even if the answer is an error."""

    def __next__(self) -> Any:
        asked_at, epoch = time.perf_counter(), self.epoch
        try:
            if epoch.to_discard:
                self._discard_what_was_yielded()
            batch, report, arrival = self._next_batch()
        except StopIteration:
            epoch.finish()
            raise
        epoch.meter.count(asked_at, report, arrival)
        epoch.count_yield()
        return batch

    def _discard_what_was_yielded(self) -> None:
        epoch, notice, total = self.epoch, ReplayNotice(), self.epoch.to_discard
        while epoch.to_discard:
            notice.tell(total - epoch.to_discard, total)
            epoch.to_discard -= 1
            self._next_batch()
            epoch.count_yield()

    def __len__(self) -> int:
        return self.epoch.cursor.sampling.steps()


class ResumingIterator(BatchIterator):
    """The iterator of a loader that has loaded a checkpoint. It begins its epoch only at the first `next()`.

    Training frameworks call `iter()` just to see that it works, or before they call `set_epoch`.
    """

    def __init__(self, start: Callable[[], BatchIterator], steps: Callable[[], int]) -> None:
        self._source: BatchIterator | Callable[[], BatchIterator] = start
        self._steps = steps

    def __next__(self) -> Any:
        if not isinstance(self._source, BatchIterator):
            self._source = self._source()
        return next(self._source)

    def __len__(self) -> int:
        return self._steps()

    def _shutdown_workers(self) -> None:
        if shut_down := getattr(self._source, "_shutdown_workers", None):
            shut_down()


class InProcessIterator(EpochIterator):
    """The iterator of a loader with no workers. It makes each batch on the trainer's thread."""

    def __init__(
        self,
        job: Job,
        epoch: Epoch,
        finish: Finish | None,
        send: Send | None,
        keeper: CacheKeeper,
        owned: OwnedGenerators | None,
    ) -> None:
        """`owned` are the generators to seed for each batch, beside the global ones."""
        super().__init__(epoch)
        self._owned = owned
        self._job = job
        self._finish = finish
        self._send = send
        self._keeper = keeper
        stream = StreamReader(job, 0) if job.stream else None
        self._maker = BatchMaker(job, stream)
        # Saving generators slows small batches, so it is done only for jobs that may load a sample twice.
        self._saves_generators = bool(self._maker.reader.sources) or job.on_error != "raise"
        self._worker: StatefulWorker | None = None
        if stream is not None:
            self._worker = StatefulWorker(job, stream, _draws_of_stream(job, epoch), ReplayNotice().tell)
            if not epoch.assignment.to_restore:
                self._worker.open(epoch.key, epoch.shared_seed, epoch.assignment.checkpoints[0])

    def _next_batch(self) -> tuple[Any, m.Report, None]:
        request = self.epoch.next_request()
        if request is None:
            raise StopIteration
        self.epoch.take(request)
        try:
            kind, batch = self._fetch(request)
        except Exception as error:
            note_culprit(error)
            raise
        if kind == m.END:
            raise StopIteration
        if kind == m.ARRAYS:
            batch = adopt_arrays(self._job.framework, batch, for_device=self._job.defers)
        report = self._maker.report
        if report.cache:
            self._keeper.keep(report.cache)
        batch = self._finish(batch) if self._finish else batch
        return self._send(batch, request, report).take() if self._send else batch, report, None

    def _fetch(self, request: BatchRequest) -> tuple[str, Any]:
        epoch, fetch = self.epoch, self._maker.fetch
        if self._worker is None or not isinstance(epoch.assignment, StatefulWorkers):
            if self._owned is None and self._saves_generators:  # So that a retry draws the same again.
                return fetch(request, attempt=Attempt(GeneratorStates(undisturbed=True).restore))
            if self._owned is None:
                return fetch(request)
            made = self._fetch_seeded(request, self._owned)
            # A generator that the batch made on first use was not there to be seeded.
            return self._fetch_seeded(request, self._owned) if self._owned.have_grown() else made
        try:
            return self._worker.fetch(epoch.assignment.addressed(request, 0), fetch, fetch)
        finally:
            epoch.assignment.take(0, is_end=False)
            epoch.assignment.checkpoints[0] = epoch.assignment.checkpoints[0].after(self._worker.progress())

    def _fetch_seeded(self, request: BatchRequest, owned: OwnedGenerators) -> tuple[str, Any]:
        seed = derive(self.epoch.key, "task", request.position)

        def restart() -> None:  # A batch that is made again must draw what it would have drawn.
            seed_globals(seed)
            owned.reseed(seed)

        with globals_seeded(seed), owned.borrowed():
            owned.reseed(seed)
            return self._maker.fetch(request, attempt=Attempt(restart))


def _draws_of_stream(job: Job, epoch: Epoch) -> StreamDraws:
    owned = OwnedGenerators(job).by_name
    if epoch.seeded:
        return SeededDraws(owned)
    with epoch.cursor.borrowed:
        at_start = states_of(global_generators())
    epoch.record.stream_draws = TrainersDraws(owned, at_start, epoch.generators_at_checkpoint)
    return epoch.record.stream_draws


@dataclass(frozen=True)
class Pacing:
    """How many batches an iterator asks for ahead, and how it waits for them."""

    workers: int  # On a shared service, only stateful workers are limited to this number.
    prefetch: int  # Batches asked for ahead, on those workers together.
    in_order: bool = True
    persistent: bool = False
    timeout_s: float = 0
    timeout_error: Callable[[str], Exception] = RuntimeError
