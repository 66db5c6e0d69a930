"""One loader's turn, in a process of its own. Its argument is the request, as JSON.

The timed stretch runs from just after the warm-up to the same place in the next epoch. So it holds one
epoch's work and one change of epoch, and the consumer never pauses to let a loader get ahead.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from .checks import Consumer
from .processes import adopt_orphans, tree_cpu_s, tree_pss_mb
from .recipe import BATCH_SIZE, Job


def _busy_s() -> float:
    """Of the cores that this process may use, whoever used them."""
    times = psutil.cpu_times(percpu=True)
    return sum(times[core].user + times[core].nice + times[core].system for core in os.sched_getaffinity(0))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # Another build of it, such as one for another CUDA.
        return "unknown"


def run(request: dict[str, Any]) -> dict[str, Any]:
    try:
        module = importlib.import_module(f".{request['module']}", __package__)
    except ModuleNotFoundError as error:
        return {"missing": error.name}
    imported = time.monotonic()
    job, consumer = Job(*request["job"]), Consumer()
    with contextlib.closing(module.batches(job, **request["setting"])) as batches:

        def read(count: int) -> None:
            for _ in range(count):
                consumer.read(*next(batches))

        read(1)
        first_batch = time.monotonic()
        read(2 * request["setting"]["workers"] - 1)  # As many as it may have made ahead while starting.
        cpu_s, busy_s, began = tree_cpu_s(), _busy_s(), time.monotonic()
        read(job.images // BATCH_SIZE)
        elapsed_s, busy_s, cpu_s = time.monotonic() - began, _busy_s() - busy_s, tree_cpu_s() - cpu_s
        pss_mb = tree_pss_mb()
    consumer.judge(job, request["reference"])
    return {
        "versions": {package: _version(package) for package in request["packages"]},
        "figures": {
            "images_per_s": job.images / elapsed_s,
            "cpu_ms_per_image": 1000 * cpu_s / job.images,
            "pss_mb": pss_mb,
            "first_batch_s": first_batch - request["launched"],
            "first_batch_after_imports_s": first_batch - imported,
            "others_share_of_cores": max(0, busy_s - cpu_s) / (elapsed_s * job.cores),
        },
    }


if __name__ == "__main__":
    adopt_orphans()
    asked = json.loads(sys.argv[1])
    Path(asked["answer"]).write_text(json.dumps(run(asked)))
