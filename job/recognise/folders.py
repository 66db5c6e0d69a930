"""Feedline's ImageFolder and torchvision's."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ...sources import ImageFolder
from ...sources.paths import PathTable
from ..fused import FusedDataset
from .chain import compile_chain, wants_pillow_images
from .dialect import Kind
from .provenance import Unfusable, class_path, require_own_functions, require_own_methods

_FOLDER = "torchvision.datasets.folder"
_ACCESS = ("__getitem__", "__len__")


@dataclass(frozen=True, eq=False)
class _Index:
    samples: list[Any]  # As they were when the rest was built from them.
    files: PathTable
    labels: NDArray[np.int64] | list[Any]


# Seeing that a million samples are unchanged is far quicker than indexing them again.
_indexes: WeakKeyDictionary[Any, _Index] = WeakKeyDictionary()


def _feedline_folder(dataset: ImageFolder) -> tuple[FusedDataset, list[str]]:
    _require_own_access(dataset)
    files, labels = dataset.files, dataset.labels
    if type(files) is not PathTable or type(labels) is not np.ndarray:
        raise Unfusable("its files or labels have been replaced by another type")
    if labels.dtype != np.int64 or labels.shape != (len(files),):
        raise Unfusable("its labels are not one int64 for each file")
    kind = Kind.PILLOW if wants_pillow_images(dataset.image_transform) else Kind.ARRAY
    pipeline, notes = compile_chain(dataset.image_transform, kind)
    if kind is Kind.PILLOW:
        notes.append("these steps refuse the dataset's arrays, so they work only when fused")
    return FusedDataset(files, labels.copy(), pipeline), notes


def _torchvision_folder(dataset: Any) -> tuple[FusedDataset, list[str]]:
    _require_own_access(dataset)
    folder = sys.modules[_FOLDER]
    if dataset.loader is not folder.default_loader and dataset.loader is not folder.pil_loader:
        raise Unfusable("it has a custom loader")
    require_own_functions(_FOLDER, ["default_loader", "pil_loader"])
    require_own_functions("PIL.Image", ["open"])
    if dataset.loader is folder.default_loader and sys.modules["torchvision"].get_image_backend() != "PIL":
        raise Unfusable("torchvision's image back end is not Pillow")

    index = _index_of(dataset)
    pipeline, notes = compile_chain(dataset.transform, Kind.PILLOW)
    if dataset.target_transform is not None:
        notes.append("as written: target_transform")
    return FusedDataset(
        index.files, index.labels, pipeline, dataset.target_transform, as_torchvision=True
    ), notes


def _require_own_access(dataset: object) -> None:
    require_own_methods(dataset, _ACCESS)
    if getattr(dataset, "__getitems__", None):
        raise Unfusable("it has been given a __getitems__")


def _index_of(dataset: Any) -> _Index:
    samples = dataset.samples
    if type(samples) not in (list, tuple):
        raise Unfusable("its samples are not a list")
    known = _indexes.get(dataset)
    if known and len(known.samples) == len(samples) and all(map(operator.is_, known.samples, samples)):
        return known

    entry_types = set(map(type, samples))
    if not entry_types <= {tuple, list} or not set(map(len, samples)) <= {2}:
        raise Unfusable("its samples are not (path, label) pairs")
    try:
        files = PathTable(list(map(operator.itemgetter(0), samples)))
    except (TypeError, ValueError) as error:
        raise Unfusable(f"its samples hold something other than paths: {error}") from None
    index = _Index(list(samples), files, _flattened(list(map(operator.itemgetter(1), samples))))
    if list not in entry_types:  # A list could be changed in place, unseen.
        _indexes[dataset] = index
    return index


def _flattened(labels: list[Any]) -> NDArray[np.int64] | list[Any]:
    try:
        return np.array(labels, np.int64) if set(map(type, labels)) <= {int} else labels
    except OverflowError:
        return labels


DATASETS = {
    class_path(ImageFolder): _feedline_folder,
    f"{_FOLDER}.DatasetFolder": _torchvision_folder,
    f"{_FOLDER}.ImageFolder": _torchvision_folder,
}
