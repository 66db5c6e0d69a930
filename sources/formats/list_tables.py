"""Finds the paths and labels in a table of delimited text. Every row is a sample, a title or a header."""

from __future__ import annotations

import csv
import io
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

from .folder_scan import FileKind
from .list_columns import (
    Columns,
    Entry,
    Positions,
    Role,
    columns_named,
    find_columns,
    no_such_columns,
    normalised,
    usual_names,
)

DELIMITERS = ",;\t|"
_SELDOM_QUOTED = "\t|"
_MAX_TITLE_ROWS = 20
_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,4}$")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')

_Row = tuple[int, list[str]]  # The number of a row's first line, and its cells.


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]  # Empty if there is none.
    width: int
    kind: FileKind
    path: int
    label: int
    role: Role
    span: tuple[int | None, ...]

    @property
    def least_cells(self) -> int:
        return max(self.path, self.label, *filter(None, self.span)) + 1


class _OpenQuote(ValueError):
    """A quotation mark has made one cell of what are probably several rows."""


def table_entries(name: str, text: str, columns: Columns, kind: FileKind) -> tuple[list[Entry], Role]:
    lines = io.StringIO(text, newline="").readlines()
    layout = _find_layout(name, lines, columns, kind)
    may_be_unquoted = kind.has_transcripts and '"' in text
    if may_be_unquoted and (layout.delimiter in _SELDOM_QUOTED or not _is_well_quoted(lines, layout)):
        entries = _unquoted_entries(name, lines, layout)
        if _are_marks_text([str(label) for _, _, label, _ in entries], layout.delimiter):
            return entries, layout.role
    try:
        return list(_entries(name, _quoted_rows(name, lines, layout), layout)), layout.role
    except _OpenQuote:
        # Tab-separated values are often written with no quoting, so a mark in a caption is just a character.
        entries = _unquoted_entries(name, lines, layout) if layout.delimiter == "\t" else []
        if not entries or any(str(label).startswith('"') for _, _, label, _ in entries):
            raise
        return entries, layout.role


def _unquoted_entries(name: str, lines: list[str], layout: _Layout) -> list[Entry]:
    """The entries if quotation marks are ordinary characters, or none if the table cannot be read so."""
    with suppress(ValueError):
        entries = list(_entries(name, _rows(name, lines, layout.delimiter, csv.QUOTE_NONE), layout))
        if not any(path.startswith('"') for _, path, _, _ in entries):
            return entries
    return []


def _are_marks_text(cells: list[str], delimiter: str) -> bool:
    """Whether the quotation marks in a column belong to its text, as they do in Common Voice's sentences.

    They do if a cell is not as a program would quote it. Between tabs or bars, they also do if some cells are
    not quoted, and another is for no reason.
    """
    marked = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED.fullmatch, marked)):
        return True
    is_needless = any(set(cell[1:-1]).isdisjoint('",') for cell in marked)
    return delimiter in _SELDOM_QUOTED and is_needless and len(marked) < sum(map(bool, cells))


