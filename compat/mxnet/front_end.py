"""The front end of Gluon's loader. It draws from samplers at the same moments as Gluon does."""

from __future__ import annotations

import itertools
import multiprocessing
import pickle
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...client.iterators import EpochIterator, Pacing
from ...client.loaders.core import LoaderCore
from ...client.loaders.front_end import FrontEnd
from ...client.loaders.options import LoaderOptions
from ...client.ordering.epoch import Seeds
from ...client.ordering.sampler_cursor import SamplerCursor
from ...job.seeding import derive
from ...job.spec import Job
from ...samplers.sampling import RANGE, SAMPLER, SHUFFLE, Sampling
from ...state.generators import given_seed
from ...transforms.core.batches import map_leaves
from .importing import import_mxnet
from .threads import ThreadIterator

_TOP_BIT = 0x80000000
_other_counts = itertools.count()


class GluonFrontEnd(FrontEnd):
    """A view of a loader with Gluon's private attributes, which programs read and set too."""

    framework = "mxnet"

    def __init__(self, loader: Any, options: LoaderOptions, *, is_adopted: bool = False) -> None:
        super().__init__(loader, options, loader.num_workers, is_adopted=is_adopted)
        # Under `feedline run`, threads stay threads even with a service, as a dataset may rely on them.
        if loader._thread_pool and (is_adopted or not options.needs_pool):
            self.threads = self.num_workers
        # Threads share the global generators, so they cannot each draw what a seed says.
        self.in_process |= self.threads > 0 and options.seed is not None

    def job(self) -> Job:
        gluon, batchify_fn = import_mxnet().gluon.data.dataloader, self.loader._batchify_fn
        is_default = batchify_fn in (gluon.default_batchify_fn, gluon.default_mp_batchify_fn)
        return self._job_of(self.loader._dataset, None if is_default else batchify_fn, always_seeded=True)

    def samplers(self) -> Iterable[Any]:
        inner = getattr(self.loader._batch_sampler, "_sampler", None)
        return [self.loader._batch_sampler] if inner is None else [self.loader._batch_sampler, inner]

    def sampling(self) -> Sampling:
        source, ranks = self.loader._batch_sampler, self.ranks()
        data = import_mxnet().gluon.data
        if type(source) is not data.BatchSampler or source._last_batch not in ("keep", "discard", "rollover"):
            return Sampling(source, SAMPLER, True, source, ranks=ranks, per_rank=False, starts_lazily=True)
        sampler = source._sampler
        is_range = type(sampler) is data.SequentialSampler and getattr(sampler, "_start", 0) == 0
        kind = RANGE if is_range else SHUFFLE if type(sampler) is data.RandomSampler else SAMPLER
        may_draw = type(sampler) not in (data.SequentialSampler, data.FilterSampler)
        rollover = _Rollover(source) if source._last_batch == "rollover" else None
        return Sampling(
            source,
            kind,
            True,
            sampler,
            lambda: source._batch_size,
            source._last_batch,
            ranks,
            self.loader._has_batch_size,
            may_draw,
            rollover=rollover,
        )

    def draw_seeds(self, number: int, cursor: SamplerCursor, kept_seed: int | None) -> Seeds:
        """Seeds that follow from `np.random.seed` and `random.seed`, and are new ones each time.

        They cannot be drawn: Gluon's loader draws none, so the next shuffle would differ from Gluon's. So
        each is a digest of a generator's state, and each digest is counted in a part of that state that no
        draw depends on: once MT19937 is past its first word, it reads only the top bit of that word again.
        """
        of_numpy = self.epoch_key(_seed_from_numpy(), number)
        key = derive(of_numpy, _seed_from_python())
        cursor.open()
        return Seeds(of_numpy, key)

    def drop_kept_work(self) -> None:
        self.loader._iter = None

    def start(self, core: LoaderCore) -> EpochIterator:
        epoch = core.epochs.begin(self)
        if self.in_process:
            return core.iterate_in_process(self, epoch, None)
        pacing = Pacing(
            workers=max(self.num_workers, 1),
            prefetch=self.loader._prefetch if self.threads else max(self.loader._prefetch, 1),
            timeout_s=self.loader._timeout,
            timeout_error=multiprocessing.TimeoutError,
        )
        if not self.threads:
            return core.iterate_on_workers(self, epoch, pacing, None)
        iterator = ThreadIterator(core.compiled_here(self, self.job()), epoch, pacing, core.executor.keeper)
        core.executor.iterators.add(iterator)
        core.epochs.note_started(epoch)
        return iterator

    def deliver(self, batch: Any) -> Any:
        """The batch as it is yielded. Call it on the trainer's thread, the only one that may use MXNet."""
        mx, loader, device = import_mxnet(), self.loader, self.options.device
        # A fused batch may have been adopted on another thread, and NumPy mode belongs to a thread.
        if mx.is_np_array() and type(batch) is list and self._has_default_types():
            batch = [field.as_np_ndarray() if type(field) is mx.nd.NDArray else field for field in batch]
        if loader._pin_memory and (device is None or device.device_type != "gpu"):
            batch = mx.gluon.data.dataloader._as_in_context(batch, mx.cpu_pinned(loader._pin_device_id))
        return batch if device is None else moved(batch, device)

    def _has_default_types(self) -> bool:
        return self.options.batch_transform is None and self.job().collate_fn is None


@dataclass(frozen=True)
class _Rollover:
    """Gets and sets the indices that Gluon's BatchSampler keeps for its next epoch."""

    sampler: Any

    def get(self) -> list[Any]:
        return list(self.sampler._prev)

    def set(self, indices: list[Any]) -> None:
        self.sampler._prev = indices


def moved(batch: Any, context: Any) -> Any:
    """The batch in the same containers, its arrays on `context`. The copies are asynchronous."""
    kind = import_mxnet().nd.NDArray
    return map_leaves(batch, lambda leaf: leaf.as_in_context(context) if isinstance(leaf, kind) else leaf)


def _seed_from_numpy() -> int:
    state: Any = np.random.get_state(legacy=False)
    seed = derive(pickle.dumps(state).hex())
    if state["bit_generator"] != "MT19937" or not state["state"]["pos"]:
        return derive(seed, next(_other_counts))
    words = state["state"]["key"]
    words[0] = _counted(int(words[0]))
    np.random.set_state(state)
    return seed


def _seed_from_python() -> int:
    """A seed that the system gave is left out, so a program that never uses `random` need not seed it."""
    version, (first, *rest), gauss = random.getstate()
    uncounted = random.Random(0)
    uncounted.setstate((version, (_TOP_BIT, *rest), gauss))
    seed = derive(first, given_seed(uncounted) or "")
    if not rest[-1]:  # The position among the words.
        return derive(seed, next(_other_counts))
    random.setstate((version, (_counted(first), *rest), gauss))
    return seed


def _counted(word: int) -> int:
    return word & _TOP_BIT | (word + 1) % _TOP_BIT
