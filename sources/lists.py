"""Lists of images and their labels: MXNet's `.lst`, Caffe's `.txt`, and tables with named columns."""

from __future__ import annotations

import csv
import io
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .folder_scan import IMAGE_EXTENSIONS
from .labels import labels_from_text, vectors_as_array

LIST_SUFFIXES = (".lst", ".csv", ".tsv", ".txt")

# Names that settle the matter, and then names that count only if one column has any of them.
_PATH_NAMES = (
    {"path", "filepath", "imagepath", "imgpath"},
    {"file", "filename", "fname", "image", "imagefile", "imagename", "imagefilename", "img", "imgname"},
    {"url", "imageurl", "uri", "imageid", "id", "name"},
)
_LABEL_NAMES = (
    {"label", "labels"},
    {"class", "target", "category", "y"}
    | {noun + kind for noun in ("class", "label", "category") for kind in ("id", "idx", "index", "name")},
)
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20

_Entry = tuple[int, str, str | tuple[str, ...]]  # A line's number, its path, and its label or labels.


class Listed(NamedTuple):
    paths: list[str]
    lines: NDArray[np.int64]
    labels: NDArray[Any]
    classes: list[str]


class _Layout(NamedTuple):
    delimiter: str
    skipped: int  # Rows before the first image.
    header: list[str] | None
    width: int
    path: int
    label: int


def read_list(
    name: str, suffix: str, data: bytes, classes: list[str] | None, columns: tuple[str | None, str | None]
) -> Listed:
    """`columns` names those of the path and the label, where the user has."""
    text = data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text: save it again as UTF-8")
    if suffix == ".lst":
        entries = _lst_entries(name, text)
    elif suffix == ".txt" and columns == (None, None) and _is_caffes(text):
        entries = _caffe_entries(name, text)
    else:
        entries = _table_entries(name, text, columns)
    try:
        return _collect(name, entries, classes)
    except csv.Error as error:
        raise ValueError(f"cannot read {name}: {error}. Is a quotation mark left open?") from None


def _collect(name: str, entries: Iterable[_Entry], classes: list[str] | None) -> Listed:
    paths, lines, codes = [], array("q"), array("q")
    distinct: dict[str | tuple[str, ...], int] = {}
    for line, path, label in entries:
        if not path:
            raise ValueError(f"{name}, line {line}: the path is empty")
        paths.append(path.replace("\\", "/"))  # As Windows writes them.
        lines.append(line)
        codes.append(distinct.setdefault(label, len(distinct)))
    if not paths:
        raise ValueError(f"{name} lists no images")
    numbers, chosen = np.array(lines, np.int64), np.array(codes, np.int64)

    texts = [label for label in distinct if isinstance(label, str)]
    if len(texts) == len(distinct):
        labels, names, kept = labels_from_text(
            texts, chosen, classes, lambda row: f"{name}, line {lines[row]}"
        )
        if kept is None:
            return Listed(paths, numbers, labels, names)
        return Listed([paths[row] for row in kept.tolist()], numbers[kept], labels, names)
    vectors = []
    for label, code in distinct.items():
        try:
            vectors.append(np.array(label, np.float32, ndmin=1))
        except ValueError:
            raise ValueError(
                f"{name}, line {lines[codes.index(code)]}: the labels are not all numbers"
            ) from None
    return Listed(paths, numbers, vectors_as_array(vectors)[chosen], classes or [])


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if stripped := line.strip(" \t\n"):
            yield number, stripped


def _lst_entries(name: str, text: str) -> Iterator[_Entry]:
    for number, line in _lines(text):
        cells = [cell.strip(" ") for cell in line.split("\t")]
        if len(cells) < 3 or not cells[0].lstrip("-").isdigit():
            raise ValueError(
                f"{name}, line {number}: expected an index, labels and a path, with tabs between them, "
                f"but found {line[:200]!r}"
            )
        yield number, cells[-1], cells[1] if len(cells) == 3 else tuple(cells[1:-1])


def _is_caffes(text: str) -> bool:
    _, first = next(_lines(text), (0, ""))
    cells = first.rsplit(None, 1)
    return len(cells) == 2 and _is_image(cells[0])


def _caffe_entries(name: str, text: str) -> Iterator[_Entry]:
    for number, line in _lines(text):
        cells = line.rsplit(None, 1)
        if len(cells) != 2:
            raise ValueError(
                f"{name}, line {number}: expected a path, a space and a label, but found {line!r}"
            )
        yield number, cells[0], cells[1]


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, with the number of the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _table_entries(name: str, text: str, columns: tuple[str | None, str | None]) -> Iterator[_Entry]:
    layout = _find_layout(name, text, columns)
    for number, cells in islice(_rows(text, layout.delimiter), layout.skipped, None):
        if cells == layout.header:  # Files that were joined end to end repeat it.
            continue
        if len(cells) <= max(layout.path, layout.label) or any(cells[layout.width :]):
            raise ValueError(
                f"{name}, line {number}: expected {layout.width} columns, but found {str(cells)[:200]}. "
                f"A value that holds {layout.delimiter!r} must be in quotation marks"
            )
        if "\n" in cells[layout.path] or "\n" in cells[layout.label]:
            raise ValueError(f"{name}: a quotation mark before line {number} is left open")
        yield number, cells[layout.path], cells[layout.label]


def _find_layout(name: str, text: str, columns: tuple[str | None, str | None]) -> _Layout:
    start = text[: 1 << 16]
    tops = {each: [cells for _, cells in islice(_rows(start, each), _MAX_TITLE_ROWS)] for each in _DELIMITERS}
    wanted = [_PATH_NAMES, _LABEL_NAMES]
    choices = [
        names if given is None else ({_plain(given)},) for given, names in zip(columns, wanted, strict=True)
    ]
    for delimiter, rows in tops.items():
        for place, cells in enumerate(rows):
            paths, labels = (_columns_named(cells, names) for names in choices)
            for found, keyword in ((paths, "path_column"), (labels, "label_column")):
                if paths and labels and len(found) > 1:
                    raise ValueError(f"{name}: choose among {[cells[at] for at in found]} with {keyword}=")
            if paths and labels:
                return _Layout(delimiter, place + 1, cells, len(cells), paths[0], labels[0])
    for delimiter, rows in tops.items() if columns == (None, None) else ():
        if rows and len(rows[0]) == 2 and _is_image(rows[0][0]) != _is_image(rows[0][1]):
            path = int(_is_image(rows[0][1]))
            return _Layout(delimiter, 0, None, 2, path, 1 - path)
    if not any(tops.values()):
        raise ValueError(f"{name} lists no images")
    first = max((rows[0] for rows in tops.values() if rows), key=len)
    raise ValueError(
        f"{name} has no columns named like {columns[0] or 'path'!r} and {columns[1] or 'label'!r}: "
        f"its first row is {str(first)[:300]}. Name them with path_column= and label_column="
    )


def _columns_named(header: list[str], ranks: Iterable[set[str]]) -> list[int]:
    matches = ([at for at, cell in enumerate(header) if _plain(cell) in names] for names in ranks)
    return next(filter(None, matches), [])


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_EXTENSIONS)
