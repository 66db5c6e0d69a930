import re
from importlib import metadata
from pathlib import Path

from feedline.cli import doctor

PROJECT = (Path(__file__).parents[2] / "pyproject.toml").read_text()


def test_it_names_the_extra_that_would_bring_a_missing_library(monkeypatch, capsys):
    others = [metadata.distribution(name) for name in ("av", "soundfile")]
    monkeypatch.setattr(metadata, "distributions", lambda: others)
    doctor._describe_host()
    shown = capsys.readouterr().out
    assert re.search(rf"Extra video +av {metadata.version('av')}\n", shown)
    assert re.search(r'Extra audio +lacks soxr: .*pip install "\.\[audio\]"\n', shown)


def test_it_knows_the_libraries_of_each_extra():
    for extra, libraries in doctor._EXTRAS.items():
        assert re.findall(r'"([\w-]+)', re.search(rf"(?m)^{extra} = .*", PROJECT)[0]) == libraries
