"""torchvision.transforms, as Feedline's steps."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ... import transforms
from ...transforms.compose import Transform
from ...transforms.step import Step
from .dialect import Dialect, Kind, Translation
from .provenance import Unfusable, require_own_functions, require_own_methods

_CLASSES = "torchvision.transforms.transforms"
_FUNCTIONS = "torchvision.transforms.functional"
_PILLOW_FUNCTIONS = "torchvision.transforms._functional_pil"
_TENSOR_FUNCTIONS = "torchvision.transforms._functional_tensor"


def _on_pillow_images(step: Step, *functions: str) -> Translation:
    """`functions` are those that the original calls, in torchvision's two layers."""
    require_own_functions(_FUNCTIONS, functions)
    require_own_functions(_PILLOW_FUNCTIONS, functions)
    return Translation((step,), {Kind.PILLOW: Kind.PILLOW})


def _resize(original: Any) -> Translation:
    step = transforms.Resize(original.size, original.interpolation, original.max_size)
    return _on_pillow_images(step, "resize")


def _center_crop(original: Any) -> Translation:
    require_own_functions(_FUNCTIONS, ["center_crop"])
    return _on_pillow_images(transforms.CenterCrop(original.size), "crop", "pad")


def _random_resized_crop(original: Any) -> Translation:
    require_own_methods(original, ["get_params"])
    require_own_functions(_FUNCTIONS, ["resized_crop"])
    if isinstance(original.size, int) or len(original.size) != 2:
        raise Unfusable("its size was changed to one number, which torchvision takes as the short side")
    step = transforms.RandomResizedCrop(original.size, original.scale, original.ratio, original.interpolation)
    return _on_pillow_images(step, "crop", "resize")


def _random_horizontal_flip(original: Any) -> Translation:
    return _on_pillow_images(transforms.RandomHorizontalFlip(original.p), "hflip")


def _to_tensor(original: Any) -> Translation:
    require_own_functions(_FUNCTIONS, ["to_tensor"])
    dtype = str(sys.modules["torch"].get_default_dtype()).removeprefix("torch.")
    if dtype == "bfloat16":
        raise Unfusable("torch's default dtype is bfloat16, which NumPy lacks")
    return Translation((transforms.ToTensor(dtype),), {Kind.PILLOW: Kind.TENSOR, Kind.ARRAY: Kind.TENSOR})


def _normalize(original: Any) -> Translation:
    require_own_functions(_FUNCTIONS, ["normalize"])
    require_own_functions(_TENSOR_FUNCTIONS, ["normalize"])
    mean, std = (
        value.tolist() if hasattr(value, "tolist") else value for value in (original.mean, original.std)
    )
    return Translation((transforms.Normalize(mean, std),), {Kind.TENSOR: Kind.TENSOR})


def _compose(original: Any) -> Sequence[Transform]:
    if not isinstance(original.transforms, list | tuple):
        raise Unfusable("its transforms are not a list")
    return original.transforms


DIALECT = Dialect(
    steps={
        f"{_CLASSES}.CenterCrop": _center_crop,
        f"{_CLASSES}.Normalize": _normalize,
        f"{_CLASSES}.RandomHorizontalFlip": _random_horizontal_flip,
        f"{_CLASSES}.RandomResizedCrop": _random_resized_crop,
        f"{_CLASSES}.Resize": _resize,
        f"{_CLASSES}.ToTensor": _to_tensor,
    },
    chains={f"{_CLASSES}.Compose": _compose},
)
