"""Tells from their names which of a list's columns hold the paths, the labels and the spans of time."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from .folder_scan import FileKind

Columns = tuple[str | None, str | None]  # The path's and the label's column names, if the user gave them.
Ranks = tuple[set[str], ...]  # Usual names, in groups from most to least certain. The first match is used.
# A line's number, its path, its label or labels, and its start, end and duration if the list has spans.
Entry = tuple[int, str, str | tuple[str, ...], tuple[str, ...]]
Role = Literal["label", "transcript", "nothing"]  # What a list gives with each path.

_PATH_NAMES = (
    {"path", "filepath", "imagepath", "imgpath"},
    {"file", "filename", "fname", "image", "imagefile", "imagename", "imagefilename", "img", "imgname"},
    {"url", "imageurl", "uri", "imageid", "id", "name"},
)
_PATH_ENDINGS = ("path", "filepath"), ("", "file", "filename", "name"), ("url", "id")
_LABEL_NAMES = (
    {"label", "labels"},
    {"class", "target", "category"}
    | {noun + kind for noun in ("class", "label", "category") for kind in ("id", "idx", "index", "name")},
)
_TRANSCRIPT_NAMES = (
    {"transcript", "transcription"},
    {"text", "sentence"},
    {"caption", "normalizedtext", "wrd"},
)
_UNITS = [time + unit for time in ("", "time", "timestamp") for unit in ("", "s", "sec", "secs", "seconds")]
_SPAN_NAMES = tuple(
    {word + unit for word in words for unit in _UNITS} | {f"time{word}" for word in words}
    for words in (("start", "begin", "onset", "offset"), ("end", "stop"), ("duration",))
)
_OTHER_UNIT = re.compile(r"(start|begin|offset)(ms|msec|millis\w*|frames?|samples?)|framestart")
_LIKE_A_START = re.compile(r"start|begin|onset|^from|from$")
_LIKE_AN_END = re.compile(r"^(end|stop|dur|len)|(end|stop|duration|length|frames|samples)$|^to$")
# A column called `y` may be a coordinate or a year, so it is the label only if no other column could be.
_NEVER_LABELS = {"", "unnamed0", "index", "split", "fold"}.union(*_PATH_NAMES)
_PUNCTUATION = re.compile(r"[\W_]")


class Positions(NamedTuple):
    """The columns that are read. With no label, `label` is the path's column."""

    path: int
    label: int
    role: Role = "label"
    span: tuple[int | None, ...] = ()  # Those of the start, the end and the duration, if there are spans.


def usual_names(kind: FileKind) -> tuple[Ranks, Ranks]:
    """The usual names of the path's column, and of the label's."""
    own = ({word + ending for word in kind.column_words for ending in each} for each in _PATH_ENDINGS)
    paths = tuple(rank for pair in zip(own, _PATH_NAMES, strict=True) for rank in pair)
    return paths, (_LABEL_NAMES[0], *_TRANSCRIPT_NAMES * kind.has_transcripts, _LABEL_NAMES[1])


def find_columns(name: str, header: list[str], columns: Columns, kind: FileKind) -> Positions | None:
    """The columns to read, or None if this row is not a header."""
    path_names, label_names = (
        names if given is None else ({normalised(given)},)
        for given, names in zip(columns, usual_names(kind), strict=True)
    )
    paths, labels = columns_named(header, path_names), columns_named(header, label_names)
    others = {normalised(cell) for at, cell in enumerate(header) if at not in paths} - _NEVER_LABELS
    others = others.difference(*_SPAN_NAMES * kind.has_spans)
    if not labels and columns[1] is None and others == {"y"}:
        labels = columns_named(header, [others])
    if not paths or not (labels or not (kind.needs_labels or columns[1] or others)):
        return None
    for found, keyword in ((paths, "path_column"), (labels, "label_column")):
        if len(found) > 1:
            raise ValueError(f"{name}: choose among {[header[at] for at in found]} with {keyword}=")
    span = _span_columns(name, header) if kind.has_spans else ()
    if not labels:
        return Positions(paths[0], paths[0], "nothing", span)
    is_text = kind.has_transcripts and columns_named([header[labels[0]]], _TRANSCRIPT_NAMES)
    return Positions(paths[0], labels[0], "transcript" if is_text else "label", span)


def no_such_columns(name: str, first_row: list[str], columns: Columns, kind: FileKind) -> ValueError:
    keywords = "label_column=" + " or text_column=" * kind.has_transcripts
    return ValueError(
        f"{name} needs a column named like {columns[0] or 'path'!r} and one like {columns[1] or 'label'!r}, "
        f"but its first row is {str(first_row)[:300]}. Name them with path_column= and {keywords}, and see "
        "that the header is the first line"
    )


def columns_named(header: list[str], ranks: Iterable[set[str]]) -> list[int]:
    matches = ([at for at, cell in enumerate(header) if normalised(cell) in names] for names in ranks)
    return next(filter(None, matches), [])


def normalised(name: str) -> str:
    return _PUNCTUATION.sub("", name.casefold())


def _span_columns(name: str, header: list[str]) -> tuple[int | None, ...]:
    """A duration alone makes no span, as it is the whole file's, and is often rounded."""
    words = list(map(normalised, header))
    if any(word.startswith("onset") for word in words):  # An offset is then an end, as in DCASE.
        words = [word.replace("offset", "end") for word in words]
    found = [columns_named(words, [names]) for names in _SPAN_NAMES]
    if not (found[0] or found[1]):
        if odd := next((cell for cell in header if _seems_to_begin_a_span(cell, header)), None):
            raise ValueError(
                f"{name}: the column {odd!r} seems to begin a span, but not in seconds or not by a usual "
                "name: give the seconds in columns called start and end, or remove it to read whole files"
            )
        return ()
    if not (found[0] and (found[1] or found[2])):
        missing = _LIKE_AN_END if found[0] else _LIKE_A_START
        if odd := next((cell for cell in header if missing.search(normalised(cell))), None):
            raise ValueError(
                f"{name}: the column {odd!r} seems to give the other end of a span, but not in seconds or "
                "not by a usual name: give the seconds in columns called start and end, or remove it"
            )
    if several := next((each for each in found if len(each) > 1), None):
        raise ValueError(f"{name}: {[header[at] for at in several]} mean the same: rename all but one")
    return tuple(each[0] if each else None for each in found)


def _seems_to_begin_a_span(cell: str, header: list[str]) -> bool:
    """Whether it names another unit, or is one of a pair such as `clip_start` and `clip_end`."""
    own = normalised(cell)
    partners = {_LIKE_A_START.sub(end, own) for end in ("end", "stop", "offset", "to", "until")} - {own}
    return bool(_OTHER_UNIT.fullmatch(own) or columns_named(header, [partners]))
