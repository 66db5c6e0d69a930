"""torchvision's random transforms, taking from torch's generator just what they take as written."""

from __future__ import annotations

import copy
import math
import random
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import numpy as np

from .... import transforms
from ....transforms.program import Kernel, Program
from ....transforms.reference import blur, geometry
from ....transforms.reference.adjustment import Adjustment
from ....transforms.step import Step, ValueStep, lower_steps
from ....transforms.steps.auto_augment import Augment
from ....transforms.steps.colour import JITTERS, emit_adjustment, emit_grey
from ....transforms.steps.geometry import emit_crop, emit_resize
from ....transforms.steps.operations import ADJUSTMENTS, Operation
from ....transforms.steps.warp import emit_affine, emit_rotation, sampling_parameters
from ..provenance import Unfusable
from ..v2_checks import is_v2
from .drawn import Drawn, StandIn

_FIXED = (transforms.Resize, transforms.CenterCrop, transforms.Pad, transforms.Grayscale)
_ALL = np.ones(1, np.bool_)


def redrawn(original: Any, step: Step) -> Step:
    """`step`, which is Feedline's form of `original`, with the draws of `original`."""
    if isinstance(step, (*_FIXED, ValueStep, transforms.PILToTensor)):
        return step
    if isinstance(step, Augment):
        return Drawn(_augmenting(copy.deepcopy(original), step), step)
    if type(step) not in _DRAWS:
        raise Unfusable("it would be no faster here")
    # A copy, since equal transforms share one plan, and the original may change.
    return Drawn(partial(_DRAWS[type(step)], copy.deepcopy(original), step), step)


def redrawn_container(original: Any, step: Step, branches: Sequence[Sequence[Step]]) -> Step:
    torch, p, v2 = sys.modules["torch"], copy.deepcopy(original.p), is_v2(original)

    def choose() -> Sequence[Step]:
        if isinstance(step, transforms.RandomApply):
            skips = _uniform() >= _as_float32(p) if v2 else _uniform() > _as_float32(p)
            return () if skips else branches[0]
        if v2:
            return branches[int(torch.multinomial(torch.tensor(p), 1))]
        return random.choices(branches, weights=p)[0]

    return Drawn(lambda program: lower_steps(choose(), program), step)


def _happens(original: Any) -> bool:
    return _uniform() < _as_float32(original.p)


def _uniform() -> float:
    drawn: float = sys.modules["torch"].rand(1).item()
    return drawn


@lru_cache
def _as_float32(p: float) -> float:
    """torchvision compares a tensor with it, which rounds it so, and costs more than the draw."""
    return float(np.float32(p))


def _v2_parameters(original: Any, program: Program) -> dict[str, Any]:
    make = getattr(original, "make_params", None) or original._get_params  # Its name before 0.21.
    parameters: dict[str, Any] = make([StandIn(program)])
    return parameters


def _resized_crop(original: Any, step: Any, program: Program) -> None:
    if is_v2(original):
        emit_crop(program, **_v2_parameters(original, program))
    else:
        emit_crop(program, *original.get_params(StandIn(program), original.scale, original.ratio))
    emit_resize(program, step.size[0], step.size[1], step.interpolation)


def _crop(original: Any, step: Any, program: Program) -> None:
    margins = step._pad_first(program)
    left, top, right, bottom = margins
    height, width = step.size
    rows, columns = int(program.heights[0]) + top + bottom, int(program.widths[0]) + left + right
    if step.pad_if_needed:
        lacks_rows, lacks_columns = max(height - rows, 0), max(width - columns, 0)
        top, left = top + lacks_rows, left + lacks_columns
        rows, columns = rows + 2 * lacks_rows, columns + 2 * lacks_columns
    padded = Program(np.array([rows]), np.array([columns]), program.draws)
    if is_v2(original):
        bare = copy.copy(original)
        bare.padding = None
        parameters = _v2_parameters(bare, padded)
        down, across = parameters["top"], parameters["left"]
    else:
        down, across, _, _ = original.get_params(StandIn(padded), original.size)
    step._emit_window(program, down - top, across - left, margins)


def _flip(kernel: Kernel, original: Any, step: Any, program: Program) -> None:
    if _happens(original):
        program.emit(kernel)


