"""What the two loaders that have torch's signature share.

Samplers are asked and seeds are drawn at the moments when torch's loader does so, because both may
consume the global generator.
"""

from __future__ import annotations

import functools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, cast

from ...job import registry
from ...job.seeding import derive
from ...job.spec import Job
from ...samplers.sampling import Sampling, torch_sampling
from ..iterators import BatchIterator, Pacing, ResumingIterator
from ..ordering.epoch import Epoch, Seeds
from ..ordering.rank_seeds import added_by_init_fn
from ..ordering.sampler_cursor import SamplerCursor
from ..service_iterator import ServiceIterator
from ..transport.run import Finish
from .base import Loader
from .core import LoaderCore
from .front_end import FrontEnd
from .options import LoaderOptions

DEFAULT_PREFETCH_FACTOR = 2


class TorchStyleLoader(Loader):
    """The methods of torch's loader that programs call or override, some under private names."""

    dataset: Any
    sampler: Any
    batch_sampler: Any
    persistent_workers: bool

    _IterableDataset_len_called: int | None = None  # torch's `__len__` sets this.
    _iterator: Any = None  # Kept for persistent workers. Programs set it to None to end them.

    def check_worker_number_rationality(self) -> None:
        raise NotImplementedError

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __iter__(self) -> BatchIterator:
        front = self._front_end()
        self._core.epochs.load_what_lightning_left(front)
        if self._core.epochs.checkpoint is not None:
            return ResumingIterator(self._next_iterator, front.sampling().steps)
        return self._next_iterator()

    def _next_iterator(self) -> BatchIterator:
        front = self._front_end()
        if not self.persistent_workers or front.in_process:
            return self._get_iterator()
        if not front.restart(self._core):
            self._iterator = self._get_iterator()
        return cast("BatchIterator", self._iterator)

    def _get_iterator(self) -> BatchIterator:
        front: TorchStyleFrontEnd = self._front_end()
        if not front.in_process:
            self.check_worker_number_rationality()
        return front.start(self._core)

    def refresh(self) -> None:
        """Give persistent workers a fresh copy of the dataset at the next `iter()`."""
        self._iterator = None

    def close(self) -> None:
        self._iterator = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_iterator": None}


