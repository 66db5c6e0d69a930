"""A preset class around a v2 Compose, with MixUp or CutMix in the collate function."""

import argparse

import torch
import torchvision
from torch.utils.data import default_collate
from torchvision.transforms import v2


class TrainingPreset:
    def __init__(self, crop_size, erase_probability):
        self.transforms = v2.Compose(
            [
                v2.RandomResizedCrop(crop_size, antialias=True),
                v2.RandomHorizontalFlip(),
                v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
                v2.PILToTensor(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
                v2.RandomErasing(erase_probability),
                v2.ToPureTensor(),
            ]
        )

    def __call__(self, image):
        return self.transforms(image)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    dataset = torchvision.datasets.ImageFolder(args.folder, TrainingPreset(224, erase_probability=0.1))
    classes = len(dataset.classes)
    mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(num_classes=classes)])

    def collate(samples):
        return mix(*default_collate(samples))

    loader = torch.utils.data.DataLoader(
        dataset, batch_size=32, shuffle=True, num_workers=args.workers, collate_fn=collate
    )
    for epoch in range(args.epochs):
        count = 0
        for images, targets in loader:
            assert images.sum().isfinite() and targets.shape == (len(images), classes)
            count += len(images)
        print(f"epoch {epoch}: {count} samples")


if __name__ == "__main__":
    main()
