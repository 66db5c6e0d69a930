"""Compiles as many of a chain's transforms as it can, for the type of image that they are given."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from .... import transforms
from ....transforms.compose import Transform
from ....transforms.pillow_source import CHANNELS, OneImage
from ....transforms.plan import Plan
from ....transforms.step import Step
from ...pipeline import Stretch
from ..chain import WRAPS, Run, is_known, options_checked, why_unknown
from ..dialect import BYTES, Kind, Translation
from ..provenance import Unfusable, class_path, require_plain_call
from ..v2_checks import V2
from . import timm_draws
from .drawn import Drawn
from .torchvision_draws import redrawn, redrawn_container

Form = tuple[Kind, int]  # An image's type and its number of channels.
RGB: Form = (Kind.PILLOW, 3)

# The method of each that runs its members.
COMPOSES = {"torchvision.transforms.transforms.Compose": "__call__", f"{V2}._container.Compose": "forward"}

_MOVES = (
    *(transforms.CenterCrop, transforms.Pad, transforms.RandomCrop, transforms.PILToTensor),
    *(transforms.RandomHorizontalFlip, transforms.RandomVerticalFlip),
)


def form_of(image: Any) -> Form | None:
    """None for anything that is left to the transforms as written."""
    if isinstance(image, Image.Image):
        is_plain = image.mode in CHANNELS and 0 not in image.size and type(image).__module__[:4] == "PIL."
        return (Kind.PILLOW, CHANNELS[image.mode]) if is_plain and "transparency" not in image.info else None
    if type(image) is np.ndarray:
        is_rgb = image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 3 and image.size
        return (Kind.ARRAY, 3) if is_rgb else None
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(image, torch.Tensor) or image.dtype is not torch.uint8:
        return None
    if type(image) is torch.Tensor:
        kind = Kind.BYTE_TENSOR
    elif class_path(type(image)) == "torchvision.tv_tensors._image.Image":
        kind = Kind.BYTE_IMAGE
    else:
        return None
    is_rgb = image.is_cpu and image.layout is torch.strided and image.ndim == 3 and len(image) == 3
    return (kind, 3) if is_rgb and image.numel() else None


def may_compile(transform: Transform) -> bool:
    """By its class alone."""
    path = class_path(type(transform))
    is_libraries = path.startswith(("torchvision.", "timm.")) and is_known(transform)
    return is_libraries or path in timm_draws.STEPS or type(transform) is Stretch


@dataclass(frozen=True)
class Compiled:
    length: int  # How many transforms it stands for.
    plan: Plan
    kind: Kind  # Of its result.
    only_moves: bool  # Then it is exact, and gains nothing unless it saves decoding.

    def __call__(self, image: Any) -> Any:
        is_tensor = not isinstance(image, Image.Image | np.ndarray)
        source = OneImage(image.numpy().transpose(1, 2, 0) if is_tensor else image)
        result = WRAPS[self.kind](self.plan.run_one(source))
        if self.kind is Kind.PILLOW and isinstance(image, Image.Image):
            result.info = image.info.copy()
        return result


def compile_stretch(leaves: Sequence[Transform], form: Form) -> tuple[Compiled | None, str]:
    """The longest stretch at the start of `leaves`, and why it does not take in the next."""
    kind, channels = form
    start: list[Step] = [transforms.PILToTensor()] if kind in BYTES else []
    run, length, why = _DrawnRun(kind, None, channels, list(start)), 0, ""
    for leaf in leaves:
        try:
            run = run.with_added(leaf)
        except Unfusable as reason:
            why = str(reason)
            break
        length += 1
    if len(run.steps) == len(start):
        return None, why or "it would be no faster here"
    parts = [step.like if isinstance(step, Drawn) else step for step in run.steps]
    only_moves = all(isinstance(part, _MOVES) for part in parts)
    return Compiled(length, Plan(run.steps), run.kind, only_moves), why


class _DrawnRun(Run):
    def with_added(self, leaf: Transform) -> _DrawnRun:
        grown = replace(self, originals=[])
        if type(leaf) is Stretch:
            grown._add_fused(leaf)
        else:
            grown.add(leaf)
        plan = Plan(grown.steps)
        if plan.later_steps:
            raise Unfusable("the image is a float tensor by then")
        try:
            plan.output_dtype(self.channels or 3)
        except (TypeError, ValueError) as error:  # The library will say so in its own words, or cope.
            raise Unfusable(str(error)) from None
        return grown

    def _add_fused(self, stretch: Stretch) -> None:
        """A recognised dataset's own steps keep Feedline's draws."""
        if self.kind is not Kind.PILLOW or Plan(self.steps).output_channels(self.channels) != 3:
            raise Unfusable("it may not be given an RGB Pillow image")
        run = Run(self.kind, None, self.channels, self.steps)
        for original in stretch.as_written:
            run.add(original)
        self.kind, self.steps = run.kind, run.steps

    def translate(self, original: Transform) -> Translation:
        path = class_path(type(original))
        if path in timm_draws.STEPS:
            require_plain_call(original)
            with options_checked():
                return timm_draws.STEPS[path](original)
        if path.startswith("feedline."):
            raise Unfusable("it runs in native code by itself")
        if path == "timm.data.random_erasing.RandomErasing":
            raise Unfusable("it would be no faster here")
        if not may_compile(original):
            is_lambda = path.endswith(".Lambda")
            raise Unfusable("it calls a function of yours" if is_lambda else why_unknown(original))
        translation = super().translate(original)
        with options_checked():
            return replace(translation, steps=tuple(redrawn(original, step) for step in translation.steps))

    def contained(self, original: Transform, step: Step, branches: list[list[Step]]) -> Step:
        if not _holds_only_libraries(original):  # A change to anything else would go unseen.
            raise Unfusable("it is not made of torchvision's and timm's classes alone")
        return redrawn_container(original, step, branches)


def _holds_only_libraries(transform: Any) -> bool:
    is_libraries = may_compile(transform) or class_path(type(transform)) in COMPOSES
    return is_libraries and all(map(_holds_only_libraries, getattr(transform, "transforms", ())))
