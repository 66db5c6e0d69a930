"""The ImageNet training recipe, from JPEG files to float32 batches on a GPU, with four CPU cores for each.

Feedline's CUDA path beside its CPU path, torchvision's batched `decode_jpeg` with v2 transforms, and DALI.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import harness
import torch
from harness import MEAN, STD
from imagenet import recipe
from torchvision import io
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import feedline.torch
from feedline.cli.sample_images import write_sample_folder
from feedline.job.devices import driver
from feedline.transforms.cuda.device import DeviceError

GENERATED_IMAGES = 200


class TorchvisionDecode:
    """Workers read the files, one call decodes each batch, and what has no draws runs on the whole batch."""

    def __init__(self, root: Path, batch_size: int, workers: int, device: str) -> None:
        self._device = device
        self._files = torch.utils.data.DataLoader(
            ImageFolder(root, loader=_read),
            batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=_packed,
            persistent_workers=True,
        )
        self._each = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
        self._all = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)])

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for data, sizes, labels in self._files:
            images = self._decode(list(data.split(sizes)))
            yield self._all(torch.stack(list(map(self._each, images)))), labels.to(self._device)

    def _decode(self, files: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return io.decode_jpeg(files, io.ImageReadMode.RGB, device=self._device)
        except RuntimeError:  # ImageNet has CMYK files, and a PNG. Only those take the slow way.
            if len(files) == 1:
                return [io.decode_image(files[0], io.ImageReadMode.RGB).to(self._device)]
            half = len(files) // 2
            return self._decode(files[:half]) + self._decode(files[half:])


def _read(path: str) -> torch.Tensor:
    return io.read_file(path)


def _packed(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, list[int], torch.Tensor]:
    """One tensor for all the files, as each tensor costs the trainer a descriptor and a mapping."""
    files, labels = zip(*samples, strict=True)
    return torch.cat(files), list(map(len, files)), torch.tensor(labels)


class Dali:
    def __init__(self, root: Path, length: int, batch_size: int, threads: int, device: str) -> None:
        from peers.dali import pipeline

        self._pipeline = pipeline(str(root), batch_size, threads, on_gpu=device != "cpu")
        self._batches = length // batch_size

    def __iter__(self) -> Iterator[torch.Tensor]:
        for _ in range(self._batches):
            yield torch.from_dlpack(self._pipeline.run()[0].as_tensor())


def contenders(root: Path, batch_size: int, cores: int, device: str) -> dict[str, Iterable[Any]]:
    dataset = ImageFolder(root, recipe("plain"))
    shared = {"shuffle": True, "num_workers": cores, "persistent_workers": True, "device": device}
    loaders: dict[str, Iterable[Any]] = {
        f"Feedline, {name} workers": feedline.torch.DataLoader(
            dataset, batch_size, **shared, worker_device=kind
        )
        for name, kind in {device.upper(): device, "CPU": "cpu"}.items()
    }
    loaders["torchvision `decode_jpeg` and v2"] = TorchvisionDecode(root, batch_size, min(cores, 2), device)
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        loaders["DALI"] = Dali(root, len(dataset), batch_size, cores, device)
    else:
        print("DALI is left out, as it is not installed.")
    return loaders


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="photographs, one class a subfolder")
    parser.add_argument("--images", type=int, default=12800, help="the least length of an epoch")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--cores", type=int, default=4)
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this script"
    )
    options = parser.parse_args()
    try:
        name = driver.find_gpu(0).name if options.device == "cuda" else "No GPU"
    except DeviceError as error:
        raise SystemExit(f"nothing was measured: {error}") from None

    # Every process and thread that the loaders start inherits this.
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    os.sched_setaffinity(0, cores)
    with contextlib.ExitStack() as stack:
        folder, source = options.folder, "photographs"
        if folder is None:
            folder, source = Path(stack.enter_context(tempfile.TemporaryDirectory())), "generated images"
            write_sample_folder(folder, min(GENERATED_IMAGES, options.images))
        root = stack.enter_context(harness.linked_folder(folder, options.images))
        loaders = contenders(root, options.batch_size, len(cores), options.device)
        title = f"{name}, {len(cores)} CPU cores, {source}, batches of {options.batch_size}"
        harness.race(title, loaders, options.rounds)


if __name__ == "__main__":
    main()
