"""What a table's columns hold, and how their cells become the values in a row.

A column's kind is plain JSON, so that a stored index can keep it. It is `[kind]` for lists, `{name: kind}`
for structs, or a word: "int", "float", "number" (some of each), "bool", "text", "bytes", "json" (text that is
to be parsed), "null" (nothing but nulls), "any" (values that have been parsed already), or Arrow's name for
any other type, such as "timestamp".
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ..formats.fields import AUDIO, VIDEO

Kind = Any
Decode = Callable[[Any], Any]  # It is never given None. It raises ValueError for a bad cell.

_NUMBERS = ("int", "float", "number")
_WORDS = {
    **dict.fromkeys(["string", "large_string", "string_view"], "text"),
    **dict.fromkeys(["binary", "large_binary", "binary_view", "fixed_size_binary"], "bytes"),
    **dict.fromkeys(["halffloat", "double"], "float"),
    "uint": "int",
}


class _Uneven(dict[str, Kind]):
    """The kind of a struct that lacks some of these fields in some files."""


def decoder_for(kind: Kind) -> Decode | None:
    """The function that turns a stored cell into a row's value, or None if the cell is the value.

    Every cell of every format passes through here. Images, audio and video are decoded later.
    """
    if isinstance(kind, list):
        decode = decoder_for(kind[0])
        return decode and partial(_decode_items, decode)
    if isinstance(kind, dict):
        decoders = {name: decode for name, each in kind.items() if (decode := decoder_for(each))}
        if isinstance(kind, _Uneven):
            return partial(_filled, dict.fromkeys(kind), decoders)
        return partial(decode_fields, decoders) if decoders else None
    by_word: dict[str, Decode] = {"json": parse_json, "number": _as_float}
    return by_word.get(kind)


def _as_float(number: float) -> float:
    if isinstance(number, int) and float(number) != number:
        raise ValueError(
            f"{number} is in a column that also has floats, and no float is equal to it: "
            "write all the column's values as integers or as text, or leave it out with columns=[...]"
        )
    return float(number)


def _decode_items(decode: Decode, items: list[Any]) -> list[Any]:
    return [None if item is None else decode(item) for item in items]


def decode_fields(decoders: dict[str, Decode], fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {
        name: decode(fields[name]) for name, decode in decoders.items() if fields.get(name) is not None
    }


def _filled(nulls: dict[str, None], decoders: dict[str, Decode], fields: dict[str, Any]) -> dict[str, Any]:
    return nulls | decode_fields(decoders, fields)


def parse_json(text: str | bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:
        return json.loads(text)  # It also takes a byte order mark, and the NaN that Python writes.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON in UTF-8 ({getattr(error, 'msg', error)}): {text[:60]!r}") from None


def kinds_in(fields: Any) -> dict[str, Kind]:
    """The kind of each field of an Arrow schema or struct."""
    return {field.name: _kind_of(field) for field in fields}


def holds_files(kind: Kind) -> bool:
    """Whether it is Hugging Face's struct for an encoded file."""
    return isinstance(kind, dict) and bool(kind.keys() & {"bytes", "path"})


def media_in(schema: Any) -> dict[str, str]:
    """The kind of each column of audio or video, by what `datasets` has noted or else by its name."""
    # A struct with further fields, such as a decoded `array` or a `timestamp`, is more than a file.
    structs = {name: kind for name, kind in kinds_in(schema).items() if holds_files(kind)}
    kinds = {name: name for name, kind in structs.items() if kind.keys() <= {"bytes", "path"}}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for name in kinds.keys() & features.keys():
            if "_type" in features[name]:
                kinds[name] = features[name]["_type"].lower() if features[name].get("decode", True) else ""
    return {name: kind for name, kind in kinds.items() if kind in (AUDIO, VIDEO)}


def _kind_of(field: Any) -> Kind:
    stored = field.type
    # An extension that this release of pyarrow does not know is named only in the field's metadata.
    named = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if getattr(stored, "extension_name", named) == "arrow.json":
        return "json"
    stored = getattr(stored, "storage_type", stored)
    if hasattr(stored, "index_type"):  # It is dictionary-encoded.
        stored = stored.value_type
    if hasattr(stored, "value_field"):
        return [_kind_of(stored.value_field)]
    name = re.split(r"[^a-z_]", str(stored))[0]  # It leaves out any width, unit or fields.
    return kinds_in(stored) if name == "struct" else _WORDS.get(name, name)


def common_kind(one: Kind, other: Kind) -> Kind:
    """The kind of a column that had `one` so far, and `other` in one more file. It may raise TypeError."""
    if one == other or "null" in (one, other):
        return other if one == "null" else one
    if "any" in (one, other):
        return "any"
    if one in _NUMBERS and other in _NUMBERS:
        return "number"
    if isinstance(one, list) and isinstance(other, list):
        return [common_kind(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        fields = {name: common_kind(one.get(name, "null"), other.get(name, "null")) for name in one | other}
        return _Uneven(fields) if isinstance(one, _Uneven) or one.keys() != other.keys() else fields
    raise TypeError(f"{one} and {other}")
