"""The loader that yields NumPy arrays: torch's signature and rules, without torch."""

from __future__ import annotations

import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from ...job import registry
from ...job.frameworks.numpy import default_collate, default_convert
from ...protocol.keys import KeyFile
from ...samplers.plain import BatchSampler, EndlessSampler, RandomSampler, SequentialSampler, batch_count
from ..transport.run import Finish
from .options import DEFAULT_MAX_ERROR_SHARE, LoaderOptions
from .torch_style import DEFAULT_PREFETCH_FACTOR, TorchStyleFrontEnd, TorchStyleLoader

_Sample_co = TypeVar("_Sample_co", covariant=True)

_FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers")
_SEED_LIMIT = (1 << 63) - 1


class NumPyFrontEnd(TorchStyleFrontEnd):
    """The view of a loader that yields NumPy arrays."""

    framework = "numpy"

    @staticmethod
    def is_stream(dataset: Any) -> bool:
        torch_data = sys.modules.get("torch.utils.data")
        if torch_data is not None and isinstance(dataset, torch_data.IterableDataset):
            return True
        return hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")

    def _default_collate_fn(self) -> Callable[[Any], Any]:
        return default_convert if self.loader.batch_sampler is None else default_collate

    def _draw_base_seed(self) -> int:
        if torch := _torch_if_it_draws(self.options, self.generator):
            return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator).item())
        if isinstance(self.generator, np.random.Generator):
            return int(self.generator.integers(_SEED_LIMIT))
        if not (self.generator is None or isinstance(self.generator, np.random.RandomState)):
            raise TypeError(
                "generator must be NumPy's Generator or RandomState, or torch's Generator, "
                f"not {self.generator!r}"
            )
        return int((self.generator or np.random).randint(_SEED_LIMIT, dtype=np.int64))

    def _finish(self) -> Finish | None:
        if self.loader.pin_memory:
            warnings.warn(
                "'pin_memory' argument is set as true, but NumPy arrays are not pinned", stacklevel=6
            )
        return None


