"""Draws the README's chart from the table under "At a glance" in docs/benchmarks.md, in the table's order."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from peers.results.chart import BAR, INK, OURS, PITCH, TOP, WIDTH, picture, text

DOCS = Path(__file__).parents[2] / "docs"
_HEADING, _COLUMNS = "## At a glance", ["Workload", "Peer", "Times the peer's rate"]
_SLOWER = "#c8651b"
_LETTER = 7.6  # A generous mean width, since the font is the reader's own.
_SHORTEST_AXIS = 150


class Row(NamedTuple):
    workload: str
    peer: str
    figure: str  # As the table has it, so that the chart rounds alike.

    @property
    def ratio(self) -> float:
        return float(self.figure)

    @property
    def label_width(self) -> float:
        return 20 + _LETTER * len(f"{self.figure}x {self.peer}")


def read_rows(page: str) -> list[Row]:
    section = page.partition(f"{_HEADING}\n")[2].partition("\n#")[0]
    table = re.search(r"(?m)(?:^\|.*\n?)+", section)
    plain = re.sub(r"\]\([^)]*\)|[`*\[]", "", table[0] if table else "")  # With no links or emphasis.
    lines = [[cell.strip() for cell in line.strip("| ").split("|")] for line in plain.splitlines()]
    if len(lines) < 3 or lines[0] != _COLUMNS:
        raise SystemExit(f"there is no table with rows under {_HEADING!r} whose columns are {_COLUMNS}")
    for cells in lines[2:]:
        if len(cells) != len(_COLUMNS) or not re.fullmatch(r"\d+(\.\d+)?", cells[-1]):
            raise SystemExit(f"the row {cells} is not a workload, a peer and one number")
    return [Row(*cells) for cells in lines[2:]]


def svg(rows: list[Row]) -> str:
    left = 18 + _LETTER * max(len(row.workload) for row in rows)
    # A label never begins before the mark at 1, which would otherwise cross it.
    reaches = [max(row.ratio, 1) for row in rows]
    scale = min((WIDTH - left - row.label_width) / reach for row, reach in zip(rows, reaches, strict=True))
    if scale * max(reaches) < _SHORTEST_AXIS:
        raise SystemExit("the names leave no room for the bars: shorten the longest workload or peer")
    parts, foot = [], TOP + PITCH * len(rows)
    for top, row, reach in zip(range(TOP, foot, PITCH), rows, reaches, strict=True):
        paint, end = f'fill="{OURS if row.ratio >= 1 else _SLOWER}"', left + scale * reach + 8
        parts += [
            text(left - 10, top + 14, row.workload, 'text-anchor="end"'),
            f'<rect x="{left:.1f}" y="{top}" width="{scale * row.ratio:.1f}" height="{BAR}" rx="2" '
            f'{paint} fill-opacity="0.6"/>',
            text(end, top + 14, f"{row.figure}\N{MULTIPLICATION SIGN}", f'{paint} font-weight="700"'),
            text(end + 9 * len(row.figure) + 18, top + 14, row.peer, 'font-size="13"'),
        ]
    mark = f"{left + scale:.1f}"
    parts += [
        f'<line x1="{mark}" x2="{mark}" y1="{TOP - 6}" y2="{foot}" stroke="{INK}" stroke-width="2"/>',
        text(left + scale - 4, foot + 15, "1: level with the peer", 'font-size="12"'),
    ]
    figures = "; ".join(f"{row.workload}: {row.figure} times {row.peer}" for row in rows)
    title = "Feedline's rate, as a multiple of another loader's"
    conditions = "Each pair was measured in the same run, on the same cores. Longer is better."
    return picture(title, conditions, figures, parts, foot + 24)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, nargs="?", default=DOCS / "benchmarks.md")
    parser.add_argument("--output", type=Path, default=DOCS / "speed.svg")
    options = parser.parse_args()
    options.output.write_text(svg(read_rows(options.page.read_text("utf-8"))), "utf-8")
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
