"""Image files in one folder for each class."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from ..transforms.compose import Compose, is_fusable
from ..transforms.decode import decode_image
from .folder_scan import LAYOUT_HINT, find_classes, find_images
from .image_dataset import ImageDataset, ImageTransform, absolute_root
from .paths import PathTable

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class ImageFolder(ImageDataset):
    """Images under `root/<class>/`, as `(image, int label)`, with torchvision's order and labels.

    The image is HWC uint8 RGB before the transform. Hidden files and folders are skipped.

    Args:
        transform: Applied to each image. It is kept as `image_transform`, because `transform` is Gluon's
            dataset method; assigning to `dataset.transform` sets `image_transform`.
        classes: The class folders to read, in label order. By default all of them, sorted.
        allow_empty: Let a class have no images, or a listed class no folder, and still keep its label.
        extensions: The file name endings that count as images, in any case.

    Attributes:
        files: The absolute path of each image, as a `PathTable`.
        labels: The label of each image, as an int64 array. Also called `targets`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: ImageTransform | None = None,
        *,
        classes: Iterable[str] | None = None,
        allow_empty: bool = False,
        extensions: str | Iterable[str] = IMAGE_EXTENSIONS,
    ) -> None:
        folder = absolute_root(root)
        if not folder.exists():
            raise FileNotFoundError(f"{folder} does not exist: check the path. {LAYOUT_HINT}")
        if not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file: if it is an archive, unpack it. {LAYOUT_HINT}")
        names = find_classes(folder) if classes is None else _checked_classes(classes)
        endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions))
        images = [find_images(folder / name, endings) if (folder / name).is_dir() else [] for name in names]

        empty = [name for name, paths in zip(names, images, strict=True) if not paths]
        if len(empty) == len(names):
            raise FileNotFoundError(
                f"no file ending in {', '.join(endings)} in any class folder of {folder}: "
                f"check the path, or pass extensions=[...]. {LAYOUT_HINT}"
            )
        if empty and not allow_empty:
            raise FileNotFoundError(
                f"no images for the classes {empty} in {folder}: pass allow_empty=True to keep "
                "their labels, or classes=[...] to leave them out, which renumbers the classes after them"
            )

        self.files = PathTable([path for paths in images for path in paths])
        labels = np.repeat(np.arange(len(names), dtype=np.int64), [len(paths) for paths in images])
        super().__init__(folder, labels, names, transform)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, int]:
        path = self.files[index]
        with open(path, "rb") as file:
            data = file.read()
        return _load(path, data, self.image_transform), int(self.labels[operator.index(index)])


def _load(path: str, data: bytes, transform: ImageTransform | None) -> Any:
    if transform is None:
        return _decode(path, data)
    if not (is_fusable(transform) or type(transform).__call__ is Compose.__call__):
        return transform(_decode(path, data))
    try:
        return transform(data)  # Feedline's own transforms decode only the window that they crop.
    except Exception:
        _decode(path, data)  # Raises instead if the file is at fault, rather than a step.
        raise


def _decode(path: str, data: bytes) -> Any:
    try:
        return decode_image(data)
    except Exception as error:  # Pillow's decoders raise many types.
        raise OSError(f"cannot decode {path}: {error}") from error


def _checked_classes(classes: Iterable[str]) -> list[str]:
    names = list(classes)
    if isinstance(classes, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be a list of folder names, but got {classes!r}")
    if not names or len(set(names)) != len(names):
        raise ValueError(f"classes must name at least one folder, and each only once, but got {names}")
    return names
