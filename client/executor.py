"""Connects a loader to its service, prepares its job for the workers, and starts runs of that job."""

from __future__ import annotations

import functools
import itertools
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from ..job import registry
from ..job.report import Outcome
from ..job.spec import Job
from ..protocol import messages as m
from ..protocol.addresses import Address, forces_tcp
from ..protocol.keys import KeyFile
from ..serialise.first_batch.check import CheckRecord, prepare_check
from ..serialise.pack import PackedJob
from ..system.caches import CacheKeeper
from ..system.descriptors import explaining_shortage
from .devices.worker_device import WorkerDevice
from .iterators import EpochIterator, Pacing
from .loaders.front_end import FrontEnd
from .ordering.epoch import Epoch
from .service_iterator import ServiceIterator
from .transport.endpoints import SharedService, private_service
from .transport.run import Finish, Run, Send
from .transport.session import Session
from .transport.tenant import tenant_name
from .workers.starter import WorkerStarter
from .workers.template import Template


@functools.cache
def _trainer_token(pid: int) -> str:
    return secrets.token_hex(8)


def compiled(job: Job) -> Job:
    """The job as the compiler makes it. A cache that will hold nothing gets a warning."""
    job, notes = registry.compiler().compile_job(job)
    for note in notes:
        if note.outcome is Outcome.NOT_CACHED:
            warnings.warn(str(note), RuntimeWarning, stacklevel=1)
    return job


def _shared_by_ranks(epoch: Epoch) -> str | None:
    ranks, identity = epoch.cursor.sampling.ranks, epoch.record.identity
    if ranks is None or ranks.world_size == 1:
        return None
    return f"ranks/{identity.seed}/{ranks.world_size}/{identity.dataset_length}"


class RemoteExecutor:
    """Runs one loader's job on workers. Iterators keep it alive, and a copy of the loader gets a new one."""

    def __init__(self) -> None:
        self.keeper = CacheKeeper()  # Keeps the cache open when the work runs in this process.
        self.starter = WorkerStarter()
        self.checks = CheckRecord()
        self._session: Session | None = None
        self._end_session: Callable[[], object] = lambda: None
        self._settings: object = None
        self.iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()  # `close` closes these.
        self._run_numbers = itertools.count()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteExecutor, ()

    @property
    def pools(self) -> tuple[tuple[m.PoolInfo, str], ...]:
        return self._session.state.pools.attached if self._session and self._session.usable else ()

    @explaining_shortage("the trainer")
    def start(
        self,
        front: FrontEnd,
        job: Job,
        epoch: Epoch,
        pacing: Pacing,
        worker_device: WorkerDevice,
        finish: Finish | None,
        send: Send | None,
    ) -> ServiceIterator:
        """Start an epoch on new workers. A closure that held `front` would keep the loader alive."""
        options, asked, private = front.options, front.asked_start_method(), front.service is None
        # Connect first, so that a private pool starts while the job is compiled and packed.
        session = self._connect(front.service, options.key_file, worker_device)
        # worker_init_fn may change its copy of the dataset, so then each worker compiles afterwards.
        to_run = job if job.worker_init_fn else compiled(job)
        workers = int(pacing.workers)
        prepare = functools.partial(self.starter.job_source, asked, to_run, job, workers, private=private)
        job_source = prepare()

        def leave_forks(cause: str) -> bool:
            """Note that forks cannot run the job. Returns whether the next run has fresh processes."""
            nonlocal job_source
            self.starter.fork_failure = cause
            self.checks.pass_over(cause)
            job_source = self.starter.pack_if_possible(to_run) or job_source
            return not isinstance(job_source, Template)

        session.wait_until_connected()
        check = watch = None
        if isinstance(job_source, PackedJob):
            self.checks.why_fresh = self.starter.why_fresh
            check = prepare_check(self.checks, to_run, job, job_source, workers, private=private)
        else:
            watch = self.starter.watch(asked, to_run)
        numbers, base_seed = self._run_numbers, epoch.base_seed
        tenant = tenant_name(_shared_by_ranks(epoch))
        dataset = f"{type(job.dataset).__qualname__}/{epoch.record.identity.dataset_length}"

        def new_run() -> Run:
            nonlocal job_source
            if isinstance(job_source, Template) and not job_source.alive:
                job_source = prepare(replaces=job_source)
            spec = m.Open(
                run=f"{session.id}/{next(numbers)}",
                session=session.id,
                digest=job_source.digest,
                family="/".join([_trainer_token(os.getpid()), *job_source.frameworks]),
                base_seed=base_seed,
                max_workers=workers if private or job.has_stateful_workers else None,
                tenant=tenant,
                forked=isinstance(job_source, Template),
                replaces_workers=job.has_stateful_workers and not job.stream,
                runs_user_code=to_run.runs_user_code,
                dataset=dataset,
            )
            hedges = not job.stream and (bool(options.hedge) or not spec.runs_user_code)
            return Run(spec, job_source, job, finish, send, hedges)

        iterator = ServiceIterator(job, epoch, pacing, session, new_run, leave_forks, check, watch, self)
        self.iterators.add(iterator)
        return iterator

    def _connect(self, address: Address | None, key_file: KeyFile, worker_device: WorkerDevice) -> Session:
        tcp = forces_tcp()
        settings = address, key_file, tcp, worker_device
        with self._lock:
            if self._session is None or not self._session.usable or self._settings != settings:
                if self._session is not None and self._session.owned_here and not self._session.usable:
                    self._end_session()
                endpoint = private_service(tcp=tcp) if address is None else SharedService(address, key_file)
                self._session, self._settings = Session(endpoint, worker_device), settings
                self._end_session = weakref.finalize(self, self._session.close)
            return self._session

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        self._session = self.starter.snapshot = None
        self.keeper.close()
        self._end_session()
