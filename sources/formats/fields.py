"""The fields of a shard's samples: how users name them, and how each is decoded by its extension."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...transforms.decode.images import decode_image
from ...transforms.decode.pillow_decode import open_image
from .folder_scan import IMAGE_EXTENSIONS

SAMPLE_KEY = "__key__"  # WebDataset's name for the path that a sample's members share.
AUDIO, VIDEO = "audio", "video"

ReadDict = Callable[[], dict[str, Any]]  # Waits for one sample's fields, or raises that sample's error.


class Encoded(NamedTuple):
    """A field of audio or video. It is decoded last, where the sample's random draws can be made."""

    read: Callable[[], bytes | memoryview]
    name: str  # For messages.


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig")


def _class(data: bytes) -> int | str:
    text = _text(data).strip()
    return int(text) if re.fullmatch(r"[+-]?[0-9]+", text) else text


def _array(data: bytes) -> Any:
    """An image's values as they are stored, such as the indices of a mask."""
    return np.array(open_image(data))


def _image(data: bytes) -> Any:
    """RGB, unless the image has one channel of over 8 bits. That is a depth map, which scaling would ruin."""
    return _array(data) if open_image(data).mode.startswith(("I", "F")) else decode_image(data)


# To decode a new kind of field, add its function here and its extensions below.
DECODERS: dict[str, Callable[[bytes], Any]] = {
    "text": _text,
    "json": json.loads,
    "class": _class,
    "image": _image,
    "array": _array,
    "bytes": bytes,
    AUDIO: bytes,
    VIDEO: bytes,
}
_KINDS = {
    **dict.fromkeys(("txt", "text", "caption", "transcript"), "text"),
    **dict.fromkeys(("json", "jsn"), "json"),
    "cls": "class",
    **{extension[1:]: "image" for extension in IMAGE_EXTENSIONS},
}


def kind_of(name: str) -> str:
    return _KINDS.get(name.rpartition(".")[2], "bytes")


def parse_name(given: str) -> tuple[str, str | None]:
    """The field that `"NAME"` or `"NAME:KEY"` stands for, and the key in its JSON."""
    name, _, json_key = given.partition(":")
    return name.strip(". ").lower(), json_key or None


class Field(NamedTuple):
    """One entry of a sample's dict."""

    key: str  # As the user wrote it.
    names: tuple[str, ...]  # What may follow the first dot of its member's name, in lower case.
    json_key: str | None
    kind: str  # One of DECODERS.

    def decode(self, data: bytes) -> Any:
        value = DECODERS[self.kind](data)
        if self.json_key is None:
            return value
        if not isinstance(value, dict) or self.json_key not in value:
            raise ValueError(f"its JSON has no key {self.json_key!r}")
        return value[self.json_key]


def alternatives(names: str) -> tuple[str, ...]:
    """The fields in `"jpg;png"`, of which a sample gives the first that it has."""
    return tuple(each.strip(". ").lower() for each in names.split(";"))


def checked_fields(
    fields: Iterable[str] | Mapping[str, str | None], media_kinds: Mapping[str, str]
) -> tuple[Field, ...]:
    """Parse the argument `fields`: a name, several, or a mapping from each to how it is decoded."""
    keys = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f'fields must be names, as in ["txt", "json"], but got {fields!r}')
    checked = []
    for key in dict.fromkeys(keys):
        name, json_key = parse_name(key)
        kind = fields[key] if isinstance(fields, Mapping) else None
        if kind is not None and kind not in DECODERS:
            raise ValueError(f"the field {key!r} can be decoded as one of {list(DECODERS)}, but not {kind!r}")
        names = alternatives(name)
        kind = kind or media_kinds.get(names[0].rpartition(".")[2]) or kind_of(names[0])
        checked.append(Field(key, names, json_key, "json" if json_key else kind))
    return tuple(checked)
