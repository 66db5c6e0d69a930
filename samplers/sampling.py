"""How a loader's order is made, in the same terms for torch's samplers and Gluon's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..system.registry import quirks
from .bucket_sampler import BucketSampler
from .plain import BatchSampler
from .ranks import Ranks

RANGE = "range"
SHUFFLE = "shuffle"  # The framework's own, which visits each index once. `seed` takes its place.
SAMPLER = "sampler"  # Any other sampler, which may be users' code.
STREAM = "stream"


class Rollover(Protocol):
    """Where a batch sampler keeps the indices of an unfinished batch for its next epoch."""

    def get(self) -> list[Any]: ...
    def set(self, indices: list[Any]) -> None: ...


@dataclass(frozen=True)
class Sampling:
    """A loader's samplers and batching, as they are at one moment."""

    source: Any  # What the framework's loader would iterate over.
    kind: str
    batched: bool
    sampler: Any  # The sampler inside a stock batch sampler. Otherwise it is `source`.
    batch_size: Callable[[], int] | None = None  # Of a stock `source`. Programs change it in mid-epoch.
    last_batch: str = "keep"  # "keep", "discard" or "rollover", as in Gluon.
    ranks: Ranks | None = None
    per_rank: bool = True  # False if the user's batch sampler gives the global batches.
    may_draw: bool = True  # False spares a seeded epoch the cost of isolating each pull.
    starts_lazily: bool = False  # Whether a seeded `iter(source)` belongs to the first pull.
    rollover: Rollover | None = None

    def global_size(self) -> int | None:
        """How many of the sampler's entries make a step. None if a batch sampler decides."""
        ranks = self.ranks.world_size if self.ranks and self.per_rank else 1
        if self.batch_size is not None:
            return int(self.batch_size()) * ranks
        return None if self.batched else ranks

    def steps(self) -> int:
        size = self.global_size()
        if self.ranks is None or size is None:
            return len(self.source)
        rolled_over = len(self.rollover.get()) if self.rollover else 0
        full, rest = divmod(len(self.sampler) + rolled_over, size)
        has_full, has_rest = (bool(self.ranks.share(count, equal=self.per_rank)) for count in (size, rest))
        return full * has_full + (has_rest and self.last_batch == "keep")

    @property
    def has_plain_integers(self) -> bool:
        return self.kind == SHUFFLE and type(self.sampler).__module__.startswith("torch.")

    def describe(self) -> str:
        return f"{self.kind}({len(self.sampler)})" if self.kind in (RANGE, SHUFFLE) else self.kind

    def covers(self, length: int | None) -> bool:
        """Whether the sampler may yield any row of a dataset of that length."""
        sampler = self.sampler
        if _is_stock(sampler, "RandomSampler"):
            return len(sampler.data_source) == length
        if _is_stock(sampler, "DistributedSampler"):
            return len(sampler.dataset) == length
        return self.kind in (RANGE, SHUFFLE) and len(sampler) == length


def torch_sampling(
    source: Any, ranks: Ranks | None, *, batched: bool, stream: bool, per_rank: bool
) -> Sampling:
    groups = batched and _is_stock(source, "BatchSampler")
    sampler = source.sampler if groups else source
    if groups and isinstance(sampler, BucketSampler):
        raise ValueError("a BucketSampler yields whole batches: pass it as batch_sampler=, and not sampler=")
    if stream:
        kind = STREAM
    elif _is_stock(sampler, "SequentialSampler"):
        kind = RANGE
    else:
        kind = SHUFFLE if _is_stock(sampler, "RandomSampler") and _visits_each_once(sampler) else SAMPLER
    if groups:
        last_batch = "discard" if source.drop_last else "keep"
        return Sampling(source, kind, True, sampler, lambda: source.batch_size, last_batch, ranks, per_rank)
    return Sampling(source, kind, batched, sampler, ranks=ranks, per_rank=per_rank)


def _is_stock(sampler: object, name: str) -> bool:
    """Whether it is torch's or Feedline's own class of that name, and not a subclass."""
    kind = type(sampler)
    return kind.__name__ == name and kind.__module__ in (*quirks.SAMPLER_HOMES, BatchSampler.__module__)


def shuffles_freely(sampler: Any) -> bool:
    """Whether it is one of the stock samplers that draw any index at any step."""
    if _is_stock(sampler, "DistributedSampler"):
        return bool(sampler.shuffle)
    return any(_is_stock(sampler, f"{kind}RandomSampler") for kind in ("", "Subset", "Weighted"))


def _visits_each_once(sampler: Any) -> bool:
    return not getattr(sampler, "replacement", False) and len(sampler) == len(sampler.data_source)
