"""Training scripts in the shapes that people write, each run unedited with and without `feedline run`.

A recipe is a plain torch script in recipes/. It takes `FOLDER --epochs N --workers N`, and prints
`epoch N: COUNT samples` after each epoch. The first epoch is not counted: start-up has its own benchmark.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import harness
import psutil
from harness import Lap


class Recipe(NamedTuple):
    title: str
    target: float  # How many times faster it is meant to be.
    images: int  # In an epoch.


RECIPES = {
    "preset": Recipe("A preset class around a v2 Compose, with MixUp in the collate function", 2.5, 1200),
    "timm_loader": Recipe("timm's `create_loader` with RandAugment", 2, 1000),
    "hand_written": Recipe("A hand-written dataset that opens files with Pillow", 1.8, 1200),
    "multi_crop": Recipe("Two large and six small crops, with a custom Pillow step", 2, 200),
    "segmentation": Recipe("A segmentation dataset, with masks in a v2 Compose", 1, 400),
    "tokens": Recipe("A token stream over a memmap", 1, 1),
}
LAUNCHERS = {"plain": [sys.executable], "feedline": [sys.executable, "-m", "feedline", "run"]}


def cpu_s(script: psutil.Process) -> float:
    """Of the script and of all the processes that it has started, ended ones included."""
    total = 0.0
    for process in [script, *script.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def run(launcher: list[str], name: str, folder: Path, epochs: int) -> list[Lap]:
    script = Path(__file__).with_suffix("") / f"{name}.py"
    # One more epoch is begun, so that the last that counts ends as the others do, with the script alive.
    arguments = [str(folder), "--epochs", str(epochs + 2), "--workers", str(harness.WORKERS)]
    # The consumer must not take the loaders' cores.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    laps, last = [], None
    command = [*launcher, str(script), *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as child:
        process = psutil.Process(child.pid)
        for line in child.stdout or ():
            if found := re.match(r"epoch \d+: (\d+) samples", line):
                now, samples = (time.perf_counter(), cpu_s(process)), int(found[1])
                if last:
                    laps.append(Lap(samples / (now[0] - last[0]), (now[1] - last[1]) * 1000 / samples))
                last = now
            else:
                print(line, end="", file=sys.stderr)
                if "stays torch's own" in line:
                    break
            if len(laps) == epochs:
                break
        child.send_signal(signal.SIGINT)
        child.communicate()
    if len(laps) < epochs:
        raise SystemExit(f"{' '.join(command)} did not run as it should")
    return laps


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=1)
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    parser.add_argument("--recipe", choices=RECIPES, action="append", help="by default, all")
    parser.add_argument("--epochs", type=int, default=3, help="that count, in each run of a script")
    parser.add_argument("--images", type=int, help="the least length of an epoch")
    options = parser.parse_args()

    print("| Recipe | samples/s | with `run` | lead | CPU ms/sample | with `run` | lead | target |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    for name in options.recipe or RECIPES:
        recipe = RECIPES[name]
        laps: dict[str, list[Lap]] = {way: [] for way in LAUNCHERS}
        with harness.linked_folder(options.folder, options.images or recipe.images) as root:
            for _ in range(options.rounds):
                for way, launcher in LAUNCHERS.items():
                    laps[way] += run(launcher, name, root, options.epochs)
        (rate, cost), (our_rate, our_cost) = (
            map(statistics.median, zip(*measured, strict=True)) for measured in laps.values()
        )
        print(
            f"| {recipe.title} | {rate:,.0f} | {our_rate:,.0f} | {our_rate / rate:.2f} "
            f"| {cost:.3g} | {our_cost:.3g} | {cost / our_cost:.2f} | {recipe.target} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
