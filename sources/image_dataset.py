"""The base classes of the datasets of labelled images, whether those are in memory or encoded."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ..compat.torchvision.array_steps import ArrayConversion, for_array_images, yielded
from ..transforms.compose import Compose, is_fusable
from ..transforms.decode.images import decode_image
from .dataset import LabelledDataset, check_transform, checked_row
from .description import Description, LabelledImages
from .gluon_blocks import for_numpy_samples
from .image_sizes import image_sizes
from .storage.byte_source import ByteSource
from .storage.redaction import redacted

ImageTransform = Callable[[Any], Any]


class ImageDataset(LabelledDataset):
    """A dataset of `(image, label)`, where the image is HWC uint8 before `image_transform`."""

    image_transform: ImageTransform | None
    _integer_labels = True

    def _assign_transform(self, transform: ImageTransform | None) -> None:
        check_transform(transform, "image_transform")
        self.image_transform = None if transform is None else for_numpy_samples(for_array_images(transform))

    def _yields_array_images(self) -> bool:
        return self.image_transform is None

    def __repr__(self) -> str:
        root = redacted(str(self.root))
        return f"<{type(self).__name__} of {len(self)} images in {len(self.classes)} classes at {root}>"


class InMemoryImages(ImageDataset):
    """Images of one size in one array: `images` is contiguous (N, H, W, C) uint8, and `labels` is int64."""

    def __init__(
        self,
        root: Path,
        images: NDArray[np.uint8],
        labels: NDArray[np.integer[Any]],
        classes: Sequence[str],
        transform: ImageTransform | None,
    ) -> None:
        self.images = np.require(images, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        super().__init__(root, labels.astype(np.int64), classes, transform)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def image_sizes(self) -> NDArray[np.int64]:
        """Each image's height and width, before the transform."""
        return np.broadcast_to(np.array(self.images.shape[1:3], np.int64), (len(self), 2))

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, int]:
        position = operator.index(index)
        image = self.images[position].copy()  # A transform may work in place.
        label = int(self.labels[position])
        if self.image_transform is None:
            return yielded(image), label
        with ArrayConversion():
            return yielded(self.image_transform(image)), label

    def _describe(self) -> Description:
        return LabelledImages(self.images, self.labels, self.image_transform)


class EncodedDataset(ImageDataset):
    """Images that are read from the byte source `_encoded`, and decoded, each time they are asked for."""

    exif_rotation = False

    @property
    def _encoded(self) -> ByteSource:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._encoded)

    @cached_property
    def image_sizes(self) -> NDArray[np.int64]:
        """Each image's height and width, before the transform. The first use on a machine reads headers."""
        return image_sizes(self._encoded, exif_rotation=bool(self.exif_rotation))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("files", "exif_rotation"):
            vars(self).pop("image_sizes", None)
        super().__setattr__(name, value)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        row = checked_row(index, len(self))
        data = bytes(self._encoded.read(np.array([row]))[0]())
        return yielded(self._image_of(row, data)), self._stored_label(row)

    def _image_of(self, row: int, data: bytes) -> Any:
        with ArrayConversion():
            return _load(self, row, data)

    def _stored_label(self, row: int) -> Any:
        label = self.labels[row]
        if self._integer_labels:
            return int(label)
        return label.item() if isinstance(label, np.generic) else copy.copy(label)

    def _describe(self) -> Description:
        labels = self.labels if self._holds_labels() else None
        is_int = labels is not None and self._integer_labels
        return LabelledImages(self._encoded, labels, self.image_transform, is_int, bool(self.exif_rotation))

    def _holds_labels(self) -> bool:
        """Whether `labels` is in memory. If not, each label is read with its image."""
        return True


def _load(dataset: EncodedDataset, row: int, data: bytes) -> Any:
    transform = dataset.image_transform
    if transform is None:
        return _decode(dataset, row, data)
    if dataset.exif_rotation or not (is_fusable(transform) or type(transform).__call__ is Compose.__call__):
        return transform(_decode(dataset, row, data))
    try:
        return transform(data)  # Feedline's own transforms decode only the window that they crop.
    except Exception:
        _decode(dataset, row, data)  # If the file is at fault, and not a step, this raises the better error.
        raise


def _decode(dataset: EncodedDataset, row: int, data: bytes) -> Any:
    try:
        return decode_image(data, exif_rotation=dataset.exif_rotation)
    except Exception as error:  # Pillow's decoders raise many types.
        raise OSError(f"cannot decode {dataset._encoded.name(row)}: {error}") from error
