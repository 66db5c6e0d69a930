"""A small convolutional network on augmented Fashion-MNIST. It prints its test accuracy for each seed."""

import argparse

import torch
from torch import nn
from torchvision import datasets, transforms


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def accuracy(train, test, epochs):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * len(train))
    for _ in range(epochs):
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in test)
    return right / len(test.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the root of torchvision's FashionMNIST")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()

    plain = [transforms.ToTensor(), transforms.Normalize((0.286,), (0.353,))]
    augmented = [
        transforms.RandomCrop(28, padding=2),
        transforms.RandomHorizontalFlip(),
        *plain,
        transforms.RandomErasing(0.25),
    ]
    train_set = datasets.FashionMNIST(args.folder, transform=transforms.Compose(augmented))
    test_set = datasets.FashionMNIST(args.folder, train=False, transform=transforms.Compose(plain))
    train = torch.utils.data.DataLoader(train_set, batch_size=128, shuffle=True, num_workers=args.workers)
    test = torch.utils.data.DataLoader(test_set, batch_size=500, num_workers=args.workers)
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        print(f"seed {seed}: {accuracy(train, test, args.epochs):.2%}")


if __name__ == "__main__":
    main()