class DataLoader(TorchStyleLoader, Generic[_Sample_co]):
    """As `feedline.torch.DataLoader`, but it yields NumPy arrays and imports no framework.

    Order comes from `seed`, else from `generator` (NumPy's or torch's), else from NumPy's global generator.
    With `device="cuda"` it yields CuPy arrays, which other libraries take by DLPack.
    """

    _front_end_class = NumPyFrontEnd
    _constructed = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        address: str | None = None,
        key_file: KeyFile = None,
        seed: int | None = None,
        fuse: bool = True,
        match_torch: bool = False,
        batch_transform: Callable[[Any], Any] | None = None,
        device: str | None = None,
        worker_device: str = "cpu",
        rank: int | str | None = None,
        world_size: int | str | None = None,
        tail: str = "pad",
        on_error: str = "raise",
        max_error_share: float = DEFAULT_MAX_ERROR_SHARE,
        cache: str | None = None,
        cache_bytes: int | None = None,
        scaled_decode: bool = False,
        py_modules: Collection[Any] | None = (),
        hedge: bool = False,
        trust_state: bool = False,
        stream_shard: tuple[int, int] | None = None,
    ) -> None:
        options = LoaderOptions(
            address=address,
            key_file=key_file,
            seed=seed,
            fuse=fuse,
            match_torch=match_torch,
            batch_transform=batch_transform,
            device=device,
            worker_device=worker_device,
            rank=rank,
            world_size=world_size,
            tail=tail,
            on_error=on_error,
            max_error_share=max_error_share,
            cache=cache,
            cache_bytes=cache_bytes,
            scaled_decode=scaled_decode,
            py_modules=py_modules,
            hedge=hedge,
            trust_state=trust_state,
            stream_shard=stream_shard,
        )
        self._configure(options, sampler, batch_sampler, stream=NumPyFrontEnd.is_stream(dataset))
        self.dataset = dataset
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.pin_memory_device = pin_memory_device
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.generator = generator
        self.prefetch_factor = prefetch_factor
        self.persistent_workers = persistent_workers
        self.in_order = in_order
        self._check_worker_options(num_workers > 0 or options.needs_pool)
        if num_workers > 0 and prefetch_factor is None:
            self.prefetch_factor = DEFAULT_PREFETCH_FACTOR
        self.multiprocessing_context = multiprocessing_context
        self._choose_samplers(batch_size, shuffle, sampler, batch_sampler, drop_last)
        by_default = default_convert if self.batch_sampler is None else default_collate
        self.collate_fn = by_default if collate_fn is None else collate_fn
        self._constructed = True
        self.check_worker_number_rationality()

    def __setattr__(self, name: str, value: Any) -> None:
        if self._constructed and name in _FIXED:
            raise ValueError(f"{name} attribute should not be set after {type(self).__name__} is initialized")
        if name == "multiprocessing_context":
            value = _checked_context(value, self.num_workers > 0 or LoaderOptions.of(self).needs_pool)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if not NumPyFrontEnd.is_stream(self.dataset):
            return int(self._front_end().sampling().steps())
        length = self._IterableDataset_len_called = len(self.dataset)
        return length if self.batch_size is None else batch_count(length, self.batch_size, self.drop_last)

    def check_worker_number_rationality(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if cores and self.num_workers > cores and LoaderOptions.of(self).service() is None:
            warnings.warn(
                f"This DataLoader will create {self.num_workers} worker processes in total, "
                f"which is more than the {cores} cores that it may use",
                stacklevel=3,
            )

    # Programs match on the wording of torch's errors, so these keep its key phrases.

    def _check_worker_options(self, has_workers: bool) -> None:
        _refuse(self.num_workers < 0, "num_workers option should be non-negative")
        _refuse(self.timeout < 0, "timeout option should be non-negative")
        if self.prefetch_factor is not None:
            _refuse(not has_workers, "prefetch_factor option could only be specified in multiprocessing")
            _refuse(self.prefetch_factor < 0, "prefetch_factor option should be non-negative")
        _refuse(
            self.persistent_workers and not has_workers, "persistent_workers option needs num_workers > 0"
        )

    def _choose_samplers(
        self, batch_size: int | None, shuffle: bool | None, sampler: Any, batch_sampler: Any, drop_last: bool
    ) -> None:
        if (pipe := registry.libraries().as_datapipe(self.dataset)) and pipe.is_iterable:
            pipe.set_shuffle(shuffle)
            shuffle = None
        if NumPyFrontEnd.is_stream(self.dataset):
            given = {"shuffle": shuffle or None, "sampler": sampler, "batch_sampler": batch_sampler}
            for name, value in given.items():
                _refuse(
                    value is not None, f"DataLoader with IterableDataset: expected unspecified {name} option"
                )
        _refuse(sampler is not None and shuffle, "sampler option is mutually exclusive with shuffle")
        if batch_sampler is not None:
            _refuse(
                batch_size != 1 or shuffle or sampler is not None or drop_last,
                "batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last",
            )
            batch_size, drop_last = None, False
        _refuse(
            batch_size is None and drop_last,
            "batch_size=None option disables auto-batching and is mutually exclusive with drop_last",
        )
        self.sampler = self._default_sampler(bool(shuffle)) if sampler is None else sampler
        self.batch_sampler = (
            batch_sampler if batch_size is None else BatchSampler(self.sampler, batch_size, drop_last)
        )
        self.batch_size = batch_size
        self.drop_last = drop_last

    def _default_sampler(self, shuffle: bool) -> Iterable[Any]:
        if NumPyFrontEnd.is_stream(self.dataset):
            return EndlessSampler()
        if not shuffle:
            return SequentialSampler(self.dataset)
        if torch := _torch_if_it_draws(LoaderOptions.of(self), self.generator):
            sampler: Iterable[Any] = torch.utils.data.RandomSampler(self.dataset, generator=self.generator)
            return sampler
        return RandomSampler(self.dataset, self.generator)


def _torch_if_it_draws(options: LoaderOptions, generator: Any) -> Any:
    """The torch module if the order and base seed come from torch's generator, and otherwise None."""
    torch = sys.modules.get("torch")
    if torch is None or options.seed is not None:
        return None
    draws = isinstance(generator, torch.Generator) or (options.match_torch and generator is None)
    return torch if draws else None


def _refuse(condition: object, message: str) -> None:
    if condition:
        raise ValueError(message)


def _checked_context(context: Any, has_workers: bool) -> Any:
    """The context that `multiprocessing_context` names, checked as torch checks it."""
    if context is None:
        return None
    _refuse(
        not has_workers,
        "multiprocessing_context can only be used with multi-process loading (num_workers > 0), "
        "but got num_workers=0",
    )
    if isinstance(context, str):
        methods = multiprocessing.get_all_start_methods()
        _refuse(
            context not in methods,
            f"multiprocessing_context option should specify a valid start method in {methods}: {context!r}",
        )
        return multiprocessing.get_context(context)
    if not isinstance(context, multiprocessing.context.BaseContext):
        raise TypeError(
            f"multiprocessing_context option should be a valid context or its name, not {context!r}"
        )
    return context
