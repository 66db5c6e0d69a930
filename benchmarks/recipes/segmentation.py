"""Semantic segmentation: a JPEG and a PNG of labels, through one v2 Compose.

A pixel's label says whether it is bright, so each batch shows whether masks moved with their images.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

IGNORED = 255


class Segments(torch.utils.data.Dataset):
    def __init__(self, pairs, transforms):
        self.pairs = pairs
        self.transforms = transforms

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        photograph, labels = self.pairs[index]
        image = Image.open(photograph).convert("RGB")
        image, mask = self.transforms(image, tv_tensors.Mask(Image.open(labels)))
        return image, mask[0]


def labelled(root):
    (root / "masks").mkdir(exist_ok=True)
    for photograph in sorted(file for file in root.glob("*/*") if file.parent.name != "masks"):
        labels = root / "masks" / f"{photograph.parent.name}-{photograph.resolve().stem}.png"
        if not labels.exists():
            green = Image.open(photograph).convert("RGB").getchannel("G")
            green.point(lambda level: level >= 128).save(labels, compress_level=1)
        yield photograph, labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    transforms = v2.Compose(
        [
            v2.RandomShortestSize(range(200, 400), max_size=800),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(256, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0}),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
            v2.ToPureTensor(),
        ]
    )
    dataset = Segments(list(labelled(args.folder)), transforms)
    loader = torch.utils.data.DataLoader(dataset, batch_size=16, shuffle=True, num_workers=args.workers)
    for epoch in range(args.epochs):
        count = 0
        for images, masks in loader:
            assert images.sum().isfinite()
            green, labels = images[:, 1, ::8, ::8], masks[:, ::8, ::8]
            assert ((green > 0) == labels)[labels != IGNORED].float().mean() > 0.85
            assert (green[labels == IGNORED] == -2).all()
            count += len(masks)
        print(f"epoch {epoch}: {count} samples")


if __name__ == "__main__":
    main()
