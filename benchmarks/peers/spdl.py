"""SPDL: a pipeline of threads, around OpenCV or around its own FFmpeg decoder."""

from __future__ import annotations

import itertools
import random
from typing import Any

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

from .opencv_recipe import load_batch, load_sample, normalise
from .recipe import BATCH_SIZE, SHAPE, SIDE, Batches, Job, Sample, draw_window, shuffled_batches


def _stack(samples: list[tuple[Any, int]]) -> tuple[Any, Any]:
    images, labels = zip(*samples, strict=True)
    return np.stack(images), np.array(labels)


def _load_batch_with_ffmpeg(samples: list[Sample]) -> tuple[Any, Any]:
    images = np.empty(SHAPE, np.float32)
    for (path, _), place in zip(samples, images, strict=True):
        packets = spdl.io.demux_image(path)
        left, top, width, height = draw_window(packets.width, packets.height)
        filters = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        filters += ["format=pix_fmts=rgb24", *["hflip"] * random.getrandbits(1)]
        frames = spdl.io.decode_packets(packets, filter_desc=",".join(filters))
        normalise(spdl.io.to_numpy(spdl.io.convert_frames(frames)), place)
    return images, np.array([label for _, label in samples])


def batches(job: Job, workers: int, task: str, antialias: bool = False) -> Batches:
    """A `task` is a sample or a batch. FFmpeg is the one that antialiases."""
    source = itertools.chain.from_iterable(map(shuffled_batches, itertools.repeat(job.samples())))
    builder = PipelineBuilder().add_source(source)
    if task == "batch":
        load = _load_batch_with_ffmpeg if antialias else load_batch
        builder = builder.pipe(load, concurrency=workers, output_order="input")
    else:
        builder = builder.disaggregate().pipe(load_sample, concurrency=workers, output_order="input")
        builder = builder.aggregate(BATCH_SIZE).pipe(_stack)
    pipeline = builder.add_sink(2).build(num_threads=workers + 1)
    with pipeline.auto_stop():
        yield from pipeline
