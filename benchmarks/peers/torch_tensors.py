"""torch's DataLoader as torchvision advises for speed: v2 transforms, on tensors, resized as uint8."""

from __future__ import annotations

import torch
from torchvision import io
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from .recipe import MEAN, SIDE, STD, Batches, Job
from .torch_pillow import epochs


def _decode(path: str) -> torch.Tensor:
    return io.decode_image(path, io.ImageReadMode.RGB)


def batches(job: Job, workers: int) -> Batches:
    steps = [
        v2.RandomResizedCrop(SIDE, antialias=True),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD, inplace=True),
    ]
    return epochs(
        torch.utils.data.DataLoader, ImageFolder(job.root, v2.Compose(steps), loader=_decode), workers
    )
