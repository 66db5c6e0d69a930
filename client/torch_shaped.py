"""Iteration for the two loaders that have torch's signature.

Samplers are asked and seeds are drawn at the moments when torch's loader does so, because both may
consume the global generator.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..job.seeding import derive, globals_seeded
from ..job.spec import Job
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

    _framework: str
    _IterableDataset_len_called: int | None = None  # torch's name: its `__len__` sets this.
    _persistent: tuple[ServiceIterator, int] | None = None  # With the base seed of its workers.

    def _is_stream(self) -> bool:
        raise NotImplementedError

    def _default_collate_fn(self) -> Callable[[Any], Any]:
        raise NotImplementedError

    def _is_plain_shuffle(self) -> bool:
        """Whether the sampler is the one that `shuffle=True` makes."""
        raise NotImplementedError

    def _draw_base_seed(self) -> int:
        raise NotImplementedError

    def _finish(self) -> Finish | None:
        return None

    def __iter__(self) -> BatchIterator:
        if self._in_process:
            if self.timeout != 0:
                raise AssertionError("timeout needs workers: it must be 0 with num_workers=0")
            return self._iterate_in_process(self._new_epoch(None, sampler_calls=1), self._finish())
        if self._persistent is not None and self._persistent[0].usable:
            iterator, base_seed = self._persistent
            iterator.restart(self._new_epoch(base_seed, sampler_calls=1))
            return iterator
        workers = max(self.num_workers, 1)
        factor = DEFAULT_PREFETCH_FACTOR if self.prefetch_factor is None else self.prefetch_factor
        if factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        pacing = Pacing(workers, workers * factor, self.in_order, self.persistent_workers, self.timeout)
        epoch = self._new_epoch(None, sampler_calls=2)
        iterator = self._iterate_on_workers(epoch, pacing, self._finish())
        if self.persistent_workers:
            self._persistent = iterator, epoch.base_seed
        return iterator

    def refresh(self) -> None:
        """Give persistent workers a fresh copy of the dataset at the next `iter()`."""
        self._persistent = None

    def close(self) -> None:
        self._persistent = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_persistent": None}

    def _job(self) -> Job:
        return Job(
            framework=self._framework,
            dataset=self.dataset,
            collate_fn=None if self.collate_fn is self._default_collate_fn() else self.collate_fn,
            batched=self.batch_sampler is not None,
            stream=self._is_stream(),
            drop_last=self.drop_last,
            worker_init_fn=self.worker_init_fn,
            batch_transform=self.batch_transform,
            fuse=self.fuse,
            match_torch=self.match_torch,
        )

    def _samplers(self) -> Iterable[Any]:
        parts = (self.batch_sampler, getattr(self.batch_sampler, "sampler", None), self.sampler)
        return {id(part): part for part in parts if part is not None}.values()

    def _new_epoch(self, base_seed: int | None, *, sampler_calls: int) -> Epoch:
        """`base_seed` is that of persistent workers, which keep theirs."""
        number = self._begin_epoch()
        source = self.sampler if self.batch_sampler is None else self.batch_sampler
        if self.seed is not None:
            base_seed = key = self._epoch_key(self.seed, number)
            entries = self._seeded_entries(source, derive(self.seed, number, "order"))
        else:
            entries = iter(source)
            # A fresh base seed is all that tells epochs apart, so that restoring the generator repeats one.
            parts = (self._draw_base_seed(),) if base_seed is None else (base_seed, number)
            base_seed, key = parts[0], self._epoch_key(*parts)
            if sampler_calls == 2:
                entries = iter(source)
        promised = self._IterableDataset_len_called
        return Epoch(
            number,
            base_seed,
            key,
            entries,
            batched=self.batch_sampler is not None,
            seeded=self.seed is not None,
            length=functools.partial(len, source),
            on_yield=None if promised is None else functools.partial(_warn_if_longer, promised),
        )

    def _seeded_entries(self, source: Iterable[Any], key: int) -> Iterator[Any]:
        if self._is_plain_shuffle():
            indices = seeded_permutation(len(self.sampler), key)
            size = self.batch_size
            return indices if size is None else iter(BatchSampler(indices, size, self.drop_last))
        with globals_seeded(key):
            return iter(source)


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
