"""Time and memory to the first batch of very large orders, and the time to resume in them.

Each measurement has a fresh interpreter. The tokens are random, as only their order is timed.
"""

from __future__ import annotations

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np

import feedline
from feedline.sources import Mix, Packed, Tokens

BATCH_SIZE = 64
SEQUENCE_LENGTH = 2048
SHARES_DONE = 0.01, 0.5, 0.9999
MIX, SHUFFLE, STORED = "Mix of 3 packed sources, 1,000,000,000", "100,000,000", "100,000,000, stored"


def loader_for(case: str, folder: Path, workers: int) -> Any:
    dataset: Any = range(10**8)
    if case == MIX:
        sources = [Packed(Tokens(file, "uint16"), SEQUENCE_LENGTH) for file in sorted(folder.glob("*.bin"))]
        dataset = Mix(sources, [0.7, 0.2, 0.1], length=10**9)
    loader = feedline.DataLoader(dataset, BATCH_SIZE, shuffle=True, seed=0, num_workers=workers)
    if case == STORED:  # The order of earlier releases, which their checkpoints name.
        loader.load_state_dict(loader.state_dict() | {"order": f"shuffle({len(dataset)})"})
    return loader


def read(batch: Any) -> list[int]:
    values = batch["input_ids"] if isinstance(batch, dict) else batch
    return np.reshape(values, (BATCH_SIZE, -1)).sum(axis=1).tolist()


def measure(case: str, folder: Path, workers: int) -> list[float]:
    """Seconds to the first batch, the megabytes that it added and that there were, and seconds to resume."""
    before_mb, began = _peak_mb(), time.perf_counter()
    with loader_for(case, folder, workers) as loader:
        read(next(iter(loader)))
        figures = [time.perf_counter() - began, _peak_mb() - before_mb, _peak_mb()]
        state = loader.state_dict()
    for share in SHARES_DONE if case != STORED else ():
        position = int(state["dataset_length"] * share) // BATCH_SIZE * BATCH_SIZE
        state["progress"]["position"] = position - BATCH_SIZE
        with loader_for(case, folder, workers) as unbroken:
            unbroken.load_state_dict(state)
            next(batches := iter(unbroken))
            saved, expected = unbroken.state_dict(), read(next(batches))
        began = time.perf_counter()
        with loader_for(case, folder, workers) as resumed:
            resumed.load_state_dict(saved)
            if read(next(iter(resumed))) != expected:
                raise SystemExit(f"{case}: another batch after resuming at {position:,}")
            figures.append(time.perf_counter() - began)
    return figures


def _peak_mb() -> float:
    """Not from `getrusage`, whose peak starts at that of the parent process."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workers", type=int, default=harness.WORKERS)
    parser.add_argument("--no-stored", action="store_true", help="leave out the stored order, which is slow")
    parser.add_argument(
        "--measure", nargs=2, metavar=("CASE", "FOLDER"), help="measure once, in this process"
    )
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], Path(arguments.measure[1]), arguments.workers)))
        return
    laps: dict[str, list[list[float]]] = {MIX: [], SHUFFLE: []} | (
        {} if arguments.no_stored else {STORED: []}
    )
    with tempfile.TemporaryDirectory() as folder:
        for number in range(3):
            tokens = np.random.default_rng(number).integers(0, 50_000, 10**7 // (number + 1), np.uint16)
            tokens.tofile(Path(folder, f"{number}.bin"))
        for _ in range(arguments.rounds):
            for case, measured in laps.items():
                command = [
                    sys.executable,
                    "-m",
                    __spec__.name,
                    f"--workers={arguments.workers}",
                    "--measure",
                    case,
                    folder,
                ]
                measured.append(json.loads(subprocess.check_output(command)))
    resumes = " | ".join(f"Resume at {100 * share:g}%, s" for share in SHARES_DONE)
    print(f"| Shuffled samples | First batch, s | MB added | MB in all | {resumes} |\n|---|{'--:|' * 6}")
    for case, measured in laps.items():
        medians = [f"{statistics.median(column):.3g}" for column in zip(*measured, strict=True)]
        print(f"| {case} | {' | '.join(medians + [''] * (6 - len(medians)))} |")


if __name__ == "__main__":
    main()
