"""Iteration for the two loaders that have torch's signature.

Samplers are asked and seeds are drawn at the moments when torch's loader does so, because both may
consume the global generator.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..job.seeding import derive, globals_seeded
from ..job.spec import Job
from . import datapipes
from .base_loader import BaseLoader
from .epoch import Epoch
from .iterators import BatchIterator, Pacing, ServiceIterator
from .run import Finish
from .samplers import BatchSampler, seeded_permutation

DEFAULT_PREFETCH_FACTOR = 2


class TorchShapedLoader(BaseLoader):
    dataset: Any
    batch_size: int | None
    sampler: Any
    batch_sampler: Any
    collate_fn: Any
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    prefetch_factor: int | None
    persistent_workers: bool
    in_order: bool
    match_torch: bool

    _IterableDataset_len_called: int | None = None  # torch's name: its `__len__` sets this.
    _iterator: Any = None  # That of persistent workers. Programs drop it under this name, which is torch's.

    def _is_stream(self) -> bool:
        raise NotImplementedError

    def _default_collate_fn(self) -> Callable[[Any], Any]:
        raise NotImplementedError

    def check_worker_number_rationality(self) -> None:
        raise NotImplementedError

    def _draw_base_seed(self) -> int:
        raise NotImplementedError

    def _finish(self) -> Finish | None:
        return None

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __iter__(self) -> BatchIterator:
        if not self.persistent_workers or self._in_process:
            return self._get_iterator()
        iterator = self._iterator
        if isinstance(iterator, ServiceIterator) and iterator.usable:
            iterator.restart(self._new_epoch(iterator.base_seed))
        else:
            iterator = self._iterator = self._get_iterator()
        return iterator  # type: ignore[no-any-return]

    def _get_iterator(self) -> BatchIterator:
        """Under torch's name, because subclasses call it for a fresh iterator."""
        if self._in_process:
            if self.timeout != 0:
                raise AssertionError("timeout needs workers: it must be 0 with num_workers=0")
            if datapipes.is_pipe(self.dataset):
                datapipes.shard_in_process(self.dataset)
            return self._iterate_in_process(self._new_epoch(None), self._finish())
        self.check_worker_number_rationality()
        workers = max(self.num_workers, 1)
        factor = DEFAULT_PREFETCH_FACTOR if self.prefetch_factor is None else self.prefetch_factor
        if factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        pacing = Pacing(workers, workers * factor, self.in_order, self.persistent_workers, self.timeout)
        return self._iterate_on_workers(self._new_epoch(None), pacing, self._finish())

    def refresh(self) -> None:
        """Give persistent workers a fresh copy of the dataset at the next `iter()`."""
        self._iterator = None

    def close(self) -> None:
        self._iterator = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_iterator": None}

    def _job_to_run(self) -> Job:
        job = self._job()
        if not datapipes.is_pipe(job.dataset):
            return job
        return replace(job, worker_init_fn=datapipes.setup_for_workers(job.dataset, job.worker_init_fn))

    def _job(self) -> Job:
        return self._job_of(
            self.dataset,
            None if self.collate_fn is self._default_collate_fn() else self.collate_fn,
            batched=self.batch_sampler is not None,
            stream=self._is_stream(),
            drop_last=self.drop_last,
            worker_init_fn=self.worker_init_fn,
            match_torch=self.match_torch,
        )

    def _samplers(self) -> Iterable[Any]:
        parts = (self.batch_sampler, getattr(self.batch_sampler, "sampler", None), self.sampler)
        return {id(part): part for part in parts if part is not None}.values()

    def _new_epoch(self, base_seed: int | None) -> Epoch:
        """`base_seed` is that of persistent workers, which keep theirs."""
        number, source, seed = self._begin_epoch(), self._index_sampler, self._seed
        is_pipe, shared_seed, sampler_draws = datapipes.is_iter_pipe(self.dataset), None, True
        if seed is not None:
            base_seed = key = self._epoch_key(seed, number)
            entries, sampler_draws = _seeded_entries(source, derive(seed, number, "order"))
            if is_pipe:
                shared_seed = derive(seed, number, "pipe")
        else:
            starts_workers = base_seed is None and not self._in_process
            if is_pipe:
                shared_seed = datapipes.seed_of_first_rank(self._draw_base_seed())
            entries = iter(source)
            # A fresh base seed is all that tells epochs apart, so that restoring the generator repeats one.
            parts = (self._draw_base_seed(),) if base_seed is None else (base_seed, number)
            base_seed, key = parts[0], self._epoch_key(*parts)
            if starts_workers and (self.num_workers > 0 or self.match_torch):
                entries = iter(source)  # torch begins again once its workers have started.
                if is_pipe:
                    self._draw_base_seed()
        promised = self._IterableDataset_len_called
        return Epoch(
            number,
            base_seed,
            key,
            entries,
            batched=self.batch_sampler is not None,
            seeded=seed is not None,
            length=functools.partial(len, source),
            on_yield=None if promised is None else functools.partial(_warn_if_longer, promised),
            sampler_draws=sampler_draws,
            shared_seed=shared_seed,
        )


def _seeded_entries(source: Any, key: int) -> tuple[Iterator[Any], bool]:
    """The entries that `key` gives, and whether pulling them may draw from the global generators."""
    batched = _is_stock(source, "BatchSampler")
    sampler = source.sampler if batched else source
    if _is_stock(sampler, "SequentialSampler"):
        return iter(source), False
    if _is_stock(sampler, "RandomSampler") and _visits_each_once(sampler):
        indices = seeded_permutation(len(sampler), key)
        return iter(BatchSampler(indices, source.batch_size, source.drop_last)) if batched else indices, False
    with globals_seeded(key):
        return iter(source), True


def _is_stock(sampler: object, name: str) -> bool:
    """Whether it is torch's or Feedline's own class of that name, and not a subclass."""
    kind = type(sampler)
    return kind.__name__ == name and kind.__module__ in ("torch.utils.data.sampler", BatchSampler.__module__)


def _visits_each_once(sampler: Any) -> bool:
    return not getattr(sampler, "replacement", False) and len(sampler) == len(sampler.data_source)


def check_match_torch(match_torch: bool, seed: int | None) -> None:
    if match_torch and seed is not None:
        raise ValueError(
            "match_torch=True takes its randomness from torch's generator, so it cannot have a seed: "
            "call torch.manual_seed, or pass generator"
        )


def _warn_if_longer(promised: int, yielded: int) -> None:
    if yielded > promised:
        warnings.warn(
            f"Length of IterableDataset was reported to be {promised}, but {yielded} batches have been "
            "fetched. Each worker runs its own copy of a stream: shard it by get_worker_info().",
            stacklevel=3,
        )
