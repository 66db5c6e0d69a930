import io
import itertools
import re
import runpy
import sys
from pathlib import Path

import torch
from PIL import Image
from stored_images import tar_bytes

EXAMPLE = Path(__file__).parent.parent / "examples" / "train_captions.py"


def test_the_example_learns_to_match_captions_in_fused_buckets(tmp_path, monkeypatch, capsys):
    files, sizes = [], [(40, 40), (64, 32), (30, 90)]
    for number, (colour, size) in enumerate(itertools.product(["red", "green", "blue", "white"], sizes)):
        Image.new("RGB", size, colour).save(file := io.BytesIO(), "JPEG")
        files += [(f"{number}.jpg", file.getvalue()), (f"{number}.txt", f"A {colour} wall.".encode())]
    (tmp_path / "a.tar").write_bytes(tar_bytes(files))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--size=32", "--epochs=6", "--workers=0"])
    with torch.random.fork_rng([]):
        runpy.run_path(str(EXAMPLE))
    shown = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+) in 3 buckets", shown)]
    assert "fused: collation" in shown
    assert losses[-1] < losses[0] / 2
