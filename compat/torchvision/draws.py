"""Steps that draw from torch's generator exactly as torchvision's random transforms do."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import transforms
from ...compiler.provenance import Unfusable
from ...transforms.backends.reference import geometry
from ...transforms.backends.reference.adjustment import Adjustment
from ...transforms.core.drawn import Drawn, Generators
from ...transforms.core.program import Kernel, Layout, Program, Size
from ...transforms.core.randomness import Draws
from ...transforms.core.torch_generator import TorchGenerator
from ...transforms.steps.colour import JITTERS, emit_adjustment, emit_blur, emit_grey
from ...transforms.steps.erasing import emit_erase
from ...transforms.steps.geometry import emit_crop, emit_resize
from ...transforms.steps.ranges import Range
from ...transforms.steps.rectangles import TRIES
from ...transforms.steps.warp import emit_affine, emit_rotation, sampling_parameters
from .v2 import is_v2

# A side that is this close to a half, as a share of its length, may be rounded either way by torch's `exp`.
# It is the effect of an error of 16 units in the last place, where torch's is under one.
_NEAR_A_HALF = 1e-6

# The window of one pixel outside the image. Resized, it is black, as Pillow's resize of nothing is.
NOTHING = (-1, -1, 1, 1)


@dataclass(frozen=True)
class FromTorch(Drawn):
    """The base of the steps that draw from torch's generator."""

    like: Any
    # Unpickling this field makes a worker import torch before its generators are seeded.
    _generator: type = field(default_factory=lambda: sys.modules["torch"].Generator, kw_only=True, repr=False)


def as_float32(p: float) -> float:
    """Round a probability as torchvision does when it compares a float32 tensor with it."""
    return float(np.float32(p))


@dataclass(frozen=True)
class _Rectangles:
    """Draws rectangles of a random share of an area, at a random ratio of their sides."""

    scale: Range
    log_ratio: Range

    @classmethod
    def of(cls, original: Any, step: Any) -> _Rectangles:
        torch = sys.modules["torch"]
        logs = original._log_ratio if is_v2(original) else torch.log(torch.tensor(original.ratio))
        return cls(step.scale, tuple(logs.tolist()))

    def draw(self, numbers: TorchGenerator, area: int) -> tuple[int, int]:
        """A rectangle's two sides. The drawn ratio is that of the first to the second."""
        covered = area * numbers.uniform(*self.scale)
        exponent = numbers.uniform(*self.log_ratio)
        ratio = math.exp(exponent)
        first, second = math.sqrt(covered * ratio), math.sqrt(covered / ratio)
        if abs(first % 1 - 0.5) < first * _NEAR_A_HALF or abs(second % 1 - 0.5) < second * _NEAR_A_HALF:
            ratio = sys.modules["torch"].tensor([exponent]).exp().item()  # Its last bit varies by processor.
            first, second = math.sqrt(covered * ratio), math.sqrt(covered / ratio)
        return round(first), round(second)


@dataclass(frozen=True)
class _ResizedCrop(FromTorch):
    rectangles: _Rectangles

    idle = NOTHING

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        numbers, (rows, columns) = generators.torch, size
        for _ in range(TRIES):
            width, height = self.rectangles.draw(numbers, rows * columns)
            if 0 < width <= columns and 0 < height <= rows:
                top, left = numbers.below(rows - height + 1), numbers.below(columns - width + 1)
                return self.like.size, (top, left, height, width)
        # No try fits, so it takes the largest central window whose ratio is allowed.
        narrowest, widest = self.like.ratio
        height = round(columns / narrowest) if columns / rows < narrowest else rows
        width = round(rows * widest) if columns / rows > widest else columns
        window = (rows - height) // 2, (columns - width) // 2, height, width
        return self.like.size, window if height and width else NOTHING

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        emit_crop(program, *(values[0] if len(values) == 1 else np.array(values).T))
        emit_resize(program, self.like.size[0], self.like.size[1], self.like.interpolation)


@dataclass(frozen=True)
class _Crop(FromTorch):
    unpadded: Size  # The crop's size, less the padding.
    as_v2: bool

    idle = (0, 0)

    @classmethod
    def of(cls, original: Any, step: Any) -> _Crop:
        left, top, right, bottom = step.padding or (0, 0, 0, 0)
        return cls(step, (step.size[0] - top - bottom, step.size[1] - left - right), is_v2(original))

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        below, step = generators.torch.below, self.like
        rows, columns = size[0] - self.unpadded[0], size[1] - self.unpadded[1]  # The room to spare.
        if rows > 0 and columns > 0:
            return step.size, (below(rows + 1), below(columns + 1))
        if min(rows, columns) < 0 and not step.pad_if_needed:
            raise ValueError(step.complaint(rows + step.size[0], columns + step.size[1]))
        # v2 draws for each side that has room, and v1 for both if either has. A shortfall pads both ends.
        draws = (rows, columns) if self.as_v2 else (rows or columns,) * 2
        return step.size, tuple(
            below(abs(spare) + 1) + min(spare, 0) if is_drawn else 0
            for spare, is_drawn in zip((rows, columns), draws, strict=True)
        )

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        (down, across), margins = np.array(values).T, self.like.pad_first(program)
        self.like.emit_window(program, down - margins[1], across - margins[0], margins)


@dataclass(frozen=True)
class _Sometimes(FromTorch):
    """A step that draws only whether it applies."""

    p: float

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        return size, generators.torch.rand() < self.p


@dataclass(frozen=True)
class _Flip(_Sometimes):
    kernel: Kernel

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        program.emit(self.kernel, where=values)


class _Grey(_Sometimes):
    def emit(self, program: Program, values: Sequence[Any]) -> None:
        emit_grey(program, program.channels, np.array(values, np.bool_))


