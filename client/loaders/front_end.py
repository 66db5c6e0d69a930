"""What the core of a loader needs to know of the class that a program uses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from ...job.seeding import derive
from ...job.spec import Job
from ...samplers.ranks import Ranks, resolve_ranks
from ...samplers.sampling import Sampling
from ..ordering.epoch import Seeds
from ..ordering.sampler_cursor import SamplerCursor
from ..workers.starter import StartMethod, choose_start_method
from .options import LoaderOptions


class FrontEnd(ABC):
    """A view of one loader's attributes in the core's terms, with its framework's rules.

    A new one is made for each call, as programs change a loader's attributes. The core keeps none, so that
    dropping a loader ends its workers at once.
    """

    framework: ClassVar[str]

    multiprocessing_context: Any = None
    generator: Any = None  # The loader's argument of that name.
    in_order = True
    stateful_workers: int | None = None  # Their number, if there are any. A stream in process has 0.
    keeps_copies = False  # Whether the copies of the dataset that are read live on into the next epoch.
    kept_seed: int | None = None  # The base seed of persistent workers, if there are any.

    def __init__(self, loader: Any, options: LoaderOptions, num_workers: int, *, is_adopted: bool) -> None:
        """A loader that `feedline run` has adopted goes to a service only if it has workers of its own."""
        self.loader, self.options, self.num_workers = loader, options, num_workers
        self.service, self.is_adopted = options.service(), is_adopted
        self.in_process = num_workers <= 0 and (is_adopted or not options.needs_pool)
        self.threads = 0  # The number of the trainer's threads that take the place of worker processes.

    @abstractmethod
    def job(self) -> Job:
        """The job as the user wrote it."""

    @abstractmethod
    def samplers(self) -> Iterable[Any]:
        """The user's objects that decide the order, outermost first."""

    @abstractmethod
    def sampling(self) -> Sampling: ...

    @abstractmethod
    def draw_seeds(self, number: int, cursor: SamplerCursor, kept_seed: int | None) -> Seeds:
        """Draw an unseeded epoch's seeds as the framework does, and open `cursor` when it would."""

    @abstractmethod
    def drop_kept_work(self) -> None:
        """Drop the persistent workers or the prefetched epoch that the next `iter()` would use."""

    def job_to_run(self) -> Job:
        """`job()`, with any preparation that is too costly to repeat for every call."""
        return self.job()

    def shared_seed(self, seed: int, number: int) -> int | None:
        return None

    def asked_start_method(self) -> StartMethod:
        return choose_start_method(self.multiprocessing_context, on_service=self.service is not None)

    def ranks(self) -> Ranks | None:
        return resolve_ranks(self.options.rank, self.options.world_size, self.options.tail)

    def epoch_key(self, *parts: int) -> int:
        """The key of an epoch's draws. Ranks that shard with their own sampler get different ones."""
        for sampler in self.samplers():
            for name in ("rank", "process_index", "epoch"):
                if isinstance(value := getattr(sampler, name, None), int):
                    parts += (value,)
        return derive(*parts)

    def _job_of(self, dataset: Any, collate_fn: Callable[[Any], Any] | None, **more: Any) -> Job:
        options = self.options
        options.check_scaled_decode()  # Again, as attributes may have been set since.
        names = ("fuse", "batch_transform", "on_error", "cache", "cache_bytes", "scaled_decode", "py_modules")
        more |= {name: getattr(options, name) for name in names}
        return Job(self.framework, dataset, collate_fn, seeded=options.seed is not None, **more)
