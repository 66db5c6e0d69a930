"""Feedline as the one-line change: the dataset, transform and arguments of torch with Pillow."""

from __future__ import annotations

from torchvision.datasets import ImageFolder

import feedline.torch

from .recipe import Batches, Job
from .torch_pillow import epochs, transform


def batches(job: Job, workers: int) -> Batches:
    return epochs(feedline.torch.DataLoader, ImageFolder(job.root, transform()), workers)
