"""A dataset written by hand, which opens its files with Pillow and calls a Compose."""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torchvision import transforms


class Photographs(torch.utils.data.Dataset):
    def __init__(self, root, transform):
        self.files = sorted(Path(root).glob("*/*"))
        self.classes = {name: label for label, name in enumerate(sorted({f.parent.name for f in self.files}))}
        self.transform = transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        image = Image.open(file).convert("RGB")
        return {"image": self.transform(image), "label": self.classes[file.parent.name]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    dataset = Photographs(args.folder, transform)
    loader = torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=args.workers)
    for epoch in range(args.epochs):
        count = 0
        for batch in loader:
            assert batch["image"].sum().isfinite()
            count += len(batch["label"])
        print(f"epoch {epoch}: {count} samples")


if __name__ == "__main__":
    main()
