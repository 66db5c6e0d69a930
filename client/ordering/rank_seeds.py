"""Keeps ranks' draws different when `worker_init_fn` seeds by rank, and every batch has its own seed.

Seeding each batch overwrites the seeds that the function sets, which also depend on the worker that it ran
in. So a short-lived fork of the trainer calls it as worker 0, with a fixed seed, and a digest of what it did
to the generators becomes part of the epoch's key. Ranks that it treats alike get the same digest.
"""

from __future__ import annotations

import os
import select
import sys
from collections.abc import Iterable
from typing import Any

from ...job import frameworks
from ...job.owned_generators import parts_of
from ...job.seeding import derive, seed_like_torch
from ...job.spec import Job
from ...job.worker_info import WorkerInfo, set_worker_info
from ...samplers.ranks import launched_as, shard_of
from ...state.generator_search import find_generators
from ...state.generators import global_generators, seeded_as_usual, state_of, states_of
from ...system.forking import start_fork
from ...system.registry import quirks

_SEED = 12_345  # Small, so that no `% 2**32` changes it.
_TIMEOUT_S = 30.0
_RANK_WORDS = ("rank", "process_index")


def added_by_init_fn(job: Job, samplers: Iterable[Any]) -> tuple[int, ...]:
    """The parts to add to the epoch's key. There are none if the function only passes on torch's seed."""
    if job.worker_init_fn is None:
        return ()
    rank, world_size = launched_as() or (0, 1)
    if (shard := shard_of(samplers)) is not None and shard[1] >= world_size:
        return ()  # The sampler's rank is in the key, and no two ranks share it.
    # The function may have side effects, so it gets extra calls only where there may be ranks.
    if world_size == 1 and not _mentions_a_rank(job.worker_init_fn):
        return ()
    digest = _digest_from_a_fork(job)
    if digest == 0:
        return ()
    # If the function cannot be tried here, or seeds from the system's entropy, make every rank differ.
    return (rank,) if digest is None or digest != _digest_from_a_fork(job) else (digest,)


def _mentions_a_rank(function: Any) -> bool:
    words = find_generators([("worker_init_fn", function)]).words
    return any(part in word.lower() for word in words for part in _RANK_WORDS)


def _digest_from_a_fork(job: Job) -> int | None:
    if sys.platform != "linux":
        return None
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as answer:
        try:
            child = start_fork(lambda: _answer(job, writing))
        finally:
            os.close(writing)
        try:
            poller = select.poll()
            poller.register(answer, select.POLLIN)
            text = answer.read(32) if poller.poll(_TIMEOUT_S * 1000) else b""
        finally:
            if child.wait(1.0) is None:
                child.kill()
                child.wait()
            child.close()
    return int(text) if text else None


def _answer(job: Job, descriptor: int) -> None:
    try:
        digest = _digest(job)
    except Exception:  # The workers will raise it, unless the data is only on their machines.
        return
    os.write(descriptor, str(digest).encode())


def _digest(job: Job) -> int:
    """A digest of the generators that the function seeds from more than the worker's seed, or 0."""
    assert job.worker_init_fn is not None
    quirks.limit_loaded_libraries()
    info = WorkerInfo(0, 1, _SEED, job.dataset)
    set_worker_info(info)
    for framework in frameworks.loaded():
        framework.prepare_worker()
        framework.set_worker_info(info)
    seed_like_torch(_SEED, 0)
    before = states_of(_all_generators(job))
    job.worker_init_fn(0)
    changed = [
        (name, state)
        for name, generator in _all_generators(job).items()
        if (state := state_of(generator)) != before.get(name) and not seeded_as_usual(generator, _SEED)
    ]
    return derive(repr(changed)) if changed else 0


def _all_generators(job: Job) -> dict[str, Any]:
    return global_generators() | find_generators(parts_of(job)).generators
