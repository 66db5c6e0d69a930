"""No loader at all: forked processes run OpenCV and write into shared memory that is used over and over."""

from __future__ import annotations

import itertools
import math
import mmap
import multiprocessing
from collections import deque
from typing import Any

import numpy as np

from .opencv_recipe import load_batch
from .recipe import SHAPE, Batches, Job, Sample, shuffled_batches

_slots: list[Any] = []


def _fill(slot: int, samples: list[Sample]) -> tuple[int, Any]:
    return slot, load_batch(samples, _slots[slot])[1]


def batches(job: Job, workers: int) -> Batches:
    for _ in range(2 * workers):
        _slots.append(np.frombuffer(mmap.mmap(-1, 4 * math.prod(SHAPE)), np.float32).reshape(SHAPE))
    tasks = itertools.chain.from_iterable(map(shuffled_batches, itertools.repeat(job.samples())))
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        pending = deque(pool.apply_async(_fill, (slot, next(tasks))) for slot in range(len(_slots)))
        while True:
            slot, labels = pending.popleft().get()
            yield _slots[slot], labels
            pending.append(pool.apply_async(_fill, (slot, next(tasks))))
