"""Grain's Dataset API around OpenCV, as in its image tutorials, on threads or on processes."""

from __future__ import annotations

import contextlib
from typing import Any

import grain
from absl import flags

from .opencv_recipe import load_batch, load_sample
from .recipe import BATCH_SIZE, Batches, Job


def _load_columns(columns: tuple[Any, Any]) -> tuple[Any, Any]:
    return load_batch(list(zip(*columns, strict=True)))


def batches(job: Job, workers: int, task: str, threads: bool) -> Batches:
    """A `task` is a sample or a batch. The dataset repeats, so that its workers start only once."""
    flags.FLAGS.mark_as_parsed()  # Grain reads flags, and expects `absl.app` to have parsed them.
    dataset = grain.MapDataset.source(job.samples()).shuffle(seed=0).repeat()
    if task == "batch":
        dataset, ahead = dataset.batch(BATCH_SIZE).map(_load_columns), 2 * workers
    else:
        dataset, ahead = dataset.map(load_sample), 2 * workers * BATCH_SIZE
    reading = grain.ReadOptions(workers, ahead) if threads else grain.ReadOptions(0, 0)
    stream = dataset.to_iter_dataset(reading)
    if task == "sample":
        stream = stream.batch(BATCH_SIZE)
    if not threads:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=2))
    with contextlib.closing(iter(stream)) as iterator:
        yield from iterator
