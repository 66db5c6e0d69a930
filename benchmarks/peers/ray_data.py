"""Ray Data on a cluster of one node, around OpenCV."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.node import Node

from .opencv_recipe import load_batch, transform
from .recipe import BATCH_SIZE, Batches, Job


def _start(cpus: int) -> None:
    if any(card.isup for name, card in psutil.net_if_stats().items() if name != "lo"):
        raise RuntimeError("Ray asks cloud metadata addresses where it is: start it in a network namespace")
    # The dashboard's process runs even with no dashboard, and is what asks. Ray Data has no need of it.
    Node.start_api_server = lambda *arguments, **keywords: None
    # On finding a TPU, Ray would ask Google's metadata server about it.
    ray.init("local", num_cpus=cpus, num_gpus=0, resources={"TPU": 0}, include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False


def _from_images(job: Job, samples: list[Any]) -> Any:
    labels = {Path(path).parent.name: label for path, label in samples}

    def load(row: dict[str, Any]) -> dict[str, Any]:
        return {"image": transform(row["image"]), "label": labels[Path(row["path"]).parent.name]}

    return ray.data.read_images(job.root, mode="RGB", include_paths=True, shuffle="files").map(load)


def _from_paths(samples: list[Any], batches_a_task: int) -> Any:
    def load(rows: dict[str, Any]) -> dict[str, Any]:
        images, labels = load_batch([order[index] for index in rows["id"]])
        return {"image": images, "label": labels}

    order = random.sample(samples, len(samples))
    blocks = -(-len(order) // (BATCH_SIZE * batches_a_task))
    # With no batch size the two steps fuse, and a block's images need no copy to be joined.
    return ray.data.range(len(order), override_num_blocks=blocks).map_batches(load, batch_size=None)


def batches(job: Job, workers: int, batches_a_task: int | None) -> Batches:
    """With no `batches_a_task`, Ray's `read_images` decodes and chooses the blocks."""
    samples = job.samples()
    try:
        _start(workers)
        while True:
            dataset = _from_paths(samples, batches_a_task) if batches_a_task else _from_images(job, samples)
            for batch in dataset.iter_batches(batch_size=BATCH_SIZE):
                yield batch["image"], batch["label"]
    finally:
        ray.shutdown()
