"""Measures the GPU path against its targets for an H100, from JPEG files, with the ImageNet training recipe.

Each row runs in a process of its own. The exit status is 1 if a row failed or a target could not be measured.
A missed target is only reported.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_row import Row
from peers.processes import adopt_orphans, end_descendants

GENERATED_IMAGES = 200
FEW_CORES = 4

ON_GPU = "Feedline, GPU path"
ON_GPU_CONFINED = "Feedline, GPU path, confined"
ON_CPU_CONFINED = "Feedline, CPU path, confined"
SYNTHETIC = "ResNet-50, synthetic data"
FED = "ResNet-50, fed by Feedline"
DECODING = "nvImageCodec, decoding alone"

# Which is fastest depends on the GPU and the cores, so each is a row, and the best is the one to beat.
# The JPEG engine is the GPU's fixed-function decoder. Where there is none, the library does without it.
DECODER_SETTINGS: dict[str, dict[str, Any]] = {
    "whole images, default back ends": {"windows": False, "reuse": False},
    "whole images, 4 decoders, JPEG engine for 65%": {
        "windows": False,
        "decoders": 4,
        "hardware_share": 0.65,
    },
    "windows, default back ends": {},
    "windows, 2 decoders, JPEG engine for 65%": {"decoders": 2, "hardware_share": 0.65},
    "windows, 4 decoders, JPEG engine for 30%": {"decoders": 4, "hardware_share": 0.3},
    "windows, 4 decoders, Huffman on the CPU": {"decoders": 4, "hardware_share": 0},
    "windows, 4 decoders, Huffman on the GPU": {"decoders": 4, "hardware_share": 0, "gpu_huffman": True},
}
DECODER_SETTINGS_WITHOUT_GPU: dict[str, dict[str, Any]] = {
    "windows, 2 decoders, CPU back end": {"decoders": 2}
}

# What is measured, its least value, its row, and the row or rows whose best rate divides it.
TARGETS = [
    ("The GPU path, in images/s", 40_000, ON_GPU, None),
    ("The GPU path over nvImageCodec's best decoding", 2, ON_GPU, DECODING),
    (f"The GPU path over the CPU path, both on {FEW_CORES} cores", 5, ON_GPU_CONFINED, ON_CPU_CONFINED),
    ("ResNet-50 fed by Feedline over synthetic data", 0.95, FED, SYNTHETIC),
]

Results = dict[str, dict[str, Any]]


def is_installed(prefix: str) -> bool:
    names = (each.name or "" for each in importlib.metadata.distributions())
    return any(name.replace("_", "-").startswith(prefix) for name in names)


def rows(options: argparse.Namespace, root: Path) -> Iterator[tuple[str, Row]]:
    """Those that the targets need come first."""
    cores, on_gpu = len(os.sched_getaffinity(0)), options.device == "cuda"
    few, workers = min(FEW_CORES, cores), options.workers or max(1, cores // 2)

    def row(kind: str, cores: int = cores, lap_s: float = options.lap, **setting: Any) -> Row:
        return Row(kind, setting, cores, str(root), options.device, options.batch_size, options.images, lap_s)

    if on_gpu:
        yield ON_GPU, row("feedline", worker_device="cuda", workers=workers)
        yield ON_GPU_CONFINED, row("feedline", few, worker_device="cuda", workers=few)
    yield ON_CPU_CONFINED, row("feedline", few, worker_device="cpu", workers=few)
    yield SYNTHETIC, row("resnet", workers=0)
    yield FED, row("resnet", workers=min(few, workers))
    if is_installed("nvidia-nvimgcodec"):
        for name, setting in (DECODER_SETTINGS if on_gpu else DECODER_SETTINGS_WITHOUT_GPU).items():
            yield f"{DECODING}: {name}", row("nvimagecodec", lap_s=options.lap / 2, **setting)
    else:
        print("nvImageCodec is left out: install benchmarks/peers/requirements-gpu.txt.")
    if cores > few:
        yield "Feedline, CPU path", row("feedline", worker_device="cpu", workers=cores)
    yield "torchvision `decode_jpeg` and v2", row("torchvision", lap_s=options.lap / 2)
    if is_installed("nvidia-dali"):
        yield "DALI", row("dali")
    else:
        print("DALI is left out, as it is not installed.")


def run(row: Row, limit_s: float) -> dict[str, Any]:
    """The row's figures, and an `error` if its process did not end well. It may have both."""
    with tempfile.TemporaryDirectory() as temporary:
        log, result = Path(temporary, "log"), Path(temporary, "result")
        command = [sys.executable, Path(__file__).with_name("gpu_row.py"), json.dumps(asdict(row)), result]
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            error = process.wait(limit_s) and f"its process ended with status {process.returncode}"
        except subprocess.TimeoutExpired:
            error = f"it took over {limit_s:g} s"
            process.send_signal(signal.SIGABRT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        finally:
            end_descendants()
        figures = {"cores": row.cores, "setting": row.setting}
        if result.exists():
            figures |= json.loads(result.read_text())
        if error:
            print(log.read_text(errors="replace"), file=sys.stderr, flush=True)
            figures["error"] = error
        return figures


def judge(results: Results) -> list[dict[str, Any]]:
    def best(name: str) -> float:
        matching = (each for key, each in results.items() if key.partition(":")[0] == name)
        return max((each.get("images_per_s", 0) for each in matching), default=0)

    verdicts = []
    for name, least, row, baseline in TARGETS:
        rate, divisor = best(row), best(baseline) if baseline else 1
        value = rate / divisor if rate and divisor else None
        verdict = "not measured" if value is None else "met" if value >= least else "missed"
        verdicts.append({"target": name, "least": least, "measured": value, "verdict": verdict})
    return verdicts


def table_line(name: str, result: dict[str, Any]) -> str:
    cells = ["", "", "", ""]
    if "images_per_s" in result:
        laps = result["laps_images_per_s"]
        cells = [
            f"{result['images_per_s']:,.0f}",
            f"{min(laps):,.0f} to {max(laps):,.0f}",
            f"{result['host_cpu_us_per_image']:,.0f}",
            f"{result['trainer_cpu_ms_per_batch']:,.2f}",
        ]
    if "error" in result:
        name += f" (FAILED: {result['error']})"
    return f"| {name} | {result['cores']} | {' | '.join(cells)} |"


def target_line(verdict: dict[str, Any]) -> str:
    value = verdict["measured"]
    shown = "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3f}"
    return f"| {verdict['target']} | {verdict['least']:,} | {shown} | {verdict['verdict']} |"


def gpu_name() -> str:
    """Asked in another process, so that this one never holds the GPU."""
    source = "import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode())"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise SystemExit(f"nothing was measured, as there is no usable CUDA device: {cause}")
    return done.stdout.strip()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="photographs, one class a subfolder")
    parser.add_argument("--json", type=Path, help="a file for the figures, written again after each row")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--images", type=int, default=256_000, help="the least length of an epoch")
    parser.add_argument("--workers", type=int, help="for the GPU path; the default is half the cores")
    parser.add_argument("--lap", type=float, default=1.5, help="seconds; a row times three laps")
    parser.add_argument("--row-limit", type=float, default=60, help="seconds after which a row is stopped")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose names contain this")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the rows that need no GPU"
    )
    options = parser.parse_args()
    if options.folder and not any(options.folder.glob("*/*")):
        parser.error(f"{options.folder} holds no class folders with images")
    if options.images < options.batch_size:
        parser.error("--images must be at least --batch-size")
    return options


