"""Train a tiny model to match images with their captions, on WebDataset shards in aspect buckets.

python examples/train_captions.py "shards/train-{000..009}.tar"
"""

import argparse
import re
import zlib

import torch
from torch import nn

from feedline import BucketSampler, sources, transforms
from feedline.torch import DataLoader

WORDS, WIDTH = 1 << 14, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shards", help="tar files in which each image has a .txt beside it")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--size", type=int, default=256, help="a bucket has about the area of such a square")
parser.add_argument("--seed", type=int, default=0, help="of the weights and the order")
options = parser.parse_args()
torch.manual_seed(options.seed)

recipe = transforms.Compose(
    [transforms.ResizeToBucket(options.size), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
)
dataset = sources.TarShards(options.shards, recipe, fields=["txt"])
sampler = BucketSampler(dataset.image_sizes, options.batch_size, seed=options.seed)
loader = DataLoader(dataset, batch_sampler=sampler, num_workers=options.workers, seed=options.seed)
print(loader.explain())

device = "cuda" if torch.cuda.is_available() else "cpu"
pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]  # So the model takes images of any shape.
image_model = nn.Sequential(nn.Conv2d(3, WIDTH, 8, 8), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), *pooled)
text_model = nn.EmbeddingBag(WORDS, WIDTH, padding_idx=0)
models = nn.ModuleList([image_model, text_model]).to(device)
optimizer = torch.optim.Adam(models.parameters(), lr=0.003)


def word_numbers(captions):
    """One row for each caption, padded with zeros. Words are hashed, in place of a tokenizer."""
    words = [re.findall(r"\w+", caption.lower()) or [""] for caption in captions]
    rows = [torch.tensor([1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in each]) for each in words]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


for epoch in range(options.epochs):
    loader.set_epoch(epoch)
    total_loss, shapes = 0.0, set()
    for batch in loader:
        images = nn.functional.normalize(image_model(batch["image"].to(device)))
        captions = nn.functional.normalize(text_model(word_numbers(batch["txt"]).to(device)))
        own_captions = torch.arange(len(images), device=device)
        loss = nn.functional.cross_entropy(10 * images @ captions.T, own_captions)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item() * len(images)
        shapes.add(batch["image"].shape[2:])
    print(f"epoch {epoch}: loss {total_loss / len(dataset):.3f} in {len(shapes)} buckets")
