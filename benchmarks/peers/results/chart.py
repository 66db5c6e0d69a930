"""The results of `compare.py` as an SVG bar chart, in colours that read on white and on black alike."""

from __future__ import annotations

from html import escape
from typing import Any

from .report import Results, ranked, rate, values

WIDTH, TOP, PITCH, BAR = 760, 58, 28, 18
# A page's theme need not be the system's, so a media query could choose wrongly.
INK, OURS, _THEIRS = "#767d86", "#2a7de1", "#9aa3ad"
_LEFT, _RIGHT = 270, 70


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def picture(title: str, conditions: str, figures: str, parts: list[str], height: int) -> str:
    """The parts under two lines of heading. `figures` is what a screen reader says."""
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" fill="{INK}" font-size="14" '
        'font-family="system-ui, Segoe UI, Helvetica, Arial, sans-serif">',
        f"<title>{escape(title)}</title><desc>{escape(figures)}</desc>",
        text(8, 20, title, 'font-size="16" font-weight="700"'),
        text(8, 40, conditions, 'font-size="12"'),
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def _bar(key: str, row: dict[str, Any], top: float, scale: float) -> list[str]:
    paints = {"feedline": f'fill="{OURS}"', "floor": f'fill="none" stroke="{INK}" stroke-dasharray="4 3"'}
    paint = paints.get(key, f'fill="{_THEIRS}" fill-opacity="0.4"')
    emphasis = f'fill="{OURS}" font-weight="700"' if key == "feedline" else ""
    low, high = (_LEFT + scale * pick(values(row)) for pick in (min, max))
    title = row["title"] + (" *" if row["antialiases"] is False else "")
    return [
        text(_LEFT - 10, top + 14, title, f'text-anchor="end" {emphasis}'),
        f'<rect x="{_LEFT}" y="{top}" width="{scale * rate(row):.1f}" height="{BAR}" rx="2" {paint}/>',
        f'<path d="M{low:.1f} {top + 5}v8m0-4H{high:.1f}m0-4v8" fill="none" stroke="{INK}"/>',
        text(high + 8, top + 14, f"{rate(row):,.0f}", emphasis),
    ]


def svg(results: Results) -> str:
    rows = ranked(results)
    if not rows:
        raise SystemExit("there is nothing to chart: no loader was measured")
    scale = (WIDTH - _LEFT - _RIGHT) / max(max(values(row)) for row in rows.values())
    foot = TOP + PITCH * len(rows) + 14
    title = "Images a second, from JPEG files to training batches"
    machine = f"{results['cores']} cores of {results['processor']}"
    conditions = f"RandomResizedCrop(224), flip, normalise; no cache; {machine}"
    note = f"Median and range of {results['rounds']} rounds. * Does not antialias."
    if absent := [row["title"] for key, row in results["rows"].items() if key not in rows]:
        note += f" Not measured: {'; '.join(absent)}."
    figures = "; ".join(f"{row['title']} {rate(row):,.0f}" for row in rows.values())
    parts = []
    for place, (key, row) in enumerate(rows.items()):
        parts += _bar(key, row, TOP + PITCH * place, scale)
    return picture(title, conditions, figures, [*parts, text(8, foot, note, 'font-size="12"')], foot + 10)
