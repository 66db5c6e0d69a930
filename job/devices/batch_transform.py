"""Runs a job's `batch_transform` on a batch that is on a GPU, in the process of the GPU stage."""

from __future__ import annotations

import json
from contextlib import ExitStack
from typing import Any

from ...protocol.messages import Report
from ..blame import blame_on, culprit_of
from ..fetch import describe_indices
from ..generators import global_generators, set_states
from ..scopes import scope_of
from ..seeding import derive, globals_seeded
from ..spec import Job, Order
from . import libraries
from .bridges import to_host
from .containers import map_leaves
from .errors import is_out_of_memory
from .stage import Stage


def transform_on_gpu(job: Job, stage: Stage, batch: Any, order: Order, report: Report, *, keep: bool) -> Any:
    """The result is complete. With `keep` its arrays stay on the GPU, and otherwise come to the host."""
    assert job.batch_transform is not None
    try:
        with stage.device:
            with ExitStack() as seeded:
                seeded.enter_context(globals_seeded(derive(order.key, "task", order.position)))
                set_states(global_generators(), json.loads(report.generators or "{}"))
                seeded.enter_context(scope_of(job, derive(order.key, "batch"), order.position))
                seed = derive(order.key, "device", order.position)
                libraries.seed_generators(stage.device.index, seed, seeded)
                seeded.enter_context(stage.bridge.seeded(seed))
                result = job.batch_transform(batch)
            for stream in libraries.current_streams(stage.device.index):
                stage.device.record_on(stream).wait()
            return _lent(stage, result) if keep else to_host(result)
    except Exception as error:
        failure = stage.out_of_memory() if is_out_of_memory(error) else error
        blame_on(failure, describe_indices(job, order.indices))
        if isinstance(error, StopIteration):  # It would end the trainer's loop without a word.
            raise RuntimeError(f"StopIteration was raised while loading {culprit_of(error)}") from error
        if failure is error:
            raise
        raise failure from error


def _lent(stage: Stage, result: Any) -> Any:
    """Like the stage's own arrays, the result's may be read on any stream and then dropped."""

    def lend(leaf: Any) -> Any:
        array = stage.bridge.resident(leaf)
        return leaf if array is None else stage.lend(array)

    return map_leaves(result, lend, stage.bridge.is_leaf)