def _rows(name: str, lines: list[str], delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[_Row]:
    """Yield every row. Empty ones are included, so that each row ends where the next begins."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    number = 1
    try:
        for row in reader:
            yield number, list(map(str.strip, row))
            number = reader.line_num + 1
    except csv.Error as error:
        raise _OpenQuote(f"{name}, line {number}: {error}. Is a quotation mark left open?") from None


def _quoted_rows(name: str, lines: list[str], layout: _Layout) -> Iterator[_Row]:
    """Yield every row, but raise if a stray quotation mark seems to have joined several lines into one."""

    @cache
    def labels() -> set[str]:
        rows = _rows(name, lines, layout.delimiter)
        return {cells[layout.label] for _, cells in rows if len(cells) > layout.label} - {""}

    start, held = 1, list[str]()
    for following, cells in chain(_rows(name, lines, layout.delimiter), [(len(lines) + 1, [])]):
        spans_lines = following - start > 1
        if spans_lines and not _is_one_row(lines[start - 1 : following - 1], held, layout, labels()):
            raise _OpenQuote(
                f"{name}, line {start}: a quotation mark is left open at the line's end, and joins the "
                f"lines up to {following - 1} into one row. A path or a label must be on one line. "
                'Remove the mark, or put its value in quotation marks and write it as ""'
            )
        yield start, held
        start, held = following, cells


def _is_well_quoted(lines: list[str], layout: _Layout) -> bool:
    try:
        deque(csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _is_one_row(lines: list[str], cells: list[str], layout: _Layout, labels: set[str]) -> bool:
    """Whether these lines are one row: its quotation is closed, and at most one line looks like a row."""
    if not _is_well_quoted(lines, layout):
        return False
    on_one_line = (layout.path, layout.label) if layout.role == "label" else (layout.path,)
    if any("\n" in cell or "\r" in cell for at, cell in enumerate(cells) if at in on_one_line):
        return False
    own_path = cells[layout.path] if len(cells) > layout.path else ""
    extension = _EXTENSION.search(own_path)

    def looks_like_a_row(line: str) -> bool:
        pieces = [piece.strip(' "\r\n') for piece in line.split(layout.delimiter)]
        if len(pieces) < layout.least_cells:
            return False
        path, has_label = pieces[layout.path], pieces[layout.label] in labels
        if layout.kind.matches(own_path):
            return any(map(layout.kind.matches, pieces)) or (has_label and bool(_EXTENSION.search(path)))
        if has_label or (extension and path.endswith(extension[0])):
            return True
        is_as_wide = len(pieces) >= min(layout.width, len(cells))
        return is_as_wide and len(path.split()) in (1, len(own_path.split()))

    return sum(map(looks_like_a_row, lines)) < 2


def _entries(name: str, all_rows: Iterable[_Row], layout: _Layout) -> Iterator[Entry]:
    rows = _without_titles(name, (row for row in all_rows if any(row[1])), layout)
    path_at, label_at, least_cells, usual_count = layout.path, layout.label, layout.least_cells, 0
    spill: _Row | None = None  # The longest row whose label may run on into the next cell.
    fewest_cells, is_sample = math.inf, layout.kind.matches
    for number, cells in rows:
        fits = len(cells) >= least_cells and not any(cells[layout.width :])
        if fits and not is_sample(cells[path_at]) and _is_header(cells, layout):
            continue  # Files that were joined end to end repeat the header, and sorting moves it.
        usual_count = usual_count or len(cells)
        # An extra or missing cell shifts the later ones. If the path is in place, so is a label next to it.
        if not fits or (
            len(cells) != usual_count and not (least_cells <= path_at + 2 and is_sample(cells[path_at]))
        ):
            raise ValueError(
                f"{name}, line {number}: expected {usual_count if fits else layout.width} columns"
                f"{', as in the first row' * fits}, but found {str(cells)[:200]}. "
                f"A value that holds {layout.delimiter!r} must be in quotation marks"
            )
        # An empty cell beyond the header's is harmless if every row ends so, unless a decimal comma made it.
        fewest_cells = min(fewest_cells, len(cells))
        if len(cells) > layout.width and label_at > path_at and cells[label_at + 1]:
            spill = spill if spill and len(spill[1]) >= len(cells) else (number, cells)
        if spill and (
            len(spill[1]) > fewest_cells
            or _DECIMAL_COMMA.fullmatch(layout.delimiter.join(spill[1][label_at:][:2]))
        ):
            raise ValueError(
                f"{name}, line {spill[0]}: expected {layout.width} columns, but found {str(spill[1])[:200]}. "
                f"Quote a value that holds {layout.delimiter!r}, or remove the one at the line's end"
            )
        times = tuple("" if at is None else cells[at] for at in layout.span) if layout.span else ()
        yield number, cells[path_at], cells[label_at], times


def _is_header(cells: list[str], layout: _Layout) -> bool:
    if len(cells) < layout.least_cells:
        return False
    positions = layout.path, layout.label
    if layout.header:
        return all(normalised(cells[at]) == normalised(layout.header[at]) for at in positions)
    usual = zip(positions, usual_names(layout.kind), strict=True)
    return all(columns_named([cells[at]], names) for at, names in usual)


def _without_titles(name: str, rows: Iterator[_Row], layout: _Layout) -> Iterator[_Row]:
    """Drop the title rows above the header. A row there that names a file is a sample of a sorted table."""
    above = list(takewhile(lambda row: not _is_header(row[1], layout), rows)) if layout.header else []
    below = list(rows) if any(len(cells) >= layout.least_cells for _, cells in above) else []
    samples = [cells for _, cells in below if not _is_header(cells, layout)]
    samples += [cells for _, cells in above if any(map(layout.kind.matches, cells))]
    paths = [cells[layout.path] for cells in samples if len(cells) > layout.path]
    names_files = bool(paths) and all(map(_EXTENSION.search, paths))
    for number, cells in above:
        is_filled = len(cells) >= layout.least_cells and cells[layout.path] and cells[layout.label]
        if any(map(layout.kind.matches, cells)) or (is_filled and _EXTENSION.search(cells[layout.path])):
            yield number, cells
        elif is_filled and not names_files:
            raise ValueError(
                f"{name}, line {number}: cannot tell whether {str(cells)[:200]} is a title or a sample, as "
                "it is above the header. Make the header the first line"
            )
    yield from below
    yield from rows


def _find_layout(name: str, lines: list[str], columns: Columns, kind: FileKind) -> _Layout:
    tops = {delimiter: _top_rows(name, lines, delimiter) for delimiter in DELIMITERS}
    for delimiter, rows in tops.items():
        for cells in rows:
            if found := find_columns(name, cells, columns, kind):
                return _Layout(delimiter, cells, len(cells), kind, *found)
    if kind.has_transcripts and columns == (None, None) and (layout := _ljspeech_layout(lines, kind)):
        return layout
    for delimiter, rows in tops.items() if columns == (None, None) else ():
        if rows and len(rows[0]) == 2 and kind.matches(rows[0][0]) != kind.matches(rows[0][1]):
            path = int(kind.matches(rows[0][1]))
            return _Layout(delimiter, [], 2, kind, *Positions(path, 1 - path))
    if not any(tops.values()):
        raise ValueError(f"{name} lists no {kind.noun}s")
    first = max((rows[0] for rows in tops.values() if rows), key=len)
    if not kind.needs_labels and columns == (None, None) and len(first) == 1 and kind.matches(first[0]):
        return _Layout("\t", [], 1, kind, *Positions(0, 0, "nothing"))
    raise no_such_columns(name, first, columns, kind)


def _ljspeech_layout(lines: list[str], kind: FileKind) -> _Layout | None:
    """The layout if there is no header, and each line is a file's name and one or two texts, between bars."""
    rows = [line.rstrip().split("|") for line in islice(filter(str.strip, lines), _MAX_TITLE_ROWS)]
    first = [cell.strip(' "') for cell in rows[0]] if rows else []
    if len(first) not in (2, 3) or not first[1] or not set(first[0]).isdisjoint(DELIMITERS):
        return None
    if any(map(kind.matches, first[1:] if len(first) == 3 else first)):
        return None  # A path and one more cell may be a label.
    # Of two texts, the second is the normalised one. But a far shorter cell is a speaker, or is empty.
    second, last = (sum(len(cells[at]) for cells in rows if cells[1:]) for at in (1, -1))
    text = len(first) - 1 if 2 * last >= second else 1
    return _Layout("|", [], len(first), kind, *Positions(0, text, "transcript"))


def _top_rows(name: str, lines: list[str], delimiter: str) -> list[list[str]]:
    """The first rows that are not empty, as they are split by this delimiter."""
    rows: list[list[str]] = []
    with suppress(_OpenQuote):  # The delimiter may be wrong. If not, reading the table reports the error.
        filled = (cells for _, cells in _rows(name, lines, delimiter) if any(cells))
        rows.extend(islice(filled, _MAX_TITLE_ROWS))
    return rows
