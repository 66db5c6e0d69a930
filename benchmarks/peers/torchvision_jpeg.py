"""torchvision's batched `decode_jpeg`, which uses nvJPEG on a GPU, with its v2 transforms."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torchvision import io
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from .recipe import MEAN, SIDE, STD


class Loader:
    """Workers read the files, one call decodes each batch, and what has no draws runs on the whole batch."""

    def __init__(self, dataset: ImageFolder, batch_size: int, workers: int, device: str) -> None:
        dataset.loader, dataset.transform = _read, None
        self._device = device
        self._files = torch.utils.data.DataLoader(
            dataset,
            batch_size,
            shuffle=True,
            num_workers=workers,
            collate_fn=_packed,
            persistent_workers=True,
        )
        self._each = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])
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
