from __future__ import annotations

from types import ModuleType
from typing import Any


def training_recipe(library: ModuleType) -> Any:
    """The usual ImageNet augmentation, from Feedline's transforms or from torchvision's."""
    return library.Compose(
        [
            library.RandomResizedCrop(224),
            library.RandomHorizontalFlip(),
            library.ToTensor(),
            library.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
