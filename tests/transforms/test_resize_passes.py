"""The native resize against its definition in integers, so that no faster kernel changes a seed's batches."""

import numpy as np
import pytest
from sample_images import noise

from feedline.transforms.backend import open_images, vector_levels
from feedline.transforms.inputs import Inputs
from feedline.transforms.program import Filter, Layout, Op
from feedline.transforms.reference.geometry import mirror, resize

LEVELS = np.arange(256, dtype=np.float32)
MEAN, STD = np.float32([[[0.485], [0.456], [0.406]], [[0.229], [0.224], [0.225]]])
TABLES = [
    (LEVELS / 255 - MEAN) / STD,
    (LEVELS * np.float32(1 / 255) - MEAN) / STD,
    np.stack([LEVELS / 255] * 3),
    np.stack([LEVELS / 255, LEVELS / 255, np.sqrt(LEVELS)]),
]


@pytest.fixture(params=vector_levels(), autouse=True)
def level(request, monkeypatch):
    monkeypatch.setenv("FEEDLINE_BACKEND", "native")
    monkeypatch.setenv("FEEDLINE_VECTOR_LEVEL", request.param)


def resized_down(image, size, method):
    """Each sum is taken in order, as a different order could round a weight the other way."""
    old = len(image)
    if old == size:
        return image
    scale = old / size
    stretch = max(scale, 1)
    reach = stretch * (2 if method == Filter.BICUBIC else 1)
    centres = (np.arange(size)[:, None] + 0.5) * scale
    firsts = np.maximum((centres - reach + 0.5).astype(int), 0)
    inputs = firsts + np.arange(int(2 * reach) + 2)
    x = np.abs((firsts + 0.5 - centres + (inputs - firsts)) * (1 / stretch))
    if method == Filter.BICUBIC:
        outer = np.where(x < 2, ((-0.5 * x + 2.5) * x - 4) * x + 2, 0)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    else:
        weights = np.maximum(1 - x, 0)
    weights[inputs >= np.minimum((centres + reach + 0.5).astype(int), old)] = 0
    weights *= 1 / weights.cumsum(axis=1)[:, -1:]
    bound = max(weights.max(), 1.9 / min(stretch, old))
    shift = max(bits for bits in range(23) if bound * 2**bits <= 32767)
    whole = (weights * 2**shift + 32768.5).astype(int) - 32768
    sums = np.einsum("ot,ot...->o...", whole, image[np.minimum(inputs, old - 1)])
    return np.clip((sums + 2 ** (shift - 1)) >> shift, 0, 255).astype(np.uint8)


def defined(image, height, width, method, vertical_first, mirrored):
    for axis in (0, 1) if vertical_first else (1, 0):
        image = resized_down(image.swapaxes(0, axis), (height, width)[axis], method).swapaxes(0, axis)
    return image[:, ::-1] if mirrored else image


def render(image, height, width, method, vertical_first, mirrored, table, out):
    ops = [
        Op(resize, np.array([[height, width, method, vertical_first]], float), np.array([True])),
        Op(mirror, np.empty((1, 0)), np.array([mirrored])),
    ]
    layout = Layout.HWC if table is None else Layout.CHW
    open_images(Inputs([image], image.shape[2])).render(ops, table, layout, [out])


def guarded(shape, dtype, offset):
    """An array that starts `offset` bytes into a cache line, and the bytes on both sides of it."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    memory = np.full(size + 320, 77, np.uint8)
    start = 64 + -memory.ctypes.data % 64 + offset
    return memory[start : start + size].view(dtype).reshape(shape), (memory[:start], memory[start + size :])


@pytest.mark.parametrize("method", [Filter.BILINEAR, Filter.BICUBIC])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_resize_has_every_bit_of_its_definition(method, channels):
    rng = np.random.default_rng(0)
    for trial in range(250):
        size = rng.integers(1, [24, 100])
        old_size = np.maximum(size * rng.uniform(0.3, 2.1 if trial % 8 else 7, 2), 1).astype(int)
        image = noise(*old_size, channels, seed=trial)
        # Black and white make the largest sums, of either sign.
        image = [image, image // 128 * 255, np.full_like(image, 255), image // 250][trial % 4]
        case = (image, *size, method, *(rng.random(2) < 0.5))
        out, margins = guarded((*size, channels), np.uint8, 0)
        render(*case, None, out)
        np.testing.assert_array_equal(out, defined(*case), str((old_size, case[1:])))
        assert all((margin == 77).all() for margin in margins)


@pytest.mark.parametrize("offset", [0, 16, 32])
@pytest.mark.parametrize("width", [64, 80, 72, 75])
def test_a_resize_into_planes_of_floats_has_every_bit_of_their_table(width, offset):
    for table in TABLES:
        for old_width, vertical_first in [(50, False), (101, False), (90, True), (200, False)]:
            case = (noise(90, old_width), 67, width, Filter.BILINEAR, vertical_first, True)
            bits, pixels = table.view(np.uint32), defined(*case)
            out, margins = guarded((3, 67, width), np.uint32, offset)
            render(*case, bits, out)
            np.testing.assert_array_equal(out, [bits[channel][pixels[..., channel]] for channel in range(3)])
            assert all((margin == 77).all() for margin in margins)
