"""The dataset of a table's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ...compat.torchvision.array_steps import yielded
from ..description import Description, ImagesWithFields
from ..image_dataset import EncodedDataset
from ..storage.base import FileInfo
from ..storage.byte_source import name_for
from ..storage.file_changes import watched
from ..storage.index_store import Arrays, cached_scan
from ..storage.locations import Location, StorageOptions, as_root, find_files
from ..storage.redaction import redacted, redacting_errors
from .folders import SUFFIXES_IN_WORDS, table_files
from .images import TableImages
from .opening import open_rows
from .reader import RowReader
from .rows import Row, TableRows

_LENGTHS_VERSION = 1


class Table(EncodedDataset):
    """The rows of Parquet, Arrow or JSON Lines files, as dicts of plain Python values.

    A loader's `shuffle=True` shuffles blocks of rows, and the rows within a few blocks at a time, so that a
    machine reads each block once an epoch.

    Args:
        pattern: A file or URL, a glob or brace pattern, a folder, or a list of these. A folder may be one
            that Hugging Face's `save_to_disk` has written.
        transform: Applied to each row, or to its image if `image` is given.
        columns: The columns to read, in this order. The default is all.
        image: A column of encoded images or of their paths. Each becomes an HWC uint8 RGB array.
        exif_rotation: Turn each image as its EXIF data says.
        storage_options: For fsspec, such as credentials or an endpoint.

    Attributes:
        files: The files that have rows, in order.
        columns: The keys of each row.
        row_transform, image_transform: The transform, under the name that fits it. The other is None.
    """

    row_transform: Callable[[Row], Any] | None = None
    image_transform = None

    @redacting_errors()
    def __init__(
        self,
        pattern: Location | Iterable[Location],
        transform: Callable[[Any], Any] | None = None,
        columns: Iterable[str] | None = None,
        image: str | None = None,
        *,
        exif_rotation: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        wanted = _wanted(columns, image)
        found = watched(find_files(pattern, SUFFIXES_IN_WORDS, storage_options, table_files))
        self._rows = open_rows(found, wanted)
        self._images = None if image is None else _images_in(self._rows, image)
        self.files, self.exif_rotation = self._rows.files, exif_rotation
        self.root = as_root(found.storage, self.files[0])
        self._assign_transform(transform)

    @property
    def columns(self) -> list[str]:
        return list(self._rows.kinds)

    @property
    def _encoded(self) -> TableImages:
        if self._images is None:
            raise AttributeError('this Table has no images: name their column with image="..."')
        return self._images

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: SupportsIndex) -> Any:
        row = self._row_of(index)
        rows = np.array([row])
        if self._images is None:
            return self._transformed(self._rows.start(rows)[0]())
        [read], [fields] = self._images.read(rows), self._images.fields(rows)
        return yielded({**fields(), self._images.column: self._image_of(row, bytes(read()))})

    def __iter__(self) -> Iterator[Any]:
        if self._images is not None or type(self).__getitem__ is not Table.__getitem__:
            yield from super().__iter__()
        else:
            for row in self._rows.in_order(0, len(self)):
                yield self._transformed(row)

    def _transformed(self, row: Row) -> Any:
        return row if self.row_transform is None else self.row_transform(row)

    def _assign_transform(self, transform: Callable[[Any], Any] | None) -> None:
        super()._assign_transform(transform)  # This also checks it.
        if self._images is None:
            self.row_transform, self.image_transform = transform, None

    def _yields_array_images(self) -> bool:
        return False

    def _describe(self) -> Description:
        if (images := self._images) is None:
            return RowReader(self._rows, self.row_transform)
        return ImagesWithFields(
            images, images.column, images.fields, self.image_transform, bool(self.exif_rotation)
        )

    def _blocks(self) -> NDArray[np.int64]:
        return self._rows.block_bounds

    def _lengths(self, column: str) -> NDArray[np.int64]:
        """The length of each of a column's lists or texts as they are stored, or 0 for a null.

        A machine reads the column once, and keeps the lengths with its indexes.
        """
        rows = self._rows.only(column)
        info = FileInfo(len(rows), name_for(rows.storage, rows.files, rows.infos))
        purpose = "lengths", _LENGTHS_VERSION, column, rows.files
        return cached_scan(purpose, rows.files[0], info, partial(_measure, rows, column))["lengths"]

    def __repr__(self) -> str:
        others = " and others" * (len(self.files) > 1)
        return f"<Table of {len(self)} rows with {self.columns} in {redacted(str(self.root))}{others}>"


def _wanted(columns: Iterable[str] | None, image: str | None) -> list[str] | None:
    """The columns to read. They include the image's, whether or not it is listed."""
    if not isinstance(image, str | None):
        raise TypeError(f"image is the name of one column, but got {image!r}")
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) else list(columns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns is a list of names, but got {columns!r}")
    if image is not None and image not in names:
        names.insert(0, image)
    if not names:
        raise ValueError("columns is empty: name at least one, or pass None for all")
    return names


def _images_in(rows: TableRows, column: str) -> TableImages:
    if column not in rows.kinds:
        raise ValueError(
            f"there is no column {column!r} in {rows.files[0]}: its columns are {list(rows.kinds)}"
        )
    kind = rows.kinds[column]
    if kind not in ("bytes", "text", "any") and not (
        isinstance(kind, dict) and kind.keys() & {"bytes", "path"}
    ):
        raise ValueError(
            f"the column {column!r} of {rows.files[0]} holds {kind}, but image= needs one encoded image or "
            "one path in each row. Without image=, the transform gets the whole row"
        )
    return TableImages(rows, column)


def _measure(rows: TableRows, column: str) -> Arrays:
    blocks = range(len(rows.block_bounds) - 1)
    return {"lengths": np.concatenate([np.array(rows.lengths(column, each), np.int64) for each in blocks])}
