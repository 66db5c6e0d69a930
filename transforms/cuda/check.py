"""Compares a small batch on a device with the CPU's."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from ..inputs import Inputs
from ..plan import Plan
from ..program import Array
from ..randomness import Draws
from ..steps.colour import ColorJitter
from ..steps.erasing import RandomErasing
from ..steps.geometry import RandomHorizontalFlip, RandomResizedCrop
from ..steps.values import Normalize, ToTensor
from .device import DeviceError
from .renderer import Renderer

_SIZES = ((96, 128), (131, 77), (64, 64), (150, 203))
# The largest and the mean difference allowed, in levels of 255.
_KERNEL_TOLERANCE = (2.0, 0.3)
# Decoders round and interpolate chroma in their own ways. A wrong window or order of channels is far outside.
_DECODER_TOLERANCE = (16.0, 2.0)


def self_check(renderer: Renderer, decoding: bool = True) -> str:
    """A line on how near the device comes to the CPU. Raises DeviceError if that is not near enough."""
    scenes = [_scene(*size) for size in _SIZES]
    crop = (RandomResizedCrop(48, scale=(0.3, 1)), RandomHorizontalFlip())
    # The jitter only dims, so that it does not widen the differences that the resize is allowed.
    rest = (ColorJitter((0.6, 0.9), (0.6, 0.9)), ToTensor(), Normalize(0.5, 1), RandomErasing(1))
    findings = [_compare(renderer, "kernels", Plan(crop + rest), Inputs(scenes), _KERNEL_TOLERANCE)]
    if decoding:
        files = [_jpeg(scene, subsampling=number % 3) for number, scene in enumerate(scenes)]
        # Otherwise a decoder that cannot load would pass, with every file falling back to the CPU.
        if not renderer.decodes(files[2], (9, 9, 40, 40)):
            raise DeviceError(
                f"CUDA cannot decode a plain JPEG on {renderer.device.name}: nvJPEG may be missing, "
                "which feedline[cuda12] and feedline[cuda13] install"
            )
        plan = Plan([*crop, ToTensor()])
        findings.append(_compare(renderer, "decoded JPEGs", plan, Inputs(files), _DECODER_TOLERANCE))
    return f"{renderer.device.name} matches the CPU: {'; '.join(findings)}"


def _compare(
    renderer: Renderer, what: str, plan: Plan, inputs: Inputs, tolerance: tuple[float, float]
) -> str:
    expected, actual = (
        stack(plan, inputs, Draws(1, range(len(inputs))), lambda nbytes: np.zeros(nbytes, np.uint8))
        for stack in (Plan.stack, renderer.stack_on_host)
    )
    with np.errstate(all="ignore"):  # A faulty device may write anything.
        errors = np.abs(actual.astype(np.float64) - expected) * 255
    finding = f"{what} differ by at most {errors.max():.0f} of 255 levels, {errors.mean():.2f} on average"
    if not (errors.max() < tolerance[0] + 0.5 and errors.mean() < tolerance[1]):
        raise DeviceError(f"CUDA gives wrong results on {renderer.device.name}: against the CPU, {finding}")
    return finding


def _scene(height: int, width: int) -> Array:
    """Fine detail in brightness, which shows a shift, and gentle colour, on which decoders agree."""
    rows, columns = np.mgrid[:height, :width]
    detail = 50 * np.sin(rows / 3) * np.cos(columns / 2)
    colours = np.dstack([60 + 130 * rows / height, 190 - 130 * columns / width, np.full_like(detail, 70)])
    scene: Array = (colours + detail[..., None]).astype(np.uint8)
    return scene


def _jpeg(pixels: Array, subsampling: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90, subsampling=subsampling)
    return file.getvalue()
