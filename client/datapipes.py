"""The trainer's side of torch's DataPipes. Whoever has one has imported torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..job.datapipes import PipeSetup


def is_iter_pipe(dataset: object) -> bool:
    return _is_a(dataset, "IterDataPipe")


def is_pipe(dataset: object) -> bool:
    return is_iter_pipe(dataset) or _is_a(dataset, "MapDataPipe")


def _is_a(dataset: object, name: str) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), name, ()))


def set_shuffle(pipe: Any, shuffle: bool | None) -> None:
    from torch.utils.data.graph_settings import apply_shuffle_settings

    apply_shuffle_settings(pipe, shuffle)


def setup_for_workers(pipe: Any, worker_init_fn: Callable[[int], None] | None) -> PipeSetup:
    from torch.utils.data.graph import traverse_dps

    return PipeSetup(traverse_dps(pipe), *_world_size_and_rank(), worker_init_fn)


def shard_in_process(pipe: Any) -> None:
    from torch.utils.data.graph_settings import apply_sharding

    apply_sharding(pipe, *_world_size_and_rank())


def seed_of_first_rank(seed: int) -> int:
    """Ranks must shuffle alike, or their shards would overlap."""
    import torch
    from torch import distributed

    if _world_size_and_rank()[0] == 1:
        return seed
    holder = torch.tensor(seed, device="cpu")
    distributed.broadcast(holder, src=0, group=_cpu_group(distributed.group.WORLD))
    return int(holder)


@functools.lru_cache(maxsize=1)
def _cpu_group(world: object) -> Any:
    from torch import distributed

    return distributed.new_group(backend="gloo")


def _world_size_and_rank() -> tuple[int, int]:
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size(), distributed.get_rank()
    return 1, 0
