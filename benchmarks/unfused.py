"""Work that Feedline cannot fuse, where all it can do is cost no more than torch's loader."""

from __future__ import annotations

from pathlib import Path

import harness
import torch
from imagenet import recipe
from torchvision.datasets import ImageFolder

import feedline.torch


class Volumes(torch.utils.data.Dataset[torch.Tensor]):
    """Samples of 3.125 MB, so that 16 make 50 MB."""

    def __len__(self) -> int:
        return 1600

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((781_250,), float(index))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    parser.add_argument("--images", type=int, default=6400, help="the least length of an epoch")
    options = parser.parse_args()
    with harness.linked_folder(options.folder, options.images) as root:
        cases = {
            "Batches of 32 integers": (range(160_000), 32),
            "Batches of 50 MB": (Volumes(), 16),
            "The plain recipe on Pillow, with fuse=False": (ImageFolder(root, recipe("plain")), 64),
        }
        for title, (dataset, batch_size) in cases.items():
            shared = {"batch_size": batch_size, "shuffle": True, "num_workers": harness.WORKERS}
            loaders = {
                "Feedline": feedline.torch.DataLoader(dataset, **shared, fuse=False),
                "torch DataLoader": torch.utils.data.DataLoader(dataset, **shared),
            }
            harness.race(title, loaders, options.rounds)


if __name__ == "__main__":
    main()
