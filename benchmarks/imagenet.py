"""ImageNet training recipes from JPEG files: Feedline's pools and transports beside torch's loader."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import harness
import torch
from harness import WORKERS
from peers import torch_pillow
from peers.recipe import BATCH_SIZE
from torchvision import transforms
from torchvision.datasets import ImageFolder

import feedline.torch

# What each recipe adds before and after ToTensor and Normalize.
RECIPES: dict[str, tuple[list[Any], list[Any]]] = {
    "plain": ([], []),
    "jitter": ([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], [transforms.RandomErasing()]),
    "randaugment": ([transforms.RandAugment()], []),
}


def recipe(name: str) -> transforms.Compose:
    return torch_pillow.transform(*RECIPES[name])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    parser.add_argument("--recipe", choices=RECIPES, default="plain")
    parser.add_argument("--images", type=int, default=6400, help="the least length of an epoch")
    options = parser.parse_args()

    with harness.linked_folder(options.folder, options.images) as root, harness.service() as service:
        dataset = ImageFolder(root, recipe(options.recipe))
        shared = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": WORKERS}
        loaders = {
            "Feedline, private pool": feedline.torch.DataLoader(dataset, **shared),
            "torch DataLoader, Pillow": torch.utils.data.DataLoader(dataset, **shared),
        }
        if options.recipe == "plain":
            loaders["Feedline, `feedline serve`"] = feedline.torch.DataLoader(dataset, **shared, **service)
            loaders["Feedline, `feedline serve`, encrypted TCP"] = harness.OverTcp(
                feedline.torch.DataLoader(dataset, **shared, **service)
            )
        harness.race(
            f"The {options.recipe} recipe, {len(dataset):,} images an epoch", loaders, options.rounds
        )


if __name__ == "__main__":
    main()
