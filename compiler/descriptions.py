"""Finds out what a dataset holds, from its own description or from a table of other libraries' classes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..compat.known_names import TIMM_DATASET, TORCH_SUBSET
from ..compat.mxnet import datasets as gluon_datasets
from ..compat.torch import datasets as torch_datasets
from ..compat.torchvision import datasets as torchvision_datasets
from ..job.reader import Reader
from ..sources.dataset import Dataset
from ..sources.description import (
    Arrays,
    Concatenation,
    Description,
    ImagesWithFields,
    LabelledImages,
    MapOf,
    SubsetOf,
)
from ..sources.formats.records import Records
from ..sources.paths import PathTable
from ..sources.storage.byte_source import ByteSource, WholeFiles
from ..state.libraries import class_path, is_own_class
from ..transforms.core.program import Array
from ..transforms.decode.inputs import Decoder, TorchvisionDecoder
from .dataset_spec import DatasetSpec, column_of, integer_labels, kind_of
from .provenance import Unfusable, require_own_functions, require_own_methods
from .readers.columns import Column, RecordLabels, python_numbers
from .readers.members import Fields, ImageFiles
from .readers.pipeline import Kind
from .registration import equivalent_of, is_registered, misregistered
from .segments.check import require_like_decoding
from .subclasses import require_loading_of

# Keyed by a class's module and name, so that no framework is imported.
_TABLES: dict[str, Callable[[Any], DatasetSpec | Description]] = {
    **torch_datasets.DATASETS,
    **torchvision_datasets.DATASETS,
    **gluon_datasets.DATASETS,
}
_KEYS = ("files", "labels", "transform", "target_transform")


class SameAs(NamedTuple):
    """The dataset that a user's `__feedline__` method has named as the equal of its own."""

    dataset: Any


def description_of(dataset: Any) -> DatasetSpec | SubsetOf | MapOf | Concatenation | SameAs | Reader:
    """What the dataset holds. This raises Unfusable if the dataset must run as written."""
    if is_registered(dataset):
        return _as_registered(dataset)
    base = next(filter(_is_known, type(dataset).__mro__), None)
    if base is None:
        raise Unfusable(_why_unknown(type(dataset)))
    describe = base._describe if issubclass(base, Dataset) else _TABLES[class_path(base)]
    try:
        require_loading_of(base, dataset)
        _require_own_access(dataset, base)
        described: DatasetSpec | Description | None = describe(dataset)
        if described is None:
            raise Unfusable(_why_unknown(type(dataset)))
        if isinstance(described, LabelledImages | ImagesWithFields | Arrays):
            return _spec_of(described)
        return described
    except Unfusable:
        raise
    except Exception as error:  # A new release of its library may have changed anything.
        raise Unfusable(f"it is not laid out as Feedline expects: {error}") from None


def _is_known(kind: type) -> bool:
    is_source = is_own_class(kind) and issubclass(kind, Dataset) and not inspect.isabstract(kind)
    return is_source or class_path(kind) in _TABLES


def _require_own_access(dataset: object, base: type) -> None:
    require_own_methods(dataset, ["__getitem__", "__len__"])
    if class_path(base) == TORCH_SUBSET:
        require_own_methods(dataset, ["__getitems__"])
    elif getattr(dataset, "__getitems__", None):
        raise Unfusable("it has been given a __getitems__")


def _as_registered(dataset: Any) -> DatasetSpec | SameAs | Reader:
    equivalent = equivalent_of(dataset)
    if isinstance(equivalent, Reader):
        return equivalent
    if isinstance(equivalent, dict):
        return _files_of(dataset, equivalent)
    if hasattr(equivalent, "__getitem__") and not isinstance(equivalent, str | list | tuple):
        return SameAs(equivalent)
    raise misregistered(dataset, "a dataset, a Reader, a dict of files and labels, or None", equivalent)


def _spec_of(described: LabelledImages | ImagesWithFields | Arrays) -> DatasetSpec:
    if isinstance(described, Arrays):
        if not described.arrays:
            raise Unfusable("it has no arrays")
        first, *others = (column_of(values, "values") for values in described.arrays)
        return DatasetSpec(first, tuple(others), kind_of(first), bare=described.unwraps and not others)
    if isinstance(described, ImagesWithFields):
        decoder = Decoder(exif_rotation=described.exif_rotation)
        fields = Fields(described.key, described.fields, described.decode)
        return DatasetSpec(
            ImageFiles(described.images, decoder, fields=fields), (), Kind.ARRAY, described.transform
        )
    source = described.images
    if isinstance(source, WholeFiles) and type(source.paths) is not PathTable:
        raise Unfusable("its files have been replaced by another type")
    if isinstance(source, ByteSource):
        files = ImageFiles(source, Decoder(exif_rotation=described.exif_rotation))
        return DatasetSpec(files, (_labels_of(described),), Kind.ARRAY, described.transform)
    images = column_of(source, "images")
    if images.split is not list or images.values.dtype == object:
        raise Unfusable("its images are not a NumPy array")
    return DatasetSpec(images, (_labels_of(described),), Kind.ARRAY, described.transform)


def _labels_of(described: LabelledImages) -> Column | RecordLabels:
    if described.labels is None and isinstance(described.images, Records):
        return RecordLabels(described.images)
    if described.class_labels:
        return integer_labels(described.labels)
    column = column_of(described.labels, "labels")
    holds_numbers = column.values.ndim == 1 and column.values.dtype != object
    return replace(column, split=python_numbers if holds_numbers else _copies)


def _copies(values: Array) -> list[Any]:
    return list(map(copy.copy, values))


def _files_of(dataset: object, description: dict[str, Any]) -> DatasetSpec:
    """The spec for a registered dict of files. Its samples are ImageFolder's, or bare if it has no labels."""
    files, labels, transform, target_transform = map(description.get, _KEYS)
    if (
        isinstance(files, str | bytes | None)
        or not set(description) <= set(_KEYS)
        or (labels is None and target_transform)
    ):
        wanted = (
            'a dict with a list of "files", and any of "transform", "labels" and their "target_transform"'
        )
        raise misregistered(dataset, wanted, description)
    require_own_functions("PIL.Image", ["open"])
    require_like_decoding()
    name = f"{type(dataset).__name__}.__feedline__"
    try:
        paths = PathTable(list(files))
    except (TypeError, ValueError) as error:
        raise TypeError(f"the files that {name} gives must be a list of paths: {error}") from None
    if labels is not None and len(labels) != len(paths):
        raise ValueError(f"{name} gives {len(paths)} files but {len(labels)} labels")
    others = () if labels is None else (column_of(labels, "labels"),)
    images = ImageFiles(WholeFiles(paths), TorchvisionDecoder())
    return DatasetSpec(
        images, others, Kind.PILLOW, transform, target_transform, bare=labels is None, files=files
    )


def _why_unknown(cls: type) -> str:
    if class_path(cls) == TIMM_DATASET:
        return "it is timm's, whose own code is kept to skip the files that cannot be read"
    return "Feedline does not know its class"
