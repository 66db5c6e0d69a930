"""Groups a shard's members into samples, as WebDataset does, and notes where each one's fields lie."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from dataclasses import field as dataclass_field

import numpy as np

from ..storage.base import ReadAt, Storage
from ..storage.index_store import Arrays
from .folder_scan import IMAGE_EXTENSIONS
from .tar import BLOCK, MalformedTar, Member, members

_IMAGE_FIELDS = frozenset(extension[1:].encode() for extension in IMAGE_EXTENSIONS)
_HIDDEN_FOLDER = re.compile(rb"(^|/)\.(?!\.?/)")
_MAX_LABEL_BYTES = 1 << 20
_MAX_NAMES_KEPT = 32  # They serve only an error message.
_MAX_IMAGE_BYTES = 2**32 - 1 - BLOCK
_TEXT_HINT = "write labels as text or JSON, or read it with fields=[...]"
_ABSENT = Member(b"", BLOCK, -BLOCK, 0, None)  # With its header, it has the offset 0 and the size 0.


@dataclass(frozen=True)
class Fields:
    """Which members of a sample to read, by what follows the first dot of their names."""

    image: tuple[str, ...]  # In order of preference. Empty for the only one that is named like an image.
    label: str | None
    label_key: str | None  # The label's key, if its member is JSON.
    # The other fields, if samples are dicts. The keys of stored indexes hold the repr, so it leaves them out.
    others: tuple[str, ...] | None = dataclass_field(default=None, repr=False)


@dataclass(slots=True)
class _Sample:
    key: bytes
    members: dict[bytes, Member]
    label: bytes | None = None


def index_shard(storage: Storage, name: str, size: int, fields: Fields) -> Arrays:
    try:
        with storage.scan(name, size) as read_at:
            samples = _group(members(read_at, size), read_at, fields)
        images = [_image_of(sample, fields) for sample in samples]
        labels = [_label_of(sample, fields) for sample in samples]
    except MalformedTar as error:
        raise ValueError(f"cannot index {name}: {error}") from None
    codes = {text: code for code, text in enumerate(dict.fromkeys(labels))}
    names = [image.name for image in images] if fields.others is None else [each.key for each in samples]
    return _others_of(samples, fields) | {
        "offsets": np.array([image.offset - BLOCK for image in images], np.int64),
        "sizes": np.array([image.size + BLOCK for image in images], np.uint32),
        "marks": np.array([image.crc for image in images], np.uint32),  # Stored indexes use this key.
        "names": np.frombuffer(b"".join(names), np.uint8),
        "name_sizes": np.array(list(map(len, names)), np.int32),
        "label_codes": np.array([codes[label] for label in labels], np.int32),
        "label_texts": np.frombuffer(json.dumps(list(codes)).encode(), np.uint8),
    }


def _others_of(samples: list[_Sample], fields: Fields) -> Arrays:
    if fields.others is None:
        return {}
    wanted = list(map(os.fsencode, fields.others))
    found = (sample.members.get(name, _ABSENT) for sample in samples for name in wanted)
    places = np.array([(each.offset - BLOCK, each.size + BLOCK, each.crc) for each in found], np.int64)
    present = sorted(map(os.fsdecode, {name for sample in samples for name in sample.members}))
    return {
        "others": places.reshape(len(samples), len(wanted), 3),
        "field_names": np.frombuffer(json.dumps(present[:_MAX_NAMES_KEPT]).encode(), np.uint8),
    }


def _group(found: Iterable[Member], read_at: ReadAt, fields: Fields) -> list[_Sample]:
    """Group members into samples. They need not be neighbours, and are not when tar is given a folder."""
    samples: list[_Sample] = []
    latest: dict[bytes, _Sample] = {}
    files: dict[bytes, Member] = {}
    label_field = None if fields.label is None else os.fsencode(fields.label)
    for member in found:
        if member.link is not None and member.link in files:
            member = files[member.link]._replace(name=member.name)
        elif member.link is None:
            files[member.name] = member
        folder, slash, base = member.name.rpartition(b"/")
        stem, dot, field = base.partition(b".")
        if not stem or not dot or _is_metadata(member.name):
            continue
        key, field = folder + slash + stem, field.lower()
        sample = latest.get(key)
        if sample is None or field in sample.members:
            sample = latest[key] = _Sample(key, {})
            samples.append(sample)
        sample.members[field] = member
        if field == label_field and member.link is None:
            if member.size > _MAX_LABEL_BYTES:
                raise MalformedTar(f"{os.fsdecode(member.name)} is too large to be a label: use fields=[...]")
            sample.label = read_at(member.offset, member.size)
    # A shard may have been made from inside a hidden folder, such as ~/.cache.
    samples = [sample for sample in samples if not _HIDDEN_FOLDER.search(sample.key)] or samples
    return [sample for sample in samples if _holds_data(sample, fields)]


def _holds_data(sample: _Sample, fields: Fields) -> bool:
    """Whether a sample has more than stray links. Raises if a field that is wanted is a link with no data."""
    links = {field: member for field, member in sample.members.items() if member.link is not None}
    if not links:
        return True
    label_field = None if fields.label is None else os.fsencode(fields.label)
    if len(links) == len(sample.members) and label_field not in (None, *links):
        return False
    for field, member in links.items():
        if field in (label_field, *_image_fields(sample, fields), *map(os.fsencode, fields.others or ())):
            raise MalformedTar(
                f"{os.fsdecode(member.name)} is a link, and has no data of its own: "
                "write the shard with tar's --dereference"
            )
    return len(links) < len(sample.members)


def _is_metadata(name: bytes) -> bool:
    top = name.removeprefix(b"./").partition(b"/")[0]
    return top.startswith(b"__") and (top.endswith(b"__") or top == b"__MACOSX")


def _image_fields(sample: _Sample, fields: Fields) -> list[bytes]:
    if fields.image:
        return [field for field in map(os.fsencode, fields.image) if field in sample.members][:1]
    spare = [
        field for field in sample.members if not fields.others or os.fsdecode(field) not in fields.others
    ]
    found = [field for field in spare if field in _IMAGE_FIELDS]
    return found or [field for field in spare if field.rpartition(b".")[2] in _IMAGE_FIELDS]


def _image_of(sample: _Sample, fields: Fields) -> Member:
    found = _image_fields(sample, fields)
    if not found and fields.others is not None:
        return _ABSENT
    if len(found) != 1:
        fix = 'name its field with image="...", or list what else to read in fields=[...]'
        raise _refusal(sample, "several images" if found else "no image", fix)
    image = sample.members[found[0]]
    if image.size > _MAX_IMAGE_BYTES:
        raise MalformedTar(f"{os.fsdecode(image.name)} is too large to be an image")
    return image


def _label_of(sample: _Sample, fields: Fields) -> str:
    if fields.label is None:
        return "-1"
    if sample.label is None:
        fix = 'name its field with label="...", or pass None. For captions, pass fields=["txt"]'
        raise _refusal(sample, f"no {fields.label!r}", fix)
    try:
        text = sample.label.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise _refusal(sample, f"a {fields.label!r} that is not UTF-8 text", _TEXT_HINT) from None
    if fields.label_key is None:
        if "\0" in text:  # The bytes of a number would pass for a class's name.
            raise _refusal(sample, f"a binary {fields.label!r}", _TEXT_HINT)
        if text.startswith("{"):
            fix = f'name the key with label="{fields.label}:KEY", or pass fields=["{fields.label}"]'
            raise _refusal(sample, "JSON for a label", fix)
        return text
    try:
        value = json.loads(text)[fields.label_key]
    except (ValueError, LookupError, TypeError, RecursionError):
        value = None
    if not isinstance(value, int | float | str):
        raise MalformedTar(
            f"the {fields.label!r} of the sample {os.fsdecode(sample.key)!r} is not JSON with a number or a "
            f"name under {fields.label_key!r}: it begins {text[:200]!r}"
        )
    return str(int(value) if isinstance(value, bool) else value)


def _refusal(sample: _Sample, fault: str, fix: str) -> MalformedTar:
    found = list(map(os.fsdecode, sample.members))
    return MalformedTar(
        f"the sample {os.fsdecode(sample.key)!r} has {fault} among its fields, {found}: {fix}"
    )
