"""Captioned shards on the training recipe, against webdataset under torch, and the padding of length buckets.

python -m benchmarks.workloads.captions PHOTOGRAPHS [--speech FOLDER]
"""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import soundfile
import torch
import webdataset
from peers.recipe import BATCH_SIZE, SIDE
from torchvision import transforms

import feedline.torch
from feedline import BucketSampler, sources

SHARDS = 8
FIELDS = ["txt", "json"]
TO_FLOATS = [transforms.ToTensor(), transforms.Normalize(harness.MEAN, harness.STD)]
TRAINING = transforms.Compose(
    [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), *TO_FLOATS]
)
EVALUATION = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(SIDE), *TO_FLOATS])


def write_shards(photographs: Path, folder: str, samples: int) -> list[str]:
    files = sorted(file for file in photographs.glob("*/*") if file.is_file())
    if not files:
        raise SystemExit(f"{photographs} holds no class folders with images")
    with webdataset.ShardWriter(f"{folder}/%03d.tar", maxcount=-(-samples // SHARDS), verbose=0) as writer:
        for number, file in zip(range(samples), itertools.cycle(files)):
            caption = f"A photograph of {file.parent.name}, kept as {file.name}, and number {number} here."
            about = {"id": number, "url": f"https://example.com/{file.name}", "similarity": 0.31}
            writer.write({"__key__": f"{number:06}", "jpg": file.read_bytes(), "txt": caption, "json": about})
    return sorted(map(str, Path(folder).glob("*.tar")))


def peer_samples(shards: list[str], recipe: Any, *, shuffle: bool) -> Any:
    stream = webdataset.WebDataset(shards, shardshuffle=len(shards) if shuffle else False)
    decoded = (stream.shuffle(1000) if shuffle else stream).decode("pil")
    return decoded.map(
        lambda sample: {"image": recipe(sample["jpg"]), **{key: sample[key] for key in FIELDS}}
    )


def check_same_data(shards: list[str]) -> None:
    options = {"batch_size": BATCH_SIZE}
    ours = next(
        iter(feedline.torch.DataLoader(sources.TarShards(shards, EVALUATION, fields=FIELDS), **options))
    )
    theirs = next(
        iter(torch.utils.data.DataLoader(peer_samples(shards, EVALUATION, shuffle=False), **options))
    )
    assert torch.equal(ours["image"], theirs["image"]) and ours["txt"] == theirs["txt"]
    assert all(np.array_equal(ours["json"][key], values) for key, values in theirs["json"].items())


class Images:
    """A loader of dicts, as the harness reads loaders."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return (batch["image"] for batch in self._loader)


def print_padding(speech: Path) -> None:
    seconds = np.array([soundfile.info(file).duration for file in sorted(speech.rglob("*.flac"))])

    def padding(batches: list[Any]) -> float:
        return 1 - seconds.sum() / sum(len(batch) * seconds[batch].max() for batch in batches)

    print(
        f"\nPadding of {len(seconds)} utterances\n\n| Limit | batches | BucketSampler | as many, shuffled |"
    )
    print("|---|--:|--:|--:|")
    for name, limit in [
        ("max_total", 30),
        ("max_total", 60),
        ("max_total", 200),
        ("batch_size", 4),
        ("batch_size", 8),
    ]:
        batches = list(BucketSampler(seconds, **{name: limit}))
        shuffled = np.array_split(np.random.default_rng(0).permutation(len(seconds)), len(batches))
        print(f"| {name}={limit} | {len(batches)} | {padding(batches):.1%} | {padding(shuffled):.1%} |")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("photographs", type=Path, help="JPEGs, one class a subfolder")
    parser.add_argument("--speech", type=Path, help="FLAC files, at any depth")
    parser.add_argument("--samples", type=int, default=3072)
    arguments = parser.parse_args()
    if arguments.speech:
        print_padding(arguments.speech)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # The shards' indexes go when they do.
        shards = write_shards(arguments.photographs, folder, arguments.samples)
        check_same_data(shards)
        options = {"batch_size": BATCH_SIZE, "num_workers": harness.WORKERS}
        ours = feedline.torch.DataLoader(
            sources.TarShards(shards, TRAINING, fields=FIELDS), shuffle=True, **options
        )
        theirs = torch.utils.data.DataLoader(peer_samples(shards, TRAINING, shuffle=True), **options)
        loaders = {"Feedline": Images(ours), "webdataset under torch": Images(theirs)}
        harness.race("Captioned shards, on the training recipe", loaders, arguments.rounds)


if __name__ == "__main__":
    main()
