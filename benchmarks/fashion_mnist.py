"""Augmented Fashion-MNIST from memory: the same torchvision objects under Feedline and under torch."""

from __future__ import annotations

import gzip
import tempfile
from pathlib import Path

import harness
import torch
from torchvision import transforms
from torchvision.datasets import FashionMNIST

import feedline.torch


def load(folder: Path) -> FashionMNIST:
    recipe = transforms.Compose(
        [
            transforms.RandomCrop(28, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.286,), (0.353,)),
        ]
    )
    with tempfile.TemporaryDirectory() as root:
        raw = Path(root, "FashionMNIST", "raw")
        raw.mkdir(parents=True)
        for file in folder.glob("*-ubyte.gz"):
            (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
        return FashionMNIST(root, transform=recipe)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="the four published .gz files")
    options = parser.parse_args()
    dataset = load(options.folder)
    shared = {"batch_size": 256, "shuffle": True, "num_workers": harness.WORKERS}
    loaders = {
        "Feedline": feedline.torch.DataLoader(dataset, **shared),
        "torch DataLoader": torch.utils.data.DataLoader(dataset, **shared),
    }
    harness.race(f"Fashion-MNIST, {len(dataset):,} images an epoch", loaders, options.rounds)


if __name__ == "__main__":
    main()