class _Solarize(_Sometimes):
    def emit(self, program: Program, values: Sequence[Any]) -> None:
        emit_adjustment(program, Adjustment.SOLARIZE, self.like.threshold, np.array(values, np.bool_))


@dataclass(frozen=True)
class _Jitter(FromTorch):
    ranges: tuple[Range | None, ...]

    @classmethod
    def of(cls, original: Any, step: Any) -> _Jitter:
        ranges = original.brightness, original.contrast, original.saturation, original.hue
        return cls(step, tuple(None if ends is None else (float(ends[0]), float(ends[1])) for ends in ranges))

    @property
    def idle(self) -> list[tuple[int, float]]:
        return [(0, 1.0) for ends in self.ranges if ends]

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        numbers, order = generators.torch, [0, 1, 2, 3]
        for at in range(3):  # torch.randperm(4)
            other = at + numbers.below(4 - at)
            order[at], order[other] = order[other], order[at]
        amounts = [numbers.uniform(*ends) if ends else None for ends in self.ranges]
        return size, [(number, amounts[number]) for number in order if amounts[number] is not None]

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        for turn in np.array(values).swapaxes(0, 1):
            emit_adjustment(program, JITTERS[turn[:, 0].astype(np.intp)], turn[:, 1], True)


class _Blur(FromTorch):
    idle = 1.0

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        return size, generators.torch.uniform(*self.like.sigma)

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        emit_blur(program, self.like.kernel_size, np.array(values))


@dataclass(frozen=True)
class _Rotation(FromTorch):
    layout: Layout  # Pillow and torch round a grown image's sides differently.

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        angle = generators.torch.uniform(*self.like.degrees)
        if self.like.expand:
            program = Program(np.array(size[:1]), np.array(size[1:]), Draws(0, ()), self.layout)
            self._rotate(program, (), [angle])
            size = int(program.heights[0]), int(program.widths[0])
        return size, angle

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        self._rotate(program, sampling_parameters(program, self.like.interpolation, self.like.fill), values)

    def _rotate(self, program: Program, sampling: Sequence[float], angles: Sequence[float]) -> None:
        step, degrees, every = self.like, np.array(angles, np.float64), np.full(len(angles), True)
        emit_rotation(program, sampling, degrees, expand=step.expand, centre=step.center, where=every)


class _Affine(FromTorch):
    idle = (0, 0, 0, 1, 0, 0)

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        uniform, step = generators.torch.uniform, self.like
        angle, right, down = uniform(*step.degrees), 0, 0
        if step.translate:
            most_x, most_y = step.translate[0] * size[1], step.translate[1] * size[0]
            right, down = round(uniform(-most_x, most_x)), round(uniform(-most_y, most_y))
        scale = uniform(*step.scale) if step.scale else 1.0
        slant = uniform(*step.shear[:2]) if step.shear else 0.0
        tilt = uniform(*step.shear[2:]) if step.shear and step.shear[2:] else 0.0
        return size, (angle, right, down, scale, slant, tilt)

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        step, (angle, right, down, scale, slant, tilt) = self.like, np.array(values, np.float64).T
        emit_affine(
            program,
            sampling_parameters(program, step.interpolation, step.fill),
            degrees=angle,
            move=(right, down),
            scale=scale,
            shear=(slant, tilt),
            centre=step.center,
            as_v2=step._as_v2,
        )


@dataclass(frozen=True)
class _Erasing(FromTorch):
    p: float
    rectangles: _Rectangles

    idle = (0, 0, 0, 0, False)

    @classmethod
    def of(cls, original: Any, step: Any) -> _Erasing:
        if isinstance(step.value, str):
            raise Unfusable("it fills its patch with noise from torch's generator")
        return cls(step, as_float32(step.p), _Rectangles.of(original, step))

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        numbers, (rows, columns) = generators.torch, size
        for _ in range(TRIES if numbers.rand() < self.p else 0):
            height, width = self.rectangles.draw(numbers, rows * columns)
            if height < rows and width < columns:
                top, left = numbers.below(rows - height + 1), numbers.below(columns - width + 1)
                return size, (top, left, height, width, True)
        return size, self.idle

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        top, left, height, width, applies = np.array(values).T
        emit_erase(program, top, left, height, width, self.like.value, applies.astype(np.bool_))


def _solarize(original: Any, step: Any, layout: Layout) -> Drawn:
    return _Solarize(step, as_float32(step.p) if is_v2(original) else step.p)  # v1 compares a Python number.


# The keys are Feedline's classes. Each function takes the original, Feedline's step and the images' layout.
DRAWN: dict[type, Callable[[Any, Any, Layout], Drawn]] = {
    transforms.ColorJitter: lambda original, step, _: _Jitter.of(original, step),
    transforms.GaussianBlur: lambda original, step, _: _Blur(step),
    transforms.RandomAffine: lambda original, step, _: _Affine(step),
    transforms.RandomCrop: lambda original, step, _: _Crop.of(original, step),
    transforms.RandomErasing: lambda original, step, _: _Erasing.of(original, step),
    transforms.RandomGrayscale: lambda original, step, _: _Grey(step, as_float32(step.p)),
    transforms.RandomHorizontalFlip: lambda _, step, __: _Flip(step, as_float32(step.p), geometry.mirror),
    transforms.RandomResizedCrop: lambda original, step, _: _ResizedCrop(
        step, _Rectangles.of(original, step)
    ),
    transforms.RandomRotation: lambda original, step, layout: _Rotation(step, layout),
    transforms.RandomSolarize: _solarize,
    transforms.RandomVerticalFlip: lambda _, step, __: _Flip(step, as_float32(step.p), geometry.upend),
}
