"""The trainer's place in a distributed run, for datasets that shard themselves by it."""

from __future__ import annotations

import importlib
import sys
from typing import NoReturn

# What torchrun, Lightning, Slurm and MPI say of a process's place. Nothing secret belongs here.
LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NNODES"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "PMI_RANK", "PMI_SIZE"),
)


def trainers_rank() -> tuple[int, int] | None:
    """The rank and world size, if torch.distributed has a default group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def assume_rank(rank: int, world_size: int) -> None:
    """In a worker: make torch.distributed answer as it does in the trainer, without joining its group."""
    importlib.import_module("torch.distributed").GroupMember.WORLD = _AbsentGroup(rank, world_size)


class _NotInWorkers(RuntimeError, AttributeError):
    """An AttributeError too, for `hasattr`."""


class _AbsentGroup:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._world_size

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotInWorkers(
            f"a worker knows the trainer's rank and world size, but is no member of its process group "
            f"(ProcessGroup.{name} was asked for): communicate in the trainer"
        )
