"""Train a ResNet-18 on a folder of images. Only the DataLoader's import is not plain torch.

python examples/train.py FOLDER [--address tcp://HOST:7410]
"""

import argparse
import time

import torch
from torchvision import datasets, models, transforms

from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="images, one class a subfolder")
parser.add_argument("--address", help="a running `feedline serve`; without it, private workers")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--size", type=int, default=224, help="the side of the crop")
parser.add_argument("--seed", type=int, default=0, help="of the weights, the order and the crops")
options = parser.parse_args()
torch.manual_seed(options.seed)

recipe = transforms.Compose(
    [
        transforms.RandomResizedCrop(options.size),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)
dataset = datasets.ImageFolder(options.folder, recipe)
loader = DataLoader(
    dataset, options.batch_size, shuffle=True, num_workers=options.workers, address=options.address
)
print(loader.explain())

device = "cuda" if torch.cuda.is_available() else "cpu"
model = models.resnet18(num_classes=len(dataset.classes)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

for epoch in range(options.epochs):
    began, total_loss = time.perf_counter(), 0.0
    for images, labels in loader:
        loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(labels)
    print(f"epoch {epoch}: loss {total_loss / len(dataset):.3f} in {time.perf_counter() - began:.1f} s")
