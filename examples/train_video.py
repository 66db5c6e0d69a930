"""Train a small 3-D convolutional network on a folder of videos.

python examples/train_video.py FOLDER [--address tcp://HOST:7410]

It needs the `video` extra.
"""

import argparse
import time

import torch
from torch import nn

from feedline import sources, transforms
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="videos, one class a subfolder; or a list of them")
parser.add_argument("--address", help="a running `feedline serve`; without it, private workers")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--frames", type=int, default=8, help="in a clip")
parser.add_argument("--stride", type=int, default=4, help="from one frame of a clip to the next")
parser.add_argument("--size", type=int, default=112, help="the side of the crop")
parser.add_argument("--seed", type=int, default=0, help="of the weights, the order, the clips and the crops")
options = parser.parse_args()
torch.manual_seed(options.seed)

recipe = transforms.Compose(
    [
        transforms.RandomResizedCrop(options.size, scale=(0.5, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(0.45, 0.225),
    ]
)
dataset = sources.VideoFolder(options.folder, recipe, options.frames, options.stride)
if not dataset.classes:
    parser.error(f"{options.folder} has no classes: put each class's videos in a subfolder")
loader = DataLoader(
    dataset,
    options.batch_size,
    shuffle=True,
    num_workers=options.workers,
    seed=options.seed,
    address=options.address,
)
print(loader.explain())


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU())


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(
    block(3, 16, (1, 2, 2)),
    block(16, 32, 2),
    block(32, 64, 2),
    nn.AdaptiveAvgPool3d(1),
    nn.Flatten(),
    nn.Linear(64, len(dataset.classes)),
).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

for epoch in range(options.epochs):
    began, total_loss, right = time.perf_counter(), 0.0, 0
    for clips, labels in loader:
        # A batch is (N, T, 3, H, W), and Conv3d takes its channels before time.
        scores, labels = model(clips.to(device).transpose(1, 2)), labels.to(device)
        loss = nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(labels)
        right += (scores.argmax(1) == labels).sum().item()
    scored = f"loss {total_loss / len(dataset):.3f}, {right / len(dataset):.0%} right"
    print(f"epoch {epoch}: {scored} in {time.perf_counter() - began:.1f} s")
