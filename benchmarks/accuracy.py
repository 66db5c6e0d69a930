"""Checks that fused resizes give torchvision's bytes on a folder of photographs, with every filter."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from harness import MEAN, STD, WORKERS
from torchvision import transforms
from torchvision.datasets import ImageFolder

import feedline.torch

FILTERS = ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS", "BOX", "HAMMING")


class Reseeded(ImageFolder):
    """Its `Compose` is compiled but keeps torch's draws, so both loaders crop the same windows."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        torch.default_generator.manual_seed(index)
        return super().__getitem__(index)


def count_equal(dataset: ImageFolder) -> int:
    equal = 0
    theirs = torch.utils.data.DataLoader(dataset, batch_size=50)
    with feedline.torch.DataLoader(dataset, batch_size=50, num_workers=WORKERS) as ours:
        lines = ours.explain().splitlines()
        if not any(line.strip().startswith("fused") and "Resize" in line for line in lines):
            raise SystemExit("the resize is not fused, so there is nothing to compare:\n" + "\n".join(lines))
        for (fused, _), (original, _) in zip(ours, theirs, strict=True):
            equal += sum(map(torch.equal, fused.view(torch.uint8), original.view(torch.uint8)))
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    folder = parser.parse_args().folder
    ending, total = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)], len(ImageFolder(folder))
    torch.set_num_threads(1)

    print(f"Images of {total} that equal torchvision's, byte for byte\n")
    print("| Filter | Resize(256), CenterCrop(224) | RandomResizedCrop(224), flip |\n|---|--:|--:|")
    counts = []
    for name in FILTERS:
        mode = transforms.InterpolationMode[name]
        evaluation = [transforms.Resize(256, mode), transforms.CenterCrop(224)]
        training = [transforms.RandomResizedCrop(224, interpolation=mode), transforms.RandomHorizontalFlip()]
        for kind, steps in ((ImageFolder, evaluation), (Reseeded, training)):
            counts.append(count_equal(kind(folder, transforms.Compose([*steps, *ending]))))
        print(f"| {name.lower()} | {counts[-2]} | {counts[-1]} |", flush=True)
    if min(counts) < total:
        raise SystemExit("some images differ")


if __name__ == "__main__":
    main()
