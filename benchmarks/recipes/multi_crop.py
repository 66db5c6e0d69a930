"""Two large and six small crops of each photograph, as in self-supervised training."""

import argparse
import random

import torch
from PIL import ImageFilter, ImageOps
from torchvision import datasets, transforms


class Blur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        if random.random() >= self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class Solarize:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return ImageOps.solarize(image) if random.random() < self.p else image


class MultiCrop:
    def __init__(self, small_crops):
        colour = transforms.Compose(
            [
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
                transforms.RandomGrayscale(0.2),
            ]
        )
        finish = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
        )

        def view(size, scale, *steps):
            bicubic = transforms.InterpolationMode.BICUBIC
            crop = transforms.RandomResizedCrop(size, scale, interpolation=bicubic)
            return transforms.Compose([crop, colour, *steps, finish])

        self.large = [view(224, (0.4, 1), Blur(1)), view(224, (0.4, 1), Blur(0.1), Solarize(0.2))]
        self.small = view(96, (0.05, 0.4), Blur(0.5))
        self.small_crops = small_crops

    def __call__(self, image):
        return [view(image) for view in self.large] + [self.small(image) for _ in range(self.small_crops)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    dataset = datasets.ImageFolder(args.folder, MultiCrop(small_crops=6))
    loader = torch.utils.data.DataLoader(dataset, batch_size=20, shuffle=True, num_workers=args.workers)
    for epoch in range(args.epochs):
        count = 0
        for crops, labels in loader:
            sums = torch.stack([crop.sum((1, 2, 3)) for crop in crops], dim=1)
            # Two crops of a plain background may be equal, so this is asked of the batch as a whole.
            assert sums.unique(dim=1).shape[1] == 8, "the crops must differ from each other"
            count += len(labels)
        print(f"epoch {epoch}: {count} samples")


if __name__ == "__main__":
    main()
