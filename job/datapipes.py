"""What torch's loader does to a worker's copy of a DataPipe: shard it, and seed it like every other copy."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PipeRequest:
    """Stands in an order for the indices of an IterDataPipe, which has none."""

    count: int
    shared_seed: int

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class PipeSetup:
    """The `worker_init_fn` of a DataPipe's job.

    The graph is traced in the trainer. torch traces with plain pickle, which in a worker could not find
    the functions that came by value.
    """

    graph: Any
    world_size: int
    rank: int
    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        from torch.utils.data import get_worker_info

        info = get_worker_info()
        assert info is not None
        _shard(self.graph, info.num_workers * self.world_size, worker * self.world_size + self.rank, None)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)

    def seed(self, shared_seed: int) -> None:
        import torch
        from torch.utils.data.graph_settings import get_all_graph_pipes

        generator = torch.Generator().manual_seed(shared_seed)
        for pipe in get_all_graph_pipes(self.graph):
            if set_seed := _method(pipe, "set_seed"):
                set_seed(int(torch.empty((), dtype=torch.int64).random_(generator=generator)))


def _method(pipe: Any, name: str) -> Any:
    found = getattr(pipe, name, None)
    return found if inspect.ismethod(found) else None


def _shard(graph: Any, shards: int, shard: int, sharded_by: Any) -> None:
    from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

    for pipe, sources in graph.values():
        apply = _method(pipe, "apply_sharding")
        if apply and sharded_by is not None:
            raise RuntimeError(
                f"Sharding twice on a single pipeline would lose data: both {sharded_by} and {pipe} shard it"
            )
        if apply:
            takes_group = len(inspect.signature(apply).parameters) > 2
            apply(shards, shard, **({"sharding_group": SHARDING_PRIORITIES.DEFAULT} if takes_group else {}))
        _shard(sources, shards, shard, pipe if apply else sharded_by)
