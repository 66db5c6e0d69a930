"""Image transforms with torchvision's names and conventions, fused into one native pass."""

import sys as _sys

from . import decode as _decode
from .compose import Compose, Lambda
from .core import plan as _plan
from .core.step import TransformOrderError
from .decode.images import decode_image
from .log_mel import LogMel
from .mixing import CutMix, MixUp
from .steps.auto_augment import AutoAugment, RandAugment, TrivialAugmentWide
from .steps.buckets import ResizeToBucket
from .steps.colour import ColorJitter, GaussianBlur, Grayscale, RandomGrayscale, RandomSolarize
from .steps.containers import RandomApply, RandomChoice
from .steps.erasing import RandomErasing
from .steps.geometry import CenterCrop, RandomHorizontalFlip, RandomResizedCrop, RandomVerticalFlip, Resize
from .steps.padding import Pad, RandomCrop
from .steps.values import Cast, ChannelsLast, Normalize, PILToTensor, ToTensor
from .steps.warp import RandomAffine, RandomRotation
from .targets import BoundingBoxes, Mask

__all__ = [
    "AutoAugment",
    "BoundingBoxes",
    "Cast",
    "CenterCrop",
    "ChannelsLast",
    "ColorJitter",
    "Compose",
    "CutMix",
    "GaussianBlur",
    "Grayscale",
    "Lambda",
    "LogMel",
    "Mask",
    "MixUp",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ResizeToBucket",
    "ToTensor",
    "TransformOrderError",
    "TrivialAugmentWide",
    "decode_image",
]

# A Compose that was pickled into a model's checkpoint may name these by their earlier paths.
_sys.modules[f"{__name__}.plan"] = _plan
vars(_decode)["decode_image"] = decode_image