class TorchStyleFrontEnd(FrontEnd):
    """The view of a loader that has the attributes of torch's."""

    def __init__(self, loader: Any, options: LoaderOptions, *, is_adopted: bool = False) -> None:
        super().__init__(loader, options, loader.num_workers, is_adopted=is_adopted)
        self.multiprocessing_context, self.generator = loader.multiprocessing_context, loader.generator
        self.in_order = loader.in_order or self.in_process
        self.keeps_copies = loader.persistent_workers or self.in_process
        if isinstance(loader._iterator, ServiceIterator):
            self.kept_seed = loader._iterator.base_seed
        self._stream = self.is_stream(loader.dataset)
        self._pipe = registry.libraries().as_datapipe(loader.dataset)
        by_default = options.seed is None and self.service is None
        self._as_torch = (options.match_torch or by_default) and not self.in_process
        if self._as_torch or self._stream:
            self.stateful_workers = 0 if self.in_process else int(max(self.num_workers, 1))

    @staticmethod
    @abstractmethod
    def is_stream(dataset: Any) -> bool: ...

    @abstractmethod
    def _default_collate_fn(self) -> Callable[[Any], Any]: ...

    @abstractmethod
    def _draw_base_seed(self) -> int: ...

    @abstractmethod
    def _finish(self) -> Finish | None:
        """The last step on each batch, which is pinning."""

    def start(self, core: LoaderCore) -> BatchIterator:
        """Begin an epoch on new workers, or on none."""
        loader = self.loader
        if self.in_process:
            if loader.timeout != 0:
                raise AssertionError("timeout needs workers: it must be 0 with num_workers=0")
            if self._pipe is not None:
                self._pipe.shard_in_process()
            return core.iterate_in_process(self, self._new_epoch(core), self._finish())
        workers = max(self.num_workers, 1)
        factor = DEFAULT_PREFETCH_FACTOR if loader.prefetch_factor is None else loader.prefetch_factor
        if factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        pacing = Pacing(workers, workers * factor, loader.in_order, loader.persistent_workers, loader.timeout)
        return core.iterate_on_workers(self, self._new_epoch(core), pacing, self._finish())

    def restart(self, core: LoaderCore) -> bool:
        """Begin an epoch on the persistent workers. Returns False if there are no usable ones."""
        iterator = self.loader._iterator
        if not (isinstance(iterator, ServiceIterator) and iterator.usable):
            return False
        epoch = self._new_epoch(core, iterator.base_seed)
        iterator.restart(epoch)
        core.epochs.note_started(epoch)
        return True

    def _new_epoch(self, core: LoaderCore, kept_seed: int | None = None) -> Epoch:
        epoch = core.epochs.begin(self, kept_seed)
        if (promised := self.loader._IterableDataset_len_called) is not None:
            epoch.on_yield = functools.partial(_warn_if_longer, promised)
        return epoch

    def job(self) -> Job:
        loader = self.loader
        return self._job_of(
            loader.dataset,
            None if loader.collate_fn is self._default_collate_fn() else loader.collate_fn,
            batched=loader.batch_sampler is not None,
            stream=self._stream,
            drop_last=loader.drop_last,
            keeps_copies=self.keeps_copies,
            worker_init_fn=loader.worker_init_fn,
            as_torch=self._as_torch,
        )

    def job_to_run(self) -> Job:
        return self.job() if self._pipe is None else self._pipe.for_workers(self.job())

    def samplers(self) -> Iterable[Any]:
        batches = self.loader.batch_sampler
        parts = (batches, getattr(batches, "sampler", None), self.loader.sampler)
        return {id(part): part for part in parts if part is not None}.values()

    def sampling(self) -> Sampling:
        source, batched = self.loader._index_sampler, self.loader.batch_sampler is not None
        per_rank = self.loader.batch_size is not None or not batched
        return torch_sampling(source, self.ranks(), batched=batched, stream=self._stream, per_rank=per_rank)

    def drop_kept_work(self) -> None:
        self.loader._iterator = None

    def shared_seed(self, seed: int, number: int) -> int | None:
        return derive(seed, number, "pipe") if self._pipe and self._pipe.is_iterable else None

    def epoch_key(self, *parts: int) -> int:
        job = self.job()
        seeds_batches = not job.has_stateful_workers and (job.seeded or not self.in_process)
        # The loader's own ranks take different positions of one epoch, and need the same key.
        if seeds_batches and self.ranks() is None:
            parts += added_by_init_fn(job, self.samplers())
        return super().epoch_key(*parts)

    def draw_seeds(self, number: int, cursor: SamplerCursor, kept_seed: int | None) -> Seeds:
        pipe = self._pipe if self._pipe and self._pipe.is_iterable else None
        shared_seed = pipe.seed_of_first_rank(self._draw_base_seed()) if pipe else None
        cursor.open()
        # Only the base seed tells epochs apart, so restoring the generator repeats an epoch.
        parts = (self._draw_base_seed(),) if kept_seed is None else (kept_seed, number)
        key = self.epoch_key(*parts)
        if kept_seed is None and not self.in_process and (self.num_workers > 0 or self.options.match_torch):
            cursor.open()  # torch calls `iter(sampler)` again once its workers have started.
            if pipe:
                self._draw_base_seed()
        return Seeds(parts[0], key, shared_seed)


def _warn_if_longer(promised: int, yielded: int) -> None:
    if yielded > promised:
        warnings.warn(
            f"Length of IterableDataset was reported to be {promised}, but {yielded} batches have been "
            "fetched. Each worker runs its own copy of a stream: shard it by get_worker_info().",
            stacklevel=4,
        )
