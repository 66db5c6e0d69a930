"""Describes torchvision's datasets to the compiler."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ...compiler.dataset_spec import DatasetSpec, column_of, index_of, integer_labels
from ...compiler.provenance import Unfusable, require_own_functions
from ...compiler.readers.columns import Column, tensors
from ...compiler.readers.members import ImageFiles
from ...compiler.readers.pipeline import Kind
from ...compiler.segments.check import require_like_decoding
from ...sources.storage.byte_source import WholeFiles
from ...transforms.decode.inputs import TorchvisionDecoder
from ..known_names import TV_FOLDERS


def _folder(dataset: Any) -> DatasetSpec:
    folder = sys.modules[TV_FOLDERS]
    if dataset.loader is not folder.default_loader and dataset.loader is not folder.pil_loader:
        raise Unfusable("it has a custom loader")
    require_own_functions(TV_FOLDERS, ["default_loader", "pil_loader"])
    require_own_functions("PIL.Image", ["open"])
    require_like_decoding()
    _require_known_fields(dataset, "samples", "loader", "transform", "target_transform")
    if dataset.loader is folder.default_loader and sys.modules["torchvision"].get_image_backend() != "PIL":
        raise Unfusable("torchvision's image back end is not Pillow")
    index = index_of(dataset, dataset.samples)
    files = ImageFiles(WholeFiles(index.paths), TorchvisionDecoder())
    transforms = dataset.transform, dataset.target_transform
    return DatasetSpec(files, (index.labels,), Kind.PILLOW, *transforms, pairs=dataset.samples)


def _mnist(dataset: Any) -> DatasetSpec:
    images = column_of(dataset.data, "images")
    if images.split is not tensors or images.values.ndim != 3:
        raise Unfusable("its data is not a tensor of grey images")
    return _as_pillow_images(dataset, images, integer_labels(dataset.targets))


def _cifar(dataset: Any) -> DatasetSpec:
    images = column_of(dataset.data, "images")
    if images.split is not list or images.values.shape[3:] != (3,):
        raise Unfusable("its data is not a NumPy array of RGB images")
    return _as_pillow_images(dataset, images, column_of(dataset.targets, "labels"))


def _as_pillow_images(dataset: Any, images: Column, labels: Column) -> DatasetSpec:
    require_own_functions("PIL.Image", ["fromarray"])
    _require_known_fields(dataset, "data", "targets", "transform", "target_transform")
    return DatasetSpec(images, (labels,), Kind.PILLOW, dataset.transform, dataset.target_transform)


def _require_known_fields(dataset: Any, *known: str) -> None:
    """`__getitem__` must read only `known` attributes, as a new release may add an option."""
    read = set(type(dataset).__getitem__.__code__.co_names) & vars(dataset).keys()
    if unknown := sorted(read - set(known)):
        raise Unfusable(f"it has the attribute {unknown[0]}, which Feedline does not know")


DATASETS: dict[str, Callable[[Any], DatasetSpec]] = {
    **{f"{TV_FOLDERS}.{name}": _folder for name in ("DatasetFolder", "ImageFolder")},
    **{
        f"torchvision.datasets.mnist.{name}": _mnist for name in ("MNIST", "FashionMNIST", "KMNIST", "EMNIST")
    },
    **{f"torchvision.datasets.cifar.{name}": _cifar for name in ("CIFAR10", "CIFAR100")},
}
