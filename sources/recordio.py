"""MXNet's RecordIO files of images."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .formats.labels import checked_classes, numbered_classes, vectors_as_array
from .formats.record_index import RecordIndex, index_records
from .formats.recordio import CLASSES_SUFFIX, decode_classes
from .formats.records import Records
from .image_dataset import EncodedDataset, ImageTransform
from .storage.base import FileInfo, Found
from .storage.byte_source import digest, packed_bounds
from .storage.file_changes import watched
from .storage.index_store import Arrays, cached_scan, index_each
from .storage.locations import Location, StorageOptions, as_root, find_files, locate
from .storage.redaction import redacted, redacting_errors

_HEADS_AT_ONCE = 4096


class RecordIO(EncodedDataset):
    """The images in MXNet `.rec` files, as `(image, label)`. The image is HWC uint8 RGB before the transform.

    Samples are in the order of the `.idx` beside each file. Without one, the file is scanned, once.
    A face-recognition set, whose record 0 is a header, gives only its images.

    Args:
        path: A file or URL. A glob or brace pattern, a folder or a list stands for several.
        transform: Applied to each image. It is kept as `image_transform`.
        index: The `.idx` file, if it is not beside the `.rec` under the same name, or if it is meant to list
            only the first records.
        label_type: `int` or `float` gives each record's first label as that type. By default a record with
            a vector of labels gives a float32 array, and the others give an int, or a float if any of 64
            records spread over the dataset has a fraction.
        classes: The names of the labels. By default those that `feedline pack` noted, or their numbers.
        exif_rotation: Turn each image as its EXIF data says.
        shuffle_blocks: Read a few hundred records at a time, and have `shuffle=True` keep to a few such
            blocks at once. It saves nearly all the requests to a remote file, and gives another order.
        storage_options: For fsspec, such as credentials or an endpoint.

    Attributes:
        labels: Every label, also called `targets`. Its first use reads the header of every record.
    """

    @redacting_errors()
    def __init__(
        self,
        path: Location | Iterable[Location],
        transform: ImageTransform | None = None,
        *,
        index: Location | None = None,
        label_type: type[int] | type[float] | None = None,
        classes: Iterable[str] | None = None,
        exif_rotation: bool = False,
        shuffle_blocks: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        if label_type not in (None, int, float):
            raise TypeError(f"label_type must be int, float or None, but got {label_type!r}")
        self._assign_transform(transform)
        self.exif_rotation = exif_rotation
        storage, self.files, self._infos = found = watched(find_files(path, ".rec", storage_options))
        self.root = as_root(storage, self.files[0])
        index_names = _index_names(found, index, storage_options)

        def index_file(name: str, info: FileInfo) -> RecordIndex:
            return index_records(storage, name, info, index_names[name], is_explicit=index is not None)

        indexes = index_each(found, index_file)
        counts = [len(each.offsets) for each in indexes]
        for name, info, count in zip(self.files, self._infos, counts, strict=True):
            # im2rec may leave a part's .rec and .idx both empty. If only one is, a copy has failed.
            if not count and (info.size or not index_names[name] or not any(counts)):
                raise ValueError(f"there are no images in {name}, or in its index")
        if label_type is None and any(each.is_face_set for each in indexes):
            label_type = int
        offsets = np.concatenate([each.offsets for each in indexes])
        sizes = np.concatenate([each.sizes for each in indexes])
        records = Records(storage, self.files, packed_bounds(counts), offsets, sizes)
        self._records = records.fitted(label_type, first_only=label_type is not None)
        if shuffle_blocks:
            self._records = self._records.in_blocks(self._infos)
        self._integer_labels = self._records.form.number is int and self._records.form.shape == ()
        self._named_classes = _noted_classes(found) if classes is None else checked_classes(classes)

    @property
    def _encoded(self) -> Records:
        return self._records

    def _blocks(self) -> NDArray[np.int64] | None:
        return self._records.blocks.bounds if self._records.blocks else None

    @cached_property
    def labels(self) -> NDArray[Any]:  # type: ignore[override]
        if self._records.form.shape is None:
            return self._read_labels()["labels"]
        versions = [info.version for info in self._infos]
        info = FileInfo(len(self), repr(self._infos) if all(versions) else "")
        purpose = "labels", self.files, self._records.form, digest(self._records.offsets.tobytes())
        return cached_scan(purpose, self.files[0], info, self._read_labels)["labels"]

    @cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        return self._named_classes or (numbered_classes(self.labels) if self._integer_labels else [])

    @cached_property
    def class_to_idx(self) -> dict[str, int]:  # type: ignore[override]
        return {name: label for label, name in enumerate(self.classes)}

    def _holds_labels(self) -> bool:
        """Whether `labels` has been read or assigned, and so may differ from what the records say."""
        return "labels" in vars(self)

    def _stored_label(self, row: int) -> Any:
        if self._holds_labels():
            return super()._stored_label(row)
        return self._records.labels(np.array([row]))[0]

    def _read_labels(self) -> Arrays:
        form, pieces = self._records.form, []
        for start in range(0, len(self), _HEADS_AT_ONCE):
            labels = self._records.labels(np.arange(start, min(start + _HEADS_AT_ONCE, len(self))))
            is_regular = all(getattr(label, "shape", ()) == form.shape for label in labels)
            pieces.append(np.array(labels, form.dtype) if is_regular else np.fromiter(labels, object))
        if any(piece.dtype == object for piece in pieces):
            self._integer_labels = False
            labels = [each for piece in pieces for each in (piece if piece.ndim > 1 else piece.tolist())]
            return {"labels": vectors_as_array(labels)}
        return {"labels": np.concatenate(pieces)}

    def __repr__(self) -> str:
        others = " and others" * (len(self.files) > 1)
        return f"<RecordIO of {len(self)} images in {redacted(str(self.root))}{others}>"


def _siblings(found: Found, suffix: str) -> dict[str, str | None]:
    """For each file, the name of the one beside it that has this suffix, or None if there is none."""
    names = [f"{stem}{suffix}{query}" for stem, _, query in map(found.storage.split_suffix, found.files)]
    if clash := set(names) & set(found.files):
        raise ValueError(f"{min(clash)} holds no images: name only the .rec files")
    infos = found.storage.look_up_optional(names)
    return {file: name if info else None for file, name, info in zip(found.files, names, infos, strict=True)}


def _index_names(found: Found, index: Location | None, options: StorageOptions) -> dict[str, str | None]:
    if index is None:
        return _siblings(found, ".idx")
    if len(found.files) > 1:
        raise ValueError(
            f"index= is for one .rec file, but there are {len(found.files)}: put an .idx beside each"
        )
    storage, name = locate(index, options)
    if storage.identity != found.storage.identity:
        raise ValueError(f"index= must be in the same storage as {found.files[0]}")
    return {found.files[0]: name}


def _noted_classes(found: Found) -> list[str] | None:
    """The class names stored beside the files. Files that were packed separately must agree on them."""
    names = [name for name in _siblings(found, CLASSES_SUFFIX).values() if name]
    known: list[str] = []
    for name, read in zip(names, found.storage.read_files(names), strict=True):
        try:
            classes = decode_classes(read())
        except ValueError as error:
            raise ValueError(f"cannot read the class names in {name}: {error}. Pass classes=[...]") from None
        for label, (ours, theirs) in enumerate(zip(classes, known, strict=False)):
            if ours != theirs:
                raise ValueError(
                    f"label {label} is {ours!r} in {name}, but {theirs!r} in an earlier file: pack the "
                    "images together, or pass classes=[...] if the numbers do agree"
                )
        known = max(known, classes, key=len)
    return known or None