def _jitter(original: Any, step: Any, program: Program) -> None:
    if is_v2(original):
        parameters = _v2_parameters(original, program)
        order = parameters["fn_idx"]
        amounts = [parameters[f"{name}_factor"] for name in ("brightness", "contrast", "saturation", "hue")]
    else:
        ranges = original.brightness, original.contrast, original.saturation, original.hue
        order, *amounts = original.get_params(*ranges)
    for number in order.tolist():
        if amounts[number] is not None:
            emit_adjustment(program, JITTERS[number], amounts[number], True)


def _grey(original: Any, step: Any, program: Program) -> None:
    if _happens(original):
        emit_grey(program, program.channels)


def _solarize(original: Any, step: Any, program: Program) -> None:
    if _happens(original):
        emit_adjustment(program, Adjustment.SOLARIZE, step.threshold, True)


def _blur(original: Any, step: Any, program: Program) -> None:
    if is_v2(original):
        sigma = _v2_parameters(original, program)["sigma"][0]
    else:
        sigma = original.get_params(*original.sigma)
    program.emit(blur.gaussian_blur, *step.kernel_size, sigma)


def _rotation(original: Any, step: Any, program: Program) -> None:
    if is_v2(original):
        angle = _v2_parameters(original, program)["angle"]
    else:
        angle = original.get_params(original.degrees)
    sampling = sampling_parameters(program, step.interpolation, step.fill)
    emit_rotation(program, sampling, np.array([angle]), expand=step.expand, centre=step.center, where=_ALL)


def _affine(original: Any, step: Any, program: Program) -> None:
    if is_v2(original):
        parameters = _v2_parameters(original, program)
        angle, move, scale, shear = (parameters[name] for name in ("angle", "translate", "scale", "shear"))
    else:
        ranges = original.degrees, original.translate, original.scale, original.shear
        angle, move, scale, shear = original.get_params(*ranges, list(StandIn(program).size))
    sampling = sampling_parameters(program, step.interpolation, step.fill)
    emit_affine(
        program,
        sampling,
        degrees=angle,
        move=move,
        scale=scale,
        shear=shear,
        centre=step.center,
        as_v2=step._as_v2,
    )


def _augmenting(copied: Any, step: Augment) -> Callable[[Program], object]:
    """Runs the library's own `forward`, in which applying an operation only emits it."""
    white = 255 if is_v2(copied) else 1  # v2 gives a threshold as a share.

    def emit(image: StandIn, name: str, magnitude: float, **sampling: object) -> StandIn:
        _emit_operation(image.program, step, name, magnitude * white if name == "Solarize" else magnitude)
        return image

    forward = type(copied).forward
    if is_v2(copied):
        copied._apply_image_or_video_transform = emit
    else:
        forward = FunctionType(forward.__code__, {**forward.__globals__, "_apply_op": emit})
    return lambda program: forward(copied, StandIn(program))


def _emit_operation(program: Program, step: Augment, name: str, magnitude: float) -> None:
    operation = Operation[name]
    if operation in ADJUSTMENTS:
        amount = 1.0 + magnitude if operation.is_signed else magnitude if operation.has_magnitude else 0
        emit_adjustment(program, ADJUSTMENTS[operation], amount, True)
    elif operation is not Operation.Identity:
        sampling = sampling_parameters(program, step.interpolation, step.fill)
        x, y = (magnitude, 0.0) if name.endswith("X") else (0.0, magnitude)
        if name == "Rotate":
            emit_rotation(program, sampling, np.array([magnitude]), where=_ALL)
        elif name.startswith("Shear"):
            shear = math.degrees(math.atan(x)), math.degrees(math.atan(y))
            emit_affine(program, sampling, shear=shear, centre=(0, 0), as_v2=step._as_v2)
        else:
            emit_affine(program, sampling, move=(int(x), int(y)), as_v2=step._as_v2)


_DRAWS: dict[type[Step], Callable[[Any, Any, Program], None]] = {
    transforms.ColorJitter: _jitter,
    transforms.GaussianBlur: _blur,
    transforms.RandomAffine: _affine,
    transforms.RandomCrop: _crop,
    transforms.RandomGrayscale: _grey,
    transforms.RandomHorizontalFlip: partial(_flip, geometry.mirror),
    transforms.RandomResizedCrop: _resized_crop,
    transforms.RandomRotation: _rotation,
    transforms.RandomSolarize: _solarize,
    transforms.RandomVerticalFlip: partial(_flip, geometry.upend),
}
