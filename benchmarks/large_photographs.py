"""Large photographs with and without `scaled_decode`: speed beside torch's loader, and the error."""

from __future__ import annotations

import contextlib
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import timm
import torch
from harness import MEAN, STD, WORKERS
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import feedline.torch

BATCH_SIZE = 8
LEAST_PIXELS = 7_500_000
MOSAICS, MOSAIC_SIZE = 16, (4000, 3000)
RECIPES = {
    "training": [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()],
    "evaluation": [transforms.Resize(256), transforms.CenterCrop(224)],
}
NORMALIZE = transforms.Normalize(MEAN, STD)


def open_draft(path: str) -> Image.Image:
    """Twice the size that evaluation needs, as Pillow's `thumbnail` asks for. Small crops then get less."""
    with Image.open(path) as image:
        image.draft("RGB", (512, 512))
        return image.convert("RGB")


def mosaic(files: list[Path], generator: random.Random) -> Image.Image:
    """Rows of photographs at their own resolution. Enlarged ones would have no detail to lose or decode."""
    whole, top = Image.new("RGB", MOSAIC_SIZE), 0
    while top < whole.height:
        left, heights = 0, []
        while left < whole.width:
            with Image.open(generator.choice(files)) as tile:
                whole.paste(tile.convert("RGB"), (left, top))
                left += tile.width
                heights.append(tile.height)
        top += min(heights)  # The next row covers the rest, so that there are no gaps.
    return whole


@contextlib.contextmanager
def large_photographs(folder: Path) -> Iterator[Path]:
    """A folder with one class, of the large JPEGs in `folder` or else of mosaics of its small ones."""
    files = sorted(file for file in folder.resolve().rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise SystemExit(f"{folder} holds no JPEG files")
    large = [file for file in files if header_of(file)[0] >= LEAST_PIXELS]
    with tempfile.TemporaryDirectory() as temporary:
        (inside := Path(temporary, "large")).mkdir()
        for number, file in enumerate(large):
            (inside / f"{number}.jpg").symlink_to(file)
        if not large:
            print(f"{folder} has no large photographs, so these are mosaics of its own, at quality 90.")
            for number in range(MOSAICS):
                mosaic(files, random.Random(number)).save(inside / f"{number}.jpg", quality=90)
        pixels, progressive, nbytes = np.array([header_of(file) for file in inside.iterdir()]).T
        print(
            f"{len(pixels)} files, {progressive.sum()} of them progressive, "
            f"of {pixels.mean() / 1e6:.1f} megapixels and {nbytes.mean() / 1e6:.1f} MB on average."
        )
        yield Path(temporary)


def header_of(file: Path) -> tuple[int, bool, int]:
    """Its pixels, whether it is progressive, and its bytes."""
    with Image.open(file) as image:
        return image.width * image.height, "progressive" in image.info, file.stat().st_size


def race(root: Path, name: str, rounds: int) -> None:
    recipe = transforms.Compose([*RECIPES[name], transforms.ToTensor(), NORMALIZE])
    dataset, drafts = ImageFolder(root, recipe), ImageFolder(root, recipe, loader=open_draft)
    shared: dict[str, Any] = {"batch_size": BATCH_SIZE, "num_workers": WORKERS, "persistent_workers": True}
    loaders = {
        "Feedline, `scaled_decode=True`": feedline.torch.DataLoader(dataset, **shared, scaled_decode=True),
        "Feedline": feedline.torch.DataLoader(dataset, **shared),
        "torch DataLoader, Pillow's `draft`": torch.utils.data.DataLoader(drafts, **shared),
        "torch DataLoader, Pillow": torch.utils.data.DataLoader(dataset, **shared),
    }
    harness.race(f"The {name} recipe, {len(dataset):,} images an epoch", loaders, rounds)


def error_row(root: Path, name: str, model: torch.nn.Module) -> str:
    dataset = ImageFolder(root, transforms.Compose([*RECIPES[name], transforms.PILToTensor()]))
    loaders = [
        feedline.torch.DataLoader(dataset, BATCH_SIZE, num_workers=WORKERS, seed=0, scaled_decode=setting)
        for setting in (False, True)
    ]
    counts, agreed = np.zeros(256, np.int64), 0  # Of each difference in levels; of the model's answers.
    with torch.inference_mode():
        for (full, _), (scaled, _) in zip(*loaders, strict=True):
            counts += np.bincount((full.int() - scaled).abs().flatten(), minlength=256)
            one, other = (model(NORMALIZE(images / 255)).argmax(1) for images in (full, scaled))
            agreed += int((one == other).sum())
    shares = counts / counts.sum()
    mean, rare, most = shares @ np.arange(256), shares.cumsum().searchsorted(0.999), counts.nonzero()[0][-1]
    return f"| {name} | {mean:.2f} | {rare} | {most} | {agreed} of {len(dataset)} |"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("folder", type=Path, help="JPEG photographs, in any subfolders")
    parser.add_argument("--images", type=int, default=96, help="the length of an epoch")
    options = parser.parse_args()
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

    with (
        large_photographs(options.folder) as photographs,
        harness.linked_folder(photographs, options.images, exact=True) as root,
    ):
        for name in RECIPES:
            race(root, name, options.rounds)
        print("\nScaled against full decoding, in levels of 255\n")
        print("| Recipe | mean | 99.9th percentile | largest | same top answer |\n|---|--:|--:|--:|--:|")
        print(error_row(root, "training", model))
        # Each link to a file would give the same image again.
        distinct = photographs if len(ImageFolder(photographs)) < options.images else root
        print(error_row(distinct, "evaluation", model))


if __name__ == "__main__":
    main()
