"""Lists of files and their labels: MXNet's `.lst`, Caffe's `.txt`, JSON Lines, and tables."""

from __future__ import annotations

import io
import json
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .folder_scan import IMAGES, FileKind
from .labels import Labelled, labels_from_text, vectors_as_array
from .list_columns import Columns, Entry, Role, find_columns, no_such_columns
from .list_tables import DELIMITERS, table_entries

_TIME = re.compile(r"(\d+:){0,2}(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
# Three words, or five letters of Thai, Japanese or Chinese, which have no spaces.
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u9fff]{5}")


class FileList(NamedTuple):
    """A parsed list: each file's path, line number and label, and the class names."""

    paths: list[str]
    lines: NDArray[np.int64]
    labels: NDArray[Any]  # All -1 if the list has transcripts, or only paths.
    classes: list[str]
    transcripts: list[str] | None
    spans: NDArray[np.float64] | None  # Each start and end, in seconds. An end that is left open is infinite.


def read_list(
    name: str,
    suffix: str,
    data: bytes,
    classes: list[str] | None,
    columns: Columns,
    kind: FileKind = IMAGES,
    *,
    as_transcripts: bool = False,
) -> FileList:
    """Parse a list. With `as_transcripts` the label's column is text, whatever it is called or holds."""
    kind = kind._replace(has_transcripts=kind.has_transcripts and classes is None)
    entries, role = _entries(name, suffix, text_of(name, data), columns, kind)
    if role == "nothing" and classes is not None:
        entries, role = ((line, path, _folder_name(path), span) for line, path, _, span in entries), "label"
    return _collect(name, entries, "transcript" if as_transcripts else role, classes, kind)


