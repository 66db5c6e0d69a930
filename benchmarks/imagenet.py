"""ImageNet training recipes from JPEG files: Feedline beside torch's loader and DALI's CPU pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import torch
from harness import MEAN, STD, WORKERS
from torchvision import transforms
from torchvision.datasets import ImageFolder

import feedline.torch

BATCH_SIZE = 64

# What each recipe adds before and after ToTensor and Normalize.
RECIPES: dict[str, tuple[list[Any], list[Any]]] = {
    "plain": ([], []),
    "jitter": ([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], [transforms.RandomErasing()]),
    "randaugment": ([transforms.RandAugment()], []),
}


def recipe(name: str) -> transforms.Compose:
    before, after = RECIPES[name]
    geometry = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    return transforms.Compose(
        [*geometry, *before, transforms.ToTensor(), transforms.Normalize(MEAN, STD), *after]
    )


class Dali:
    """As DALI's ResNet-50 example sets up the plain recipe, with its window decoder."""

    def __init__(self, root: Path, length: int, batch_size: int, threads: int, device: str) -> None:
        from nvidia.dali import fn, pipeline_def, types

        on_gpu = device != "cpu"

        @pipeline_def(
            batch_size=batch_size, num_threads=threads, device_id=0 if on_gpu else None, exec_dynamic=True
        )
        def graph() -> Any:
            files, labels = fn.readers.file(file_root=str(root), random_shuffle=True)
            images = fn.decoders.image_random_crop(
                files,
                device="mixed" if on_gpu else "cpu",
                random_area=[0.08, 1.0],
                random_aspect_ratio=[3 / 4, 4 / 3],
            )
            images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)
            images = fn.crop_mirror_normalize(
                images,
                dtype=types.FLOAT,
                output_layout="CHW",
                mean=[255 * value for value in MEAN],
                std=[255 * value for value in STD],
                mirror=fn.random.coin_flip(),
            )
            return images, labels

        self._pipeline = graph()
        self._pipeline.build()
        self._batches = length // batch_size

    def __iter__(self) -> Iterator[torch.Tensor]:
        for _ in range(self._batches):
            yield torch.from_dlpack(self._pipeline.run()[0].as_tensor())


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
            loaders["DALI, CPU"] = Dali(root, len(dataset), BATCH_SIZE, WORKERS, "cpu")
            loaders["Feedline, `feedline serve`"] = feedline.torch.DataLoader(dataset, **shared, **service)
            loaders["Feedline, `feedline serve`, encrypted TCP"] = harness.OverTcp(
                feedline.torch.DataLoader(dataset, **shared, **service)
            )
        harness.race(
            f"The {options.recipe} recipe, {len(dataset):,} images an epoch", loaders, options.rounds
        )


if __name__ == "__main__":
    main()
