"""WebDataset's tar shards, indexed so that they can be read in any order."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ..compat.torchvision.array_steps import yielded
from .dataset import checked_row
from .description import Description, ImagesWithFields
from .dict_reader import DictReader
from .formats.fields import (
    AUDIO,
    SAMPLE_KEY,
    VIDEO,
    Field,
    ReadDict,
    alternatives,
    checked_fields,
    kind_of,
    parse_name,
)
from .formats.labels import caption_among, checked_classes, labels_from_text
from .formats.tar_index import Fields, index_shard
from .formats.tar_members import TarMembers, TarSamples
from .image_dataset import ImageTransform
from .media import MEDIA_KINDS, MediaDataset
from .paths import PathTable
from .storage.base import FileInfo, Found
from .storage.byte_source import ByteSource, Read, Rows, packed_bounds
from .storage.file_changes import watched
from .storage.index_store import Arrays, cached_scan, index_each
from .storage.locations import Location, StorageOptions, as_root, find_files
from .storage.redaction import redacted, redacting_errors

_IMAGE, _LABEL = "image", "label"  # Their keys in a dict.
_FIELDS_INDEX_VERSION = 1


class _Default(str):
    """A default that can be told from the same text when a user passes it."""


_CLS = _Default("cls")


class TarShards(MediaDataset):
    """The samples in WebDataset shards, as `(image, label)`, or with `fields` as dicts.

    Each shard is scanned once, and its index is kept for later runs. Members whose names are alike up to
    the first dot make one sample, and what follows that dot is the name of their field. The image is HWC
    uint8 RGB before the transform.

    Args:
        pattern: A file or URL, a glob or brace pattern such as `train-{000..146}.tar`, a folder, or a list.
        transform: Applied to each image, and kept as `image_transform`. If the shards have no images, it gets
            the first audio or video field, and is kept as `media_transform`.
        fields: The fields to yield beside `"image"`, such as `["txt", "json"]`. Each is text, parsed JSON, an
            image, a waveform, a clip or bytes, by its extension. `"json:KEY"` takes one value of a JSON
            object, and `"flac;mp3"` whichever a sample has. A mapping says how to decode each, as in
            `{"json": "text"}`. The shards then need no images.
        image: The image's field, or several to try in turn, as in `"jpg;png"`. By default the only image.
        label: The label's field, which holds a number or a class's name as text. `"json:KEY"` takes it from
            a JSON object. With None, every label is -1. Dicts have a `"label"` only if this is passed.
        classes: The names in label order. Samples labelled with another name are left out.
        exif_rotation: Turn each image as its EXIF data says.
        sample_rate: As for `AudioFolder`.
        frames, stride, start: As for `VideoFolder`.
        shuffle_blocks: Read a few hundred samples at a time, and have `shuffle=True` keep to a few such
            blocks at once. It saves nearly all the requests to remote shards, and gives another order.
        storage_options: For fsspec, such as credentials or an endpoint.

    Attributes:
        files: The shards, in order.
        labels: The label of each image. Also called `targets`.
    """

    _yields_labels = False  # Whether a sample that is a dict has its label.

    @redacting_errors()
    def __init__(
        self,
        pattern: Location | Iterable[Location],
        transform: ImageTransform | None = None,
        *,
        fields: Iterable[str] | Mapping[str, str | None] | None = None,
        image: str | None = None,
        label: str | None = _CLS,
        classes: Iterable[str] | None = None,
        exif_rotation: bool = False,
        sample_rate: int = 16000,
        frames: int = 16,
        stride: int = 4,
        start: str | int = "random",
        shuffle_blocks: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        names = None if classes is None else checked_classes(classes)
        others = None if fields is None else checked_fields(fields, MEDIA_KINDS)
        media = {each.key: each.kind for each in others or () if each.kind in (AUDIO, VIDEO)}
        self._choose_media(media, sample_rate, frames, stride, start)
        wanted = _wanted(image, None if others is not None and label is _CLS and not names else label, others)
        purpose = ("tar", wanted) if others is None else ("tar", wanted, wanted.others, _FIELDS_INDEX_VERSION)
        found = watched(find_files(pattern, ".tar", storage_options))

        def index(name: str, info: FileInfo) -> Arrays:
            scan = partial(index_shard, found.storage, name, info.size, wanted)
            return cached_scan(purpose, name, info, scan)

        indexes = index_each(found, index)
        members = _joined(found, indexes)
        if not len(members):
            raise ValueError(f"there are no samples in {', '.join(found.files[:3])}")
        if others is not None:
            needs_images = bool(image) or (transform is not None and not media)
            members = _with_fields(members, indexes, others, wanted, needs_images=needs_images)
            self._media_key = None if members.has_images else next(iter(media), None)
            self._yields_labels = wanted.label is not None
        texts, codes = _label_texts(indexes)
        if names is None:
            _refuse_captions(texts, codes, members, wanted)
        labels, names, kept = labels_from_text(texts, codes, names, members.name)
        del indexes
        _return_freed_memory()
        self._members = members if kept is None else members.select(kept)
        if shuffle_blocks:
            self._members = self._members.in_blocks(found.infos)
        self._integer_labels = labels.dtype == np.int64
        self.files, self.exif_rotation = found.files, exif_rotation
        super().__init__(as_root(found.storage, found.files[0]), labels, names, transform)

    @property
    def _encoded(self) -> TarMembers:
        return self._members

    def _blocks(self) -> NDArray[np.int64] | None:
        return self._members.blocks.bounds if self._members.blocks else None

    def __getitem__(self, index: SupportsIndex) -> Any:
        if not isinstance(self._members, TarSamples):
            return super().__getitem__(index)
        row = checked_row(index, len(self))
        [read], [fields] = self._members.read(np.array([row])), self._dicts(self._members)(np.array([row]))
        data, sample = bytes(read()), fields()
        if self._members.has_images:
            sample = yielded({**sample, _IMAGE: self._image_of(row, data)})
        decoder = self._decoder()
        return decoder(sample) if decoder else sample

    def _assign_transform(self, transform: ImageTransform | None) -> None:
        has_images = not isinstance(self._members, TarSamples) or self._members.has_images
        if transform is not None and not has_images and not self._media:
            raise ValueError("these shards have no image, audio or video: use dataset.transform(fn)")
        super()._assign_transform(transform)

    def _undecoded(self) -> tuple[ByteSource, Callable[[Rows], Sequence[ReadDict]]]:
        assert isinstance(self._members, TarSamples)
        return self._members, self._members.read_fields

    def _dicts(self, samples: TarSamples) -> _Dicts:
        return _Dicts(samples, self.labels if self._yields_labels else None)

    def _describe(self) -> Description:
        samples = self._members
        if not isinstance(samples, TarSamples):
            return super()._describe()
        if not samples.has_images:
            return DictReader(samples, self._dicts(samples).through, self._decoder())
        rotates, dicts = bool(self.exif_rotation), self._dicts(samples)
        return ImagesWithFields(samples, _IMAGE, dicts, self.image_transform, rotates, self._decoder())

    def _yields_array_images(self) -> bool:
        return not isinstance(self._members, TarSamples) and super()._yields_array_images()

    def __repr__(self) -> str:
        first = redacted(str(self.root))
        noun = "samples" if isinstance(self._members, TarSamples) else "images"
        return f"<TarShards of {len(self)} {noun} in {len(self.files)} shards, from {first}>"


@dataclass(frozen=True, eq=False)
class _Dicts:
    """Starts reading samples as dicts, in which None holds the image's place."""

    samples: TarSamples
    labels: NDArray[Any] | None

    def __call__(self, rows: Rows) -> list[Callable[[], dict[str, Any]]]:
        reads = zip(rows.tolist(), self.samples.read_fields(rows), strict=True)
        return [partial(self._dict_of, *each) for each in reads]

    def through(self, source: ByteSource, rows: Rows) -> list[ReadDict]:
        """The same for samples with no images. Reading from `source` is what fetches and caches them."""
        return [partial(_after, *each) for each in zip(source.read(rows), self(rows), strict=True)]

    def _dict_of(self, row: int, fields: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        image = {_IMAGE: None} if self.samples.has_images else {}
        return image | fields() | ({} if self.labels is None else {_LABEL: self.labels[row].tolist()})


def _after(fetch: Read, read: ReadDict) -> dict[str, Any]:
    fetch()
    return read()


def _return_freed_memory() -> None:
    """Have glibc release the shards' separate indexes, which together are as large as the joined one."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _wanted(image: str | None, label: str | None, others: tuple[Field, ...] | None) -> Fields:
    if not isinstance(image, str | None) or not isinstance(label, str | None):
        raise TypeError(
            f'image and label name fields, as "jpg" and "cls" do, but got {image!r} and {label!r}'
        )
    images = alternatives(image) if image else ()
    names = (
        None
        if others is None
        else tuple(sorted({name for each in others for name in each.names} - {SAMPLE_KEY}))
    )
    label_name, label_key = (None, None) if label is None else parse_name(label)
    return Fields(images, label_name, label_key, names)


def _joined(found: Found, indexes: list[Arrays]) -> TarMembers:
    offsets, sizes, crcs, names, name_sizes = (
        np.concatenate([each[key] for each in indexes])
        for key in ("offsets", "sizes", "marks", "names", "name_sizes")
    )
    bounds = packed_bounds([len(each["offsets"]) for each in indexes])
    paths = PathTable.of(names, name_sizes)
    return TarMembers(found.storage, found.files, bounds, offsets, sizes, crcs, paths)


def _with_fields(
    images: TarMembers,
    indexes: list[Arrays],
    fields: tuple[Field, ...],
    wanted: Fields,
    *,
    needs_images: bool,
) -> TarSamples:
    names, members = wanted.others or (), np.concatenate([each["others"] for each in indexes])

    def refusal(fault: str, fix: str) -> ValueError:
        found = sorted({name for each in indexes for name in json.loads(each["field_names"].tobytes())})
        return ValueError(f"no sample in {', '.join(images.files[:3])} has {fault}, only {found}: {fix}")

    held = {SAMPLE_KEY, *(name for name, sizes in zip(names, members[..., 1].T, strict=True) if sizes.any())}
    for each in fields:
        if held.isdisjoint(each.names):
            raise refusal(
                f"the field {';'.join(each.names)!r}",
                'correct fields. The image is yielded as "image" unasked',
            )
    listed_images = [at for at, name in enumerate(names) if kind_of(name) == "image"]
    is_thumbnail = any(each.kind in (AUDIO, VIDEO) for each in fields)
    if not (images.sizes.any() or wanted.image or is_thumbnail) and len(listed_images) == 1:  # The only one.
        offsets, sizes, marks = members[:, listed_images[0]].T
        images = replace(
            images, offsets=offsets, sizes=sizes.astype(np.uint32), marks=marks.astype(np.uint32)
        )
    has_images = bool(images.sizes.any())
    if needs_images and not has_images:
        raise refusal(
            "an image to transform", 'name its field with image="...", or use dataset.transform(fn)'
        )
    taken = [_IMAGE] * has_images + [_LABEL] * (wanted.label is not None)
    if clash := next((each.key for each in fields if each.key in taken), None):
        raise ValueError(
            f"the key {clash!r} is that of the sample's own {clash}: write the field as '.{clash}'"
        )
    return TarSamples(
        **vars(images), fields=fields, member_names=names, members=members, has_images=has_images
    )


def _refuse_captions(texts: list[str], codes: NDArray[np.int32], members: TarMembers, wanted: Fields) -> None:
    is_likely = kind_of((wanted.label_key or wanted.label or "").lower()) == "text"
    if caption := caption_among(texts, len(codes), is_likely=is_likely):
        where = members.name(int(np.argmax(codes == texts.index(caption))))
        field = f"{wanted.label}:{wanted.label_key}" if wanted.label_key else wanted.label
        raise ValueError(
            f"{where}: the label {caption[:200]!r} seems to be a caption, and not a class: "
            f'pass fields=["{field}"] in place of label, or classes=[...] if the labels are names'
        )


def _label_texts(indexes: list[Arrays]) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct labels of all the shards, and which of them each sample has."""
    numbers: dict[str, int] = {}
    codes = []
    for each in indexes:
        texts = json.loads(each["label_texts"].tobytes())
        renumbered = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)
        codes.append(renumbered[each["label_codes"]])
    return list(numbers), np.concatenate(codes)