def text_of(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise ValueError(f"{name}, line {line}: it is not UTF-8 text: save the list again as UTF-8") from None


def _folder_name(path: str) -> str:
    return PureWindowsPath(path.partition("?")[0]).parent.name  # It takes either kind of slash.


def _entries(
    name: str, suffix: str, text: str, columns: Columns, kind: FileKind
) -> tuple[Iterable[Entry], Role]:
    if suffix == ".lst":
        return _lst_entries(name, text), "label"
    if suffix in (".jsonl", ".json"):
        return _json_entries(name, text, columns, kind)
    if columns == (None, None):
        _, first = next(numbered_lines(text), (0, ""))
        # Kinetics' lists for PySlowFast and VideoMAE are Caffe's, but are called .csv.
        if (suffix == ".txt" or set(first).isdisjoint(DELIMITERS)) and _is_caffe_row(first, kind):
            return _caffe_entries(name, text, kind), "label"
    return table_entries(name, text, columns, kind)


def _collect(
    name: str, entries: Iterable[Entry], role: Role, classes: list[str] | None, kind: FileKind
) -> FileList:
    paths, lines, codes, times = [], array("q"), array("q"), array("d")
    distinct: dict[str | tuple[str, ...], int] = {}
    times_with_commas: dict[str, int] = {}
    for line, path, label, span in entries:
        if not path:
            raise ValueError(f"{name}, line {line}: the path is empty")
        paths.append(path.replace("\\", "/"))  # Windows writes backslashes.
        lines.append(line)
        codes.append(distinct.setdefault(label, len(distinct)))
        if span:
            times.extend(_span(f"{name}, line {line}", *span))
            times_with_commas |= {cell: line for cell in span if "," in cell}
    if not paths:
        raise ValueError(f"{name} lists no {kind.noun}s")
    _require_decimal_commas(name, times_with_commas)
    numbers, spans = np.array(lines, np.int64), np.array(times).reshape(-1, 2) if times else None
    if role == "label" and kind.has_transcripts and _are_sentences(distinct, len(paths)):
        role = "transcript"
    if role != "label":
        texts = list(map(str, distinct))
        transcripts = [texts[code] for code in codes] if role == "transcript" else None
        return FileList(paths, numbers, np.full(len(paths), -1, np.int64), [], transcripts, spans)
    labels, names, kept = _labels(distinct, codes, classes, lambda row: f"{name}, line {lines[row]}")
    if kept is not None:
        paths, numbers = [paths[row] for row in kept.tolist()], numbers[kept]
        spans = None if spans is None else spans[kept]
    return FileList(paths, numbers, labels, names, None, spans)


def _are_sentences(distinct: Iterable[str | tuple[str, ...]], row_count: int) -> bool:
    """Whether most rows have a sentence of their own, which as a label would be a class of its own."""
    count = sum(isinstance(text, str) and bool(_SENTENCE.search(text)) for text in distinct)
    return 2 * count > row_count


def _span(where: str, *cells: str) -> tuple[float, float]:
    """The start and the end in seconds, from a start, an end and a duration, of which any may be empty."""
    if odd := next((cell for cell in cells if cell and not _TIME.fullmatch(cell)), None):
        raise ValueError(f"{where}: {odd[:40]!r} is not a time: write seconds, as 83.5, or 01:23.5")
    start, end, duration = (
        sum(float(part) * 60**place for place, part in enumerate(cell.replace(",", ".").split(":")[::-1]))
        if cell
        else empty
        for cell, empty in zip(cells, (0.0, math.inf, math.inf), strict=True)
    )
    end = end if cells[1] else start + duration
    if end <= start:
        raise ValueError(f"{where}: the span ends at {end:g} s, which is not after its start at {start:g} s")
    return start, end


def _require_decimal_commas(name: str, lines_of_times: dict[str, int]) -> None:
    """A comma is a decimal point only if one of the list's times, such as 0,25, shows it to be."""
    if lines_of_times and all(map(_MAY_BE_THOUSANDS.fullmatch, lines_of_times)):
        time, line = next(iter(lines_of_times.items()))
        raise ValueError(
            f"{name}, line {line}: the time {time!r} may mean {time.replace(',', '')} or "
            f"{time.replace(',', '.')} seconds: write it in one of those ways"
        )


def _labels(
    distinct: dict[str | tuple[str, ...], int],
    codes: array[int],
    classes: list[str] | None,
    where: Callable[[int], str],
) -> Labelled:
    chosen, texts = np.array(codes, np.int64), [label for label in distinct if isinstance(label, str)]
    if len(texts) == len(distinct):
        return labels_from_text(texts, chosen, classes, where)
    vectors = []
    for label, code in distinct.items():
        try:
            vectors.append(np.array(label, np.float64, ndmin=1))
        except ValueError:
            raise ValueError(f"{where(codes.index(code))}: the labels are not all numbers") from None
    values, ends = np.concatenate(vectors), np.cumsum(list(map(len, vectors)))
    with np.errstate(over="ignore"):
        held = values.astype(np.float32)
    is_lost = ~np.isfinite(held) | ((held != values) & (np.trunc(values) == values))
    if is_lost.any():
        at = int(is_lost.argmax())
        row = codes.index(int(np.searchsorted(ends, at, "right")))
        raise ValueError(
            f"{where(row)}: the label {values[at]} is missing, or too large for a float32 vector: "
            "write a smaller number, such as -1 for a missing one"
        )
    return vectors_as_array(np.split(held, ends[:-1]))[chosen], classes or [], None


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if stripped := line.strip(" \t\n"):
            yield number, stripped


def _lst_entries(name: str, text: str) -> Iterator[Entry]:
    for number, line in numbered_lines(text):
        cells = [cell.strip(" ") for cell in line.split("\t")]
        if len(cells) < 3 or not cells[0].lstrip("-").isdigit():
            raise ValueError(
                f"{name}, line {number}: expected an index, labels and a path, with tabs between them, "
                f"but found {line[:200]!r}"
            )
        yield number, cells[-1], cells[1] if len(cells) == 3 else tuple(cells[1:-1]), ()


def _is_caffe_row(first: str, kind: FileKind) -> bool:
    cells = first.rsplit(None, 1)
    return len(cells) == 2 and kind.matches(cells[0]) and not (kind.has_transcripts and "\t" in first)


def _caffe_entries(name: str, text: str, kind: FileKind) -> Iterator[Entry]:
    for number, line in numbered_lines(text):
        cells = line.rsplit(None, 1)
        # With a second label, or one that has a space in it, the path would end in a part of the label.
        if len(cells) != 2 or (not kind.matches(cells[0]) and any(map(kind.matches, line.split()))):
            raise ValueError(
                f"{name}, line {number}: expected a path, a space and one label, but found {line!r}"
            )
        yield number, cells[0], cells[1], ()


def _json_entries(name: str, text: str, columns: Columns, kind: FileKind) -> tuple[Iterable[Entry], Role]:
    """The lines are parsed twice, as any may add a key, and holding them all would take far more memory."""
    keys = list({key: None for _, row in _json_rows(name, text) for key in row})
    if not keys:
        return [], "nothing"
    found = find_columns(name, keys, columns, kind)
    if found is None:
        raise no_such_columns(name, keys, columns, kind)

    def entries() -> Iterator[Entry]:
        for number, row in _json_rows(name, text):
            for key in (keys[found.path], keys[found.label]):
                if row.get(key) is None:
                    raise ValueError(f"{name}, line {number}: it has no value for {key!r}")
                if isinstance(row[key], list):
                    raise ValueError(f"{name}, line {number}: its {key!r} is a list: give each value a line")
            times = tuple("" if at is None else _as_cell(row.get(keys[at])) for at in found.span)
            yield number, _as_cell(row[keys[found.path]]), _as_cell(row[keys[found.label]]), times

    return entries(), found.role


def _json_rows(name: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in numbered_lines(text):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise ValueError(
                f"{name}, line {number}: expected JSON Lines, with one whole object on each line, "
                f"but found {line[:200]!r}"
            )
        yield number, row


def _as_cell(value: object) -> str:
    """A JSON value as a table would hold it. Hugging Face writes a file as an object with its `path`."""
    if isinstance(value, dict) and "path" in value:
        value = value["path"]
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)
