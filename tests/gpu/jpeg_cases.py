"""Runs the JPEG kernels on some files, and says what the CPU makes of the same files."""

from dataclasses import dataclass

import numpy as np
from sample_images import crop_each

from feedline.transforms.cuda.commands import CommandList
from feedline.transforms.cuda.jpeg import decode, read_jpegs
from feedline.transforms.inputs import Inputs

GAP = 5  # Bytes between two windows, which no kernel may write.


@dataclass
class Decoded:
    accepted: np.ndarray
    status: np.ndarray
    windows: np.ndarray
    images: list


def allocate(nbytes):
    return np.full(nbytes, 0xEE, np.uint8)


def whole(sizes):
    return np.hstack([np.zeros_like(sizes), sizes])


def random_windows(sizes, random):
    extents = random.integers(1, np.maximum(sizes, 1) + 1)
    return np.hstack([random.integers(0, np.maximum(sizes, 1) - extents + 1), extents])


def decode_files(run_commands, files, windows=whole, *, seed=0, **options):
    """`windows` is an array, or a function of the images' sizes."""
    inputs = Inputs(files, **options)
    jpegs = read_jpegs(inputs, allocate)
    windows = np.array(windows(jpegs.sizes) if callable(windows) else windows) * jpegs.accepted[:, None]
    lengths = windows[:, 2] * windows[:, 3] * inputs.channels
    offsets = np.cumsum(lengths + GAP) - lengths
    commands = CommandList()
    pixels, status = commands.zeros(offsets[-1] + lengths[-1]), commands.zeros(4 * len(inputs))
    decode(commands, jpegs, windows, pixels, offsets, status)
    memory = run_commands(commands, seed=seed)
    assert not memory[pixels][offsets[:, None] - 1 - np.arange(GAP)].any()
    images = [
        memory[pixels][offset : offset + length].reshape(*window[2:], inputs.channels)
        for offset, length, window in zip(offsets, lengths, windows, strict=True)
    ]
    return Decoded(jpegs.accepted, memory[status].view(np.int32), windows, images)


def on_cpu(data, window, **options):
    return np.asarray(crop_each(data, [window], **options)[0])
