"""The parts of benchmarks/gpu.py that need no GPU. It runs in another process, as it ends its children."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from feedline.cli.sample_images import write_sample_folder

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
needs_nvimagecodec = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec")),
    reason="nvImageCodec is not installed",
)


@pytest.fixture
def photographs(tmp_path):
    write_sample_folder(tmp_path / "photographs", 2)
    return tmp_path / "photographs"


def benchmark(photographs, *flags):
    results = photographs.with_name("results.json")
    command = [sys.executable, BENCHMARKS / "gpu.py", photographs, "--device=cpu", f"--json={results}"]
    command += ["--batch-size=4", "--images=16", "--lap=0.1", "--row-limit=150", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    return done, json.loads(results.read_text())["rows"]


def evaluate(source):
    return json.loads(subprocess.check_output([sys.executable, "-c", source], cwd=BENCHMARKS))


@pytest.mark.parametrize(
    "name", ["CPU path, confined", pytest.param("nvImageCodec", marks=needs_nvimagecodec)]
)
def test_a_row_gives_a_rate_and_its_costs(photographs, name):
    done, rows = benchmark(photographs, f"--only={name}")
    (row,) = rows.values()
    assert done.returncode == 0, done.stderr
    assert min(row["laps_images_per_s"]) <= row["images_per_s"] <= max(row["laps_images_per_s"])
    assert row["host_cpu_us_per_image"] > 0 and row["trainer_cpu_ms_per_batch"] > 0


def test_rows_that_run_out_of_time_are_failures_and_do_not_stop_the_rest(photographs):
    done, rows = benchmark(photographs, "--only=ResNet", "--row-limit=0.2")
    assert [row["error"] for row in rows.values()] == ["it took over 0.2 s"] * 2
    assert done.returncode == 1


@needs_nvimagecodec
def test_files_that_nvimagecodec_does_not_decode_are_not_counted(photographs):
    for file in photographs.glob("*/*"):
        data = file.read_bytes()
        file.write_bytes(data[: data.index(b"\xff\xda") + 14].replace(b"\xff\xdb", b"\xff\xfe"))
    done, rows = benchmark(photographs, "--only=nvImageCodec")
    assert done.returncode == 1
    assert "did not decode 4 of a batch's 4 files" in done.stderr
    assert not any("images_per_s" in row for row in rows.values())


def test_targets_are_judged_against_the_peers_best_setting_and_not_without_their_rows():
    verdicts = evaluate("""
import json
from gpu import *
rates = {ON_GPU: 40_000, f"{DECODING}: a": 9_000, f"{DECODING}: b": 25_000, SYNTHETIC: 3_000, FED: 2_880}
results = {name: {"images_per_s": rate} for name, rate in (rates | {ON_CPU_CONFINED: 4_000}).items()}
print(json.dumps(judge(results | {ON_GPU_CONFINED: {"error": "it crashed"}})))
""")
    assert [(each["measured"], each["verdict"]) for each in verdicts] == [
        (40_000, "met"),
        (1.6, "missed"),
        (None, "not measured"),
        (0.96, "met"),
    ]
