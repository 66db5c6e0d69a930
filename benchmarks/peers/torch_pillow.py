"""torch's DataLoader with Pillow, as in PyTorch's ImageNet example."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

from .recipe import BATCH_SIZE, MEAN, SIDE, STD, Batches, Job


def transform(on_images: Sequence[Any] = (), on_tensors: Sequence[Any] = ()) -> transforms.Compose:
    geometry = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    values = [transforms.ToTensor(), transforms.Normalize(MEAN, STD, inplace=True)]
    return transforms.Compose([*geometry, *on_images, *values, *on_tensors])


def epochs(kind: Any, dataset: Any, workers: int, **options: Any) -> Batches:
    loader = kind(dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True, **options)
    while True:
        for images, labels in loader:
            yield images.numpy(), labels.numpy()


def batches(job: Job, workers: int) -> Batches:
    return epochs(torch.utils.data.DataLoader, ImageFolder(job.root, transform()), workers)
