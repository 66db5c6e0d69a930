"""DALI as its ResNet-50 example sets it up, with its window decoder."""

from __future__ import annotations

from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types

from .recipe import AREA, BATCH_SIZE, MEAN, RATIO, SIDE, STD, Batches, Job


def pipeline(root: str, batch_size: int, threads: int, on_gpu: bool) -> Any:
    @pipeline_def(
        batch_size=batch_size, num_threads=threads, device_id=0 if on_gpu else None, exec_dynamic=True
    )
    def graph() -> Any:
        files, labels = fn.readers.file(file_root=root, shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, device="mixed" if on_gpu else "cpu", random_area=AREA, random_aspect_ratio=RATIO
        )
        images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
        images = fn.crop_mirror_normalize(
            images,
            dtype=types.FLOAT,
            output_layout="CHW",
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(),
        )
        return images, labels

    built = graph()
    built.build()
    return built


def batches(job: Job, workers: int) -> Batches:
    running = pipeline(job.root, BATCH_SIZE, workers, on_gpu=False)
    while True:
        images, labels = running.run()
        yield np.asarray(images.as_tensor()), labels.as_array().ravel()
