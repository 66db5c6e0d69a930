"""The modes in which a worker runs, which differ in where its random draws come from.

Either every batch has a seed of its own, so that any worker can make it, or the worker is stateful: as under
torch, it is seeded once and each batch goes on from the last. A stream's worker is always stateful.
"""

from __future__ import annotations

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable

from ...protocol import messages as m
from ...state.generators import States
from ...streams.draws import WorkerDraws
from ...streams.reader import StreamReader
from ...streams.replay import Load
from ...streams.stateful_worker import StatefulWorker
from ..batch_maker import BatchMaker, Fetched
from ..owned_generators import OwnedGenerators
from ..seeding import derive, seed_globals, seed_like_torch, seed_numpy
from ..spec import BatchRequest, Job
from .generators import WorkerGenerators


class WorkerMode(ABC):
    """Seeds one worker. It is made before `worker_init_fn` runs, and started afterwards."""

    _owned: OwnedGenerators

    def __init__(self, job: Job, begin: m.Begin, publish: Callable[[int], None]) -> None:
        """`publish` gives users' code the worker's info with this seed."""
        self._job, self._worker_id, self._publish = job, begin.worker, publish
        self._seed_worker(begin.base_seed)

    def start(self, compiled: Job) -> BatchMaker:
        self._owned = OwnedGenerators(self._job, compiled)
        return BatchMaker(compiled)

    @abstractmethod
    def begin(self, request: BatchRequest) -> None:
        """Set the generators for a batch."""

    def restart(self, request: BatchRequest) -> None:
        """Put the generators back as they were when the batch began."""
        self.begin(request)

    @abstractmethod
    def make(self, request: BatchRequest, work: m.Work, load: Load, restart: Callable[[], None]) -> Fetched:
        """Make the batch with `load`. `restart` resets the generators and frees the batch's memory."""

    def progress(self) -> bytes:
        """What another process needs to go on from the latest batch, as JSON."""
        return b""

    def close(self) -> None:
        """Let go of a stream, if it has one."""
        return

    def _seed_worker(self, base_seed: int) -> None:
        self._base_seed = base_seed
        seed_like_torch(base_seed, self._worker_id)
        self._publish(base_seed + self._worker_id)


class SeededPerBatch(WorkerMode):
    """Seeds every batch afresh. This is the mode under `seed=`, on a service and under Gluon."""

    def begin(self, request: BatchRequest) -> None:
        seed = derive(request.key, "task", request.position)
        seed_globals(seed)
        if self._job.always_seeded and not self._job.seeded:
            # As in Gluon's workers, NumPy's draws follow from `np.random.seed` alone.
            seed_numpy(derive(request.base_seed, "task", request.position))
        self._owned.reseed(seed)
        self._publish(seed)

    def make(self, request: BatchRequest, work: m.Work, load: Load, restart: Callable[[], None]) -> Fetched:
        made = load(request)
        if not self._owned.have_grown():
            return made
        restart()  # The batch drew from a generator that was not there to be seeded.
        return load(request)


class SeededOnce(WorkerMode):
    """Seeds the worker once and lets its generators run on, which gives torch's batches."""

    def __init__(self, job: Job, begin: m.Begin, publish: Callable[[int], None]) -> None:
        self._generators = WorkerGenerators()
        self._after_last_batch: States = {}  # The generators that have moved since they were seeded.
        super().__init__(job, begin, publish)

    def start(self, compiled: Job) -> BatchMaker:
        self._note_start(compiled)
        self._after_last_batch = self._before_first_batch = self._generators.moved()
        return BatchMaker(compiled)

    def begin(self, request: BatchRequest) -> None:
        if request.base_seed != self._base_seed:
            self._seed_worker(request.base_seed)
            self._seed_pipelines(self._owned)

    def restart(self, request: BatchRequest) -> None:
        self._generators.restore(self._after_last_batch)

    def make(self, request: BatchRequest, work: m.Work, load: Load, restart: Callable[[], None]) -> Fetched:
        if request.resume is not None or work.checkpoint:
            saved = json.loads(work.checkpoint) if request.resume is None else request.resume.generators
            self._after_last_batch = self._before_first_batch if saved is None else saved
            if self._generators.is_missing_any_of(self._after_last_batch):
                with contextlib.suppress(Exception):  # The real load, below, raises it again.
                    load(request)  # Only the job's own code can make the missing generators.
                self._owned.have_grown()
            restart()
        return load(request)

    def progress(self) -> bytes:
        self._owned.have_grown()
        self._after_last_batch = self._generators.moved()
        return json.dumps(self._after_last_batch).encode()

    def _note_start(self, compiled: Job) -> None:
        self._owned = OwnedGenerators(self._job, compiled)
        self._generators.note_start(self._owned, self._base_seed, self._worker_id)

    def _seed_worker(self, base_seed: int) -> None:
        super()._seed_worker(base_seed)
        self._generators.note_seeding()

    def _seed_pipelines(self, owned: OwnedGenerators) -> None:
        """Seed a stream's albumentations pipelines, whose copies would otherwise all draw alike."""
        if not self._job.as_torch:
            owned.reseed(self._base_seed + self._worker_id)


class ReadsStream(SeededOnce):
    """Reads one copy of a stream, and reports its progress with each batch."""

    def __init__(self, job: Job, begin: m.Begin, publish: Callable[[int], None]) -> None:
        super().__init__(job, begin, publish)
        self._seed_pipelines(OwnedGenerators(job))
        self._mixes = job.mixes_of_stream()
        self._told = {key: mix.told for key, mix in self._mixes.items()}

    def start(self, compiled: Job) -> BatchMaker:
        self._note_start(compiled)
        self._reader = StreamReader(compiled, self._worker_id)
        draws = WorkerDraws(self._generators, self._seed_pass)
        self._stateful_worker = StatefulWorker(self._job, self._reader, draws)
        self._maker = BatchMaker(compiled, self._reader)
        return self._maker

    def make(self, request: BatchRequest, work: m.Work, load: Load, restart: Callable[[], None]) -> Fetched:
        # A fresh process shares no memory with the trainer, so `set_epoch` reaches its Mixes only this way.
        for key, told in (request.stream_mixes or {}).items():
            if told is not None and key in self._mixes and told != self._told[key]:
                self._told[key] = told
                self._mixes[key].move_to(told.epoch)
        return self._stateful_worker.fetch(request, load, self._maker.fetch)

    def progress(self) -> bytes:
        return json.dumps(self._stateful_worker.progress()).encode()

    def close(self) -> None:
        self._reader.finish()

    def _seed_pass(self, base_seed: int) -> None:
        self._seed_worker(base_seed)
        self._seed_pipelines(self._owned)
        self._generators.keep_init_fns_seeds(base_seed)


def mode_for(job: Job) -> type[WorkerMode]:
    return ReadsStream if job.stream else SeededOnce if job.as_torch else SeededPerBatch
