"""Folders of image files: Feedline's, torchvision's and Gluon's."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ...sources import ImageFolder
from ...sources.paths import PathTable
from ...transforms.inputs import Decoder, TorchvisionDecoder
from ..columns import Column
from ..gluon_decoder import GluonDecoder
from ..members import ImageFiles
from .dialect import Kind
from .holdings import Holdings, column_of, require_own_access
from .in_memory import GLUON_DATASETS, integer_labels, require_no_gluon_transform
from .provenance import Unfusable, class_path, require_own_functions

_FOLDER = "torchvision.datasets.folder"


@dataclass(frozen=True, eq=False)
class _Index:
    samples: list[Any]  # As they were when the rest was built from them.
    paths: PathTable
    labels: Column


# Seeing that a million samples are unchanged is far quicker than indexing them again.
_indexes: WeakKeyDictionary[Any, _Index] = WeakKeyDictionary()


def _feedline_folder(dataset: ImageFolder) -> Holdings:
    require_own_access(dataset)
    if type(dataset.files) is not PathTable:
        raise Unfusable("its files have been replaced by another type")
    labels = integer_labels(dataset.labels)
    return Holdings(ImageFiles(dataset.files, Decoder()), (labels,), Kind.ARRAY, dataset.image_transform)


def _torchvision_folder(dataset: Any) -> Holdings:
    require_own_access(dataset)
    folder = sys.modules[_FOLDER]
    if dataset.loader is not folder.default_loader and dataset.loader is not folder.pil_loader:
        raise Unfusable("it has a custom loader")
    require_own_functions(_FOLDER, ["default_loader", "pil_loader"])
    require_own_functions("PIL.Image", ["open"])
    if dataset.loader is folder.default_loader and sys.modules["torchvision"].get_image_backend() != "PIL":
        raise Unfusable("torchvision's image back end is not Pillow")
    index = _index_of(dataset, dataset.samples)
    files = ImageFiles(index.paths, TorchvisionDecoder())
    return Holdings(files, (index.labels,), Kind.PILLOW, dataset.transform, dataset.target_transform)


def _gluon_folder(dataset: Any) -> Holdings:
    require_own_access(dataset)
    require_no_gluon_transform(dataset)
    require_own_functions("mxnet.image.image", ["imread"])
    if sys.modules[GLUON_DATASETS].image.imread is not sys.modules["mxnet.image.image"].imread:
        raise Unfusable("mxnet.image.imread has been replaced")
    if type(dataset._flag) is not int or dataset._flag not in (0, 1):
        raise Unfusable(f"its flag is {dataset._flag!r}, not 0 or 1")
    index, grey = _index_of(dataset, dataset.items), dataset._flag == 0
    files = ImageFiles(index.paths, GluonDecoder(grey), channels=1 if grey else 3)
    return Holdings(files, (index.labels,), Kind.NDARRAY)


def _index_of(dataset: Any, samples: Any) -> _Index:
    if type(samples) not in (list, tuple):
        raise Unfusable("its samples are not a list")
    known = _indexes.get(dataset)
    if known and len(known.samples) == len(samples) and all(map(operator.is_, known.samples, samples)):
        return known

    entry_types = set(map(type, samples))
    if not entry_types <= {tuple, list} or not set(map(len, samples)) <= {2}:
        raise Unfusable("its samples are not (path, label) pairs")
    try:
        paths = PathTable(list(map(operator.itemgetter(0), samples)))
    except (TypeError, ValueError) as error:
        raise Unfusable(f"its samples hold something other than paths: {error}") from None
    index = _Index(list(samples), paths, column_of(list(map(operator.itemgetter(1), samples)), "labels"))
    if list not in entry_types:  # A list could be changed in place, unseen.
        _indexes[dataset] = index
    return index


DATASETS = {
    class_path(ImageFolder): _feedline_folder,
    f"{_FOLDER}.DatasetFolder": _torchvision_folder,
    f"{_FOLDER}.ImageFolder": _torchvision_folder,
    f"{GLUON_DATASETS}.ImageFolderDataset": _gluon_folder,
}
