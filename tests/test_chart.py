"""The README's chart, and the script that draws it."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parent.parent
PAGE = """# Benchmarks

## At a glance

Made-up figures.

| Workload | Peer | Times the peer's rate |
|---|---|--:|
| [Cats & dogs](#later) | `a_peer` <old> | 12 |
| Mice | **Another** | 0.80 |

## Later

| Workload | Peer | Times the peer's rate |
|---|---|--:|
| Not drawn | None | 3 |
"""


@pytest.fixture
def chart(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.workloads.chart")


def test_each_row_is_a_bar_on_the_scale_of_the_mark_at_one(chart):
    picture = ElementTree.fromstring(chart.svg(chart.read_rows(PAGE)))
    bars, mark = picture.findall("{*}rect"), picture.find("{*}line")
    one = float(mark.get("x1")) - float(bars[0].get("x"))
    assert [float(bar.get("width")) / one for bar in bars] == pytest.approx([12, 0.8], rel=0.01)
    assert bars[0].get("fill") != bars[1].get("fill")
    assert picture.findtext("{*}desc") == "Cats & dogs: 12 times a_peer <old>; Mice: 0.80 times Another"


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("At a glance", "Summary", "no table"),
        ("| Peer |", "| Rival |", "no table"),
        ("0.80", "0.8 to 0.9", "Mice"),
        ("Mice", "Mice " * 20, "no room"),
    ],
)
def test_a_table_that_cannot_be_drawn_is_refused(chart, right, wrong, complaint):
    with pytest.raises(SystemExit, match=complaint):
        chart.svg(chart.read_rows(PAGE.replace(right, wrong)))


def test_the_readmes_chart_shows_the_manuals_table(chart):
    page, drawn = ((chart.DOCS / name).read_text("utf-8") for name in ("benchmarks.md", "speed.svg"))
    assert chart.svg(chart.read_rows(page)) == drawn, "run: python -m benchmarks.workloads.chart"
