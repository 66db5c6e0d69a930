"""Indexes a table's files, and settles its columns."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...system.faults import is_samples_fault
from ..storage.base import FileInfo, Found, Storage
from ..storage.blocks import require_unchanged
from ..storage.index_store import Arrays, cached_scan, index_each
from ..storage.redaction import redacted
from .arrow_files import ArrowFile, ArrowStream, GroupedFile, ParquetFile
from .arrow_rows import ArrowRows
from .cells import Kind, common_kind, kinds_in, media_in
from .json_lines import JsonRows, encoding_of, scan_lines
from .rows import TableRows

log = logging.getLogger("feedline")

_INDEX_VERSION = 3
_HEAD_BYTES = 32
_GROUPED: dict[str, tuple[bytes, type[GroupedFile]]] = {
    "parquet": (b"PAR1", ParquetFile),
    "arrow file": (b"ARROW1", ArrowFile),
    "arrow stream": (b"\xff\xff\xff\xff", ArrowStream),
}


class _Indexed(NamedTuple):
    name: str
    info: FileInfo
    form: str  # A key of `_GROUPED`, or else the encoding of JSON Lines.
    kinds: dict[str, Kind]
    media: dict[str, str]
    arrays: Arrays

    @property
    def has_rows(self) -> bool:
        return bool(self.arrays["rows"].any() if self.form in _GROUPED else len(self.arrays["offsets"]))


def open_rows(found: Found, columns: Sequence[str] | None) -> TableRows:
    """The rows of these files, with these columns or else with all that any file has."""
    files = [file for file in index_each(found, partial(_indexed, found.storage)) if file.has_rows]
    if not files:
        raise ValueError(f"there are no rows in {', '.join(found.files[:3])}")
    found = Found(found.storage, tuple(file.name for file in files), [file.info for file in files])
    names = {file.form in _GROUPED: file.name for file in files}
    if len(names) > 1:
        raise ValueError(
            f"{names[False]} is JSON Lines, and {names[True]} is not: narrow the pattern, or make a Table of "
            "each and join them"
        )
    kinds = _common_kinds(files, columns)
    if False in names:
        rows: TableRows = JsonRows(
            found, [file.arrays for file in files], [file.form for file in files], kinds
        )
    else:
        grouped = [
            _GROUPED[file.form][1](found.storage, file.name, file.info.size, file.arrays) for file in files
        ]
        rows = ArrowRows(found, grouped, [file.kinds for file in files], kinds)
    media = {column: kind for file in files for column, kind in file.media.items()}
    rows.media = {column: media[column] for column in kinds if column in media}
    return rows


def _indexed(storage: Storage, name: str, info: FileInfo) -> _Indexed:
    index = cached_scan(("table", _INDEX_VERSION), name, info, partial(_scan, storage, name, info.size))
    form, kinds, media = json.loads(index.pop("about").tobytes())
    return _Indexed(name, info, form, kinds, media, index)


def _scan(storage: Storage, name: str, size: int) -> Arrays:
    """Index a file in the format that its first bytes show, whatever its name."""
    head = storage.read_range(name, 0, _HEAD_BYTES) if size else b""
    try:
        if head.startswith(b"version https://git-lfs"):
            raise ValueError("it is only a Git LFS pointer: run `git lfs pull`")
        if not size and storage.split_suffix(name)[1].lower() in (".parquet", ".arrow"):
            raise ValueError("it is empty, so its copying or writing has failed")
        if form := next((form for form, (magic, _) in _GROUPED.items() if head.startswith(magic)), ""):
            schema, index = _GROUPED[form][1].scan(storage, name, size)
            kinds, media = kinds_in(schema), media_in(schema)
            if len(kinds) < len(schema):
                raise ValueError(f"two of its columns have one name: {schema.names}")
        else:
            form, media = encoding_of(head), {}
            kinds, index = scan_lines(storage, name, size, form)
    except (ValueError, OSError, NotImplementedError) as error:
        if getattr(error, "errno", None) or not is_samples_fault(error):
            raise
        raise ValueError(f"cannot read {name}: {error}") from None
    require_unchanged(storage, name, set())
    return {**index, "about": np.frombuffer(json.dumps([form, kinds, media]).encode(), np.uint8)}


def _common_kinds(files: Sequence[_Indexed], columns: Sequence[str] | None) -> dict[str, Kind]:
    known = dict.fromkeys(column for file in files for column in file.kinds)
    kinds = {}
    for column in known if columns is None else columns:
        holders = [file for file in files if column in file.kinds]
        if not holders:
            raise ValueError(
                f"there is no column {column!r} in {files[0].name}: its columns are {list(known)}"
            )
        kinds[column] = _common_kind(column, holders)
        if lacking := [file.name for file in files if column not in file.kinds]:
            others = f" and {len(lacking) - 1} other files" * (len(lacking) > 1)
            log.warning(
                "there is no column %r in %s%s, so it is None there", column, redacted(lacking[0]), others
            )
    if not kinds:
        raise ValueError(f"there are no columns in {files[0].name}")
    return kinds


def _common_kind(column: str, files: Sequence[_Indexed]) -> Kind:
    kind, first = "null", files[0]
    for file in files:
        first = file if kind == "null" else first
        try:
            kind = common_kind(kind, file.kinds[column])
        except TypeError:
            raise ValueError(
                f"the column {column!r} holds {kind} in {first.name}, but {file.kinds[column]} in "
                f"{file.name}: leave it out with columns=[...], or write the files alike"
            ) from None
    return kind
