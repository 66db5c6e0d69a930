"""timm's own dataset and loader, with RandAugment and its uint8 prefetcher."""

import argparse

import torch
from timm.data import create_dataset, create_loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    loader = create_loader(
        create_dataset("", root=args.folder, is_training=True),
        input_size=(3, 224, 224),
        batch_size=32,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="random",
        re_prob=0.25,
        re_mode="pixel",
        num_workers=args.workers,
        device=torch.device("cpu"),
    )
    for epoch in range(args.epochs):
        count = 0
        for images, _ in loader:
            assert images.sum().isfinite()
            count += len(images)
        print(f"epoch {epoch}: {count} samples")


if __name__ == "__main__":
    main()
