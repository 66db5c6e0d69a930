import os
import re
import runpy
from pathlib import Path

import numpy as np
import torch
from cluster import run_script

from feedline.sources import Packed
from feedline.sources.text.megatron import write_index

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_language_model.py"


def test_the_example_learns_and_goes_on_with_another_number_of_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/sys/class/net/lo") else "lo0")
    for first, name in ((1, "a"), (11, "b")):
        lengths = np.random.default_rng(first).integers(2, 10, 40)
        np.concatenate([first + np.arange(each) for each in lengths]).astype("<u2").tofile(
            tmp_path / f"{name}.bin"
        )
        with open(tmp_path / f"{name}.idx", "wb") as index:
            write_index(index, np.dtype("<u2"), [lengths])
    source = f"""
        import runpy

        main = runpy.run_path({str(EXAMPLE)!r})["main"]
        shared = "a b --weights 2 1 --vocabulary 20 --length 16 --batch-size 6 --steps 8 --workers 0"
        # The last run finds the training finished, and takes no step.
        for flags in ("--ranks 1 --checkpoint unbroken", "--ranks 2 --stop-after 3", "--ranks 3", ""):
            main(f"{{shared}} {{flags}}".split())
    """
    steps = np.array(re.findall(r"step (\d+): loss (\S+) on (\d+)", run_script(tmp_path, source)), float)
    unbroken, resumed = steps.reshape(2, 8, 3)
    np.testing.assert_allclose(resumed, unbroken, atol=2e-4)
    assert unbroken[-1, 1] < unbroken[0, 1] / 2


def test_the_examples_model_sees_one_document_at_a_time():
    model = runpy.run_path(str(EXAMPLE))["TinyModel"](vocabulary=9, length=8)
    packed, alone = (
        model(**torch.utils.data.default_collate([sample]))[0]
        for sample in (Packed([[1, 2, 3], [4, 5, 6, 7]], 8)[0], Packed([[4, 5, 6, 7, 8]], 5)[0])
    )
    torch.testing.assert_close(packed[3:7], alone[:4])
