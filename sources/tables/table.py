"""The dataset of a table's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ...compat.torchvision.array_steps import yielded
from ..dataset import checked_row, first_step
from ..description import Description, ImagesWithFields
from ..dict_reader import DictReader
from ..formats.fields import AUDIO, VIDEO
from ..media import MediaDataset
from ..storage.base import FileInfo
from ..storage.byte_source import ByteSource, Rows, name_for
from ..storage.file_changes import watched
from ..storage.index_store import Arrays, cached_scan
from ..storage.locations import Location, StorageOptions, as_root, find_files
from ..storage.redaction import redacted, redacting_errors
from .cells import holds_files
from .folders import SUFFIXES_IN_WORDS, table_files
from .images import TableImages
from .opening import open_rows
from .reader import FLAT_KINDS, ColumnReader, RowDicts
from .rows import ReadRow, Row, TableRows

_LENGTHS_VERSION = 1


class Table(MediaDataset):
    """The rows of Parquet, Arrow or JSON Lines files, as dicts of plain Python values.

    A loader's `shuffle=True` shuffles blocks of rows, and the rows within a few blocks at a time, so that a
    machine reads each block once an epoch.

    Args:
        pattern: A file or URL, a glob or brace pattern, a folder, or a list of these. A folder may be one
            that Hugging Face's `save_to_disk` has written.
        transform: Applied to each row, or to the column that `image`, `video` or `audio` names.
        columns: The columns to read, in this order. The default is all.
        image: A column of encoded images or of their paths. Each becomes an HWC uint8 RGB array.
        audio, video: Such a column of sounds or videos. Each becomes a waveform or a clip. Hugging Face's
            Audio and Video columns are decoded unasked, unless this is False.
        sample_rate: As for `AudioFolder`.
        frames, stride, start: As for `VideoFolder`.
        exif_rotation: Turn each image as its EXIF data says.
        storage_options: For fsspec, such as credentials or an endpoint.

    Attributes:
        files: The files that have rows, in order.
        columns: The keys of each row.
        row_transform, image_transform, media_transform: The transform is under the name that fits it.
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
        audio: str | Literal[False] | None = None,
        video: str | Literal[False] | None = None,
        sample_rate: int = 16000,
        frames: int = 16,
        stride: int = 4,
        start: str | int = "random",
        exif_rotation: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        given = {"image": image, VIDEO: video, AUDIO: audio}
        named = _named(given)
        wanted = _wanted(columns, list(named))
        found = watched(find_files(pattern, SUFFIXES_IN_WORDS, storage_options, table_files))
        self._rows = open_rows(found, wanted)
        for column, kind in named.items():
            _require_files(self._rows, column, kind)
        self._images = None if image is None else TableImages(self._rows, image)
        self._named_column = next(iter(named), None)  # The transform gets it.
        noted = {
            key: kind
            for key, kind in self._rows.media.items()
            if given[kind] is not False and key not in named
        }
        media = {key: kind for key, kind in named.items() if key != image} | noted
        self._choose_media(media, sample_rate, frames, stride, start)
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
        row = checked_row(index, len(self))
        rows = np.array([row])
        if self._images is None:
            reader = self._reader()
            return reader.finished(reader.start(self._rows, rows)[0]())
        [read], [fields] = self._images.read(rows), self._dicts().of(self._images.fields, rows)
        sample = yielded({**fields(), self._images.column: self._image_of(row, bytes(read()))})
        decoder = self._decoder()
        return decoder(sample) if decoder else sample

    def __iter__(self) -> Iterator[Any]:
        if self._images is not None or self._media or type(self).__getitem__ is not Table.__getitem__:
            yield from super().__iter__()
        else:
            for row in self._rows.in_order(0, len(self)):
                yield row if self.row_transform is None else self.row_transform(row)

    def _assign_transform(self, transform: Callable[[Any], Any] | None) -> None:
        if self._images is None:
            key = self._named_column
            if key is None and _begins_with_a_step(transform):
                if not self._media:  # Such a step may hand a row on untouched, and raise nothing.
                    raise ValueError(
                        "the transform begins with a step that takes one image, waveform or clip, and not a "
                        f'row: name its column with image="...", audio= or video=, from {self.columns}'
                    )
                key = next(iter(self._media))
            self._media_key = key
        super()._assign_transform(transform)  # This also checks it.
        if self._images is None:
            self.row_transform, self.image_transform = transform if self._media_key is None else None, None

    def _yields_array_images(self) -> bool:
        return False

    def _dicts(self) -> RowDicts:
        return RowDicts(self._rows, [key for key in self._media if key in self._rows.kinds], self._media_key)

    def _undecoded(self) -> tuple[ByteSource, Callable[[Rows], Sequence[ReadRow]]]:
        return self._rows, partial(self._dicts().through, self._rows)

    def _reader(self) -> DictReader:
        return DictReader(self._rows, self._dicts().through, self._decoder(), self.row_transform)

    def _describe(self) -> Description:
        if (images := self._images) is not None:
            fields, rotates = partial(self._dicts().of, images.fields), bool(self.exif_rotation)
            return ImagesWithFields(
                images, images.column, fields, self.image_transform, rotates, self._decoder()
            )
        if (
            self._media
            or self.row_transform is not None
            or any(kind not in FLAT_KINDS for kind in self._rows.kinds.values())
        ):
            return self._reader()
        return ColumnReader(self._rows, self._dicts().through, None, table=self._rows)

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


def _named(given: dict[str, Any]) -> dict[str, str]:
    """What each column holds that the arguments `image`, `video` and `audio` name."""
    named: dict[str, str] = {}
    for kind, column in given.items():
        if isinstance(column, str):
            if named.setdefault(column, kind) != kind:
                raise ValueError(f"the column {column!r} cannot be both {named[column]} and {kind}")
        elif column is not None and (column is not False or kind == "image"):
            raise TypeError(f"{kind} is the name of one column, but got {column!r}")
    return named


def _wanted(columns: Iterable[str] | None, named: list[str]) -> list[str] | None:
    """The columns to read. They include the `named` ones, whether or not those are listed."""
    if columns is None:
        return None
    names = [columns] if isinstance(columns, str) else list(columns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns is a list of names, but got {columns!r}")
    if not names and not named:
        raise ValueError("columns is empty: name at least one, or pass None for all")
    return [name for name in named if name not in names] + names


def _require_files(rows: TableRows, column: str, argument: str) -> None:
    if column not in rows.kinds:
        raise ValueError(
            f"there is no column {column!r} in {rows.files[0]}: its columns are {list(rows.kinds)}"
        )
    kind = rows.kinds[column]
    if kind not in ("bytes", "text", "any") and not holds_files(kind):
        raise ValueError(
            f"the column {column!r} of {rows.files[0]} holds {kind}, but {argument}= needs one encoded "
            f"{argument} file or one path in each row. Without {argument}=, the transform gets the whole row"
        )


def _begins_with_a_step(transform: Any) -> bool:
    """Whether it begins with one of Feedline's or torchvision's steps, none of which is meant for a row."""
    kind = type(first_step(transform))
    library = str(kind.__module__).partition(".")[0]
    return library in (__name__.partition(".")[0], "torchvision") and kind.__name__ != "Lambda"


def _measure(rows: TableRows, column: str) -> Arrays:
    blocks = range(len(rows.block_bounds) - 1)
    return {"lengths": np.concatenate([np.array(rows.lengths(column, each), np.int64) for each in blocks])}
