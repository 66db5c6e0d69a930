"""Image transforms with torchvision's names and conventions, fused into one native pass."""

from .compose import Compose, Lambda
from .decode import decode_image
from .mixing import CutMix, MixUp
from .step import TransformOrderError
from .steps.containers import RandomApply, RandomChoice
from .steps.erasing import RandomErasing
from .steps.geometry import CenterCrop, RandomHorizontalFlip, RandomResizedCrop, RandomVerticalFlip, Resize
from .steps.padding import Pad, RandomCrop
from .steps.values import Cast, ChannelsLast, Normalize, PILToTensor, ToTensor

__all__ = [
    "Cast",
    "CenterCrop",
    "ChannelsLast",
    "Compose",
    "CutMix",
    "Lambda",
    "MixUp",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToTensor",
    "TransformOrderError",
    "decode_image",
]
