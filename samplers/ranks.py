"""`rank`, `world_size` and `tail`: which part of each global batch is this process's."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..system.launchers import trainers_rank
from ..system.registry import quirks

AUTO = "auto"
_TAILS = ("pad", "drop", "exact")
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass(frozen=True)
class Ranks:
    """This process's rank, the number of ranks, and the rule for samples that do not divide evenly."""

    rank: int
    world_size: int
    tail: str

    def share(self, count: int, *, equal: bool) -> range:
        """This rank's offsets in a global batch of `count`. Those past its end are padding.

        Without `equal`, shares may differ by one sample so long as each rank has something.
        """
        each, over = divmod(count, self.world_size)
        if self.tail == "exact" or (each and not equal):
            start = self.rank * each + min(self.rank, over)
            return range(start, start + each + (self.rank < over))
        each += self.tail == "pad" and over > 0
        return range(self.rank * each, (self.rank + 1) * each)


def check_ranks(
    rank: Any, world_size: Any, tail: Any, *, seed: int | None, stream: bool, samplers: Iterable[Any]
) -> None:
    if not isinstance(tail, str) or tail not in _TAILS:
        raise ValueError(f"tail must be 'pad', 'drop' or 'exact', not {tail!r}")
    if rank is None and world_size is None:
        return
    for name, value in (("rank", rank), ("world_size", world_size)):
        if isinstance(value, bool) or not (value in (None, AUTO) or hasattr(value, "__index__")):
            raise TypeError(f"{name} must be an integer or 'auto', not {value!r}")
    if None in (rank, world_size) and AUTO not in (rank, world_size):
        raise ValueError("rank and world_size go together: give both, or rank='auto'")
    if AUTO not in (rank, world_size):
        resolve_ranks(rank, world_size, tail)
    if stream:
        raise ValueError(
            "rank and world_size cannot divide a stream, which has no indices: let it shard itself, "
            "by torch.distributed.get_rank() or the RANK variable. If several ranks read each part, "
            "say which this one reads with stream_shard=(rank, world_size)"
        )
    if seed is None:
        raise ValueError("rank and world_size need seed, the same on every rank, so that all share one order")
    for sampler in samplers:
        if shard_of([sampler]) is not None:
            raise ValueError(
                f"rank and world_size divide each batch between the ranks, and so does this loader's "
                f"{type(sampler).__name__}. Use shuffle=True in its place; under Lightning, "
                "pass use_distributed_sampler=False to the Trainer"
            )


def checked_stream_shard(shard: Any, *, stream: bool) -> tuple[int, int] | None:
    if shard is None:
        return None
    if not stream:
        raise ValueError("stream_shard is for streams: give a dataset with indices rank and world_size")
    try:
        rank, world_size = map(operator.index, shard)
    except (TypeError, ValueError):
        raise TypeError(f"stream_shard must be two integers, (rank, world_size), not {shard!r}") from None
    if not 0 <= rank < world_size:
        raise ValueError(f"stream_shard's rank must be from 0 to world_size - 1, but it is {shard!r}")
    return rank, world_size


def resolve_ranks(rank: Any, world_size: Any, tail: str) -> Ranks | None:
    """Fill in any "auto". Call it at each use, as the process group may be made after the loader."""
    if rank is None and world_size is None:
        return None
    if AUTO in (rank, world_size):
        launched = launched_as()
        if launched is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError("rank='auto' found WORLD_SIZE but no RANK: call init_process_group first")
        given = rank, world_size
        rank, world_size = (
            found if value in (None, AUTO) else value
            for value, found in zip(given, launched or (0, 1), strict=True)
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but is {rank} with world_size={world_size}")
    return Ranks(operator.index(rank), operator.index(world_size), tail)


def launched_as() -> tuple[int, int] | None:
    """This process's rank and world size, from torch.distributed or else from its launcher."""
    if (in_group := trainers_rank()) is not None:
        return in_group
    variables = os.environ
    # A batch script is told the size of its allocation, but is one process until it calls srun.
    in_batch_script = "SLURM_JOB_ID" in variables and "SLURM_STEP_ID" not in variables
    for names in _LAUNCHERS:
        rank, size = (variables.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and not (in_batch_script and names[0] == "SLURM_PROCID"):
            return int(rank), int(size)
    return None


def shard_of(samplers: Iterable[Any]) -> tuple[int, int] | None:
    """The rank and world size of the first sampler that shards by itself."""
    for sampler in samplers:
        for names in quirks.SHARDING_NAMES:
            rank, size = (getattr(sampler, name, None) for name in names)
            if isinstance(rank, int) and isinstance(size, int):
                return rank, size
    return None
