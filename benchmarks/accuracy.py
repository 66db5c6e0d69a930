"""How far the fused evaluation recipe is from torchvision's, in pixels and in a model's answers."""

from __future__ import annotations

import argparse
from pathlib import Path

import timm
import torch
from harness import MEAN, STD, WORKERS
from torchvision import transforms
from torchvision.datasets import ImageFolder

import feedline.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    folder = parser.parse_args().folder
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    dataset = ImageFolder(folder, transforms.Compose(steps))
    ours = feedline.torch.DataLoader(dataset, batch_size=50, num_workers=WORKERS)
    theirs = torch.utils.data.DataLoader(dataset, batch_size=50)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    normalize = transforms.Normalize(MEAN, STD)

    worst = worst_mean = agreed = 0.0
    with torch.inference_mode():
        for (fused, _), (original, _) in zip(ours, theirs, strict=True):
            levels = ((fused - original) * 255).round().abs().flatten(1)
            worst, worst_mean = max(worst, levels.max().item()), max(worst_mean, levels.mean(1).max().item())
            agreed += (model(normalize(fused)).argmax(1) == model(normalize(original)).argmax(1)).sum().item()
    print(ours.explain())
    print(f"Largest difference: {worst:.0f} of 255 levels. Largest mean for one image: {worst_mean:.3f}.")
    print(f"The model's top answer is the same on {agreed:.0f} of {len(dataset)} images.")


if __name__ == "__main__":
    main()
