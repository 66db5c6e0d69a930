import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from feedline.cli.sample_images import write_sample_folder

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    write_sample_folder(folder, 4)
    return folder


def test_the_comparison_measures_those_installed_names_the_rest_and_draws_a_chart(photographs, tmp_path):
    without_mxnet = tmp_path / "mxnet"
    without_mxnet.mkdir()
    (without_mxnet / "__init__.py").write_text("raise ModuleNotFoundError(name='mxnet')")
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    command = ["env", f"PYTHONPATH={tmp_path}", sys.executable, BENCHMARKS / "compare.py", photographs]
    command += ["--only", "feedline", "torch", "gluon", "floor", "--mxnet-python", sys.executable]
    command += ["--images", "64", "--rounds", "1", "--json", results, "--chart", chart]

    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    rows = json.loads(results.read_text())["rows"]
    assert {key: len(row["laps"]) for key, row in rows.items()} == {
        "feedline": 1,
        "torch": 1,
        "gluon": 0,
        "floor": 1,
    }
    assert "Gluon DataLoader: missing: there is no module mxnet. To add it: pip install" in printed
    picture = ElementTree.parse(chart)
    widths = [float(bar.get("width")) for bar in picture.findall("{*}rect")]
    rates = sorted((lap["images_per_s"] for row in rows.values() for lap in row["laps"]), reverse=True)
    assert np.divide(widths, widths[0]) == pytest.approx(np.divide(rates, rates[0]), abs=0.001)


SPOILERS = {
    "not contiguous float32": lambda images, labels: (images.astype(np.float16), labels),
    "no normalised pixel": lambda images, labels: (images * 255, labels),
    "not those of the folder": lambda images, labels: (images, labels // 2),
    "not shuffled": lambda images, labels: (images, np.sort(labels)),
    "crops are not random": lambda images, labels: (images[labels], labels),
    "and Pillow's are": lambda images, labels: (images[:, ::-1].copy(), labels),
}


def test_a_loader_that_yields_the_wrong_thing_gets_no_figures(photographs, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from harness import linked_folder
    from peers import checks, opencv_recipe, recipe

    def judge(images, labels):
        consumer = checks.Consumer()
        consumer.read(images, labels)
        consumer.judge(job, reference)

    with linked_folder(photographs, recipe.BATCH_SIZE) as root:
        job = recipe.Job(str(root), recipe.BATCH_SIZE, cores=1)
        reference = checks.reference_statistics(job.samples())
        batch = opencv_recipe.load_batch(*recipe.shuffled_batches(job.samples()))
        judge(*batch)
        for complaint, spoil in SPOILERS.items():
            with pytest.raises(checks.WrongOutputError, match=complaint):
                judge(*spoil(*batch))