def main() -> int:
    options = parse_options()
    on_gpu = options.device == "cuda"
    source = "photographs" if options.folder else "generated images"
    title = f"{gpu_name() if on_gpu else 'No GPU'}, {source}, batches of {options.batch_size}"
    adopt_orphans()
    results: Results = {}
    with tempfile.TemporaryDirectory() as generated:
        if not options.folder:
            from feedline.cli.sample_images import write_sample_folder

            write_sample_folder(Path(generated), min(GENERATED_IMAGES, options.images))
        chosen = {
            name: row
            for name, row in rows(options, options.folder or Path(generated))
            if options.only in name
        }
        if not chosen:
            raise SystemExit(f"no row's name contains {options.only!r}")
        print(f"\n{title}\n\n| Row | Cores | images/s | Laps | Host CPU µs/image | Trainer CPU ms/batch |")
        print("|---|--:|--:|--:|--:|--:|", flush=True)
        for name, row in chosen.items():
            results[name] = run(row, options.row_limit)
            print(table_line(name, results[name]), flush=True)
            verdicts = judge(results) if on_gpu else []
            if options.json:
                report = {"title": title, "rows": results, "targets": verdicts}
                options.json.write_text(json.dumps(report, indent=1))

    if on_gpu:
        print("\n| Target on an H100 | At least | Measured | Verdict |\n|---|--:|--:|---|")
        print(*map(target_line, verdicts), sep="\n")
    else:
        print("\nThe targets are not judged without a GPU.")
    incomplete = not options.only and any(each["measured"] is None for each in verdicts)
    return int(incomplete or any("error" in each for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
