"""Image transforms with torchvision's names and conventions, fused into one native pass."""

from .compose import Compose
from .decode import decode_image
from .step import TransformOrderError
from .steps.geometry import CenterCrop, RandomHorizontalFlip, RandomResizedCrop, Resize
from .steps.values import Normalize, ToTensor

__all__ = [
    "CenterCrop",
    "Compose",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "ToTensor",
    "TransformOrderError",
    "decode_image",
]
