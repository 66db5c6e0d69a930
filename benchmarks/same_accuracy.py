"""A small network trained on augmented Fashion-MNIST by one script, with and without `feedline run`.

It fails if the two mean accuracies are further apart than the seeds of the plain runs are.
"""

from __future__ import annotations

import argparse
import gzip
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("recipes") / "small_network.py"
LAUNCHERS = {"python": [sys.executable], "feedline run": [sys.executable, "-m", "feedline", "run"]}


def unpack(folder: Path, root: Path) -> None:
    files = list(folder.glob("*-ubyte.gz"))
    if len(files) != 4:
        raise SystemExit(f"{folder} does not hold Fashion-MNIST's four .gz files")
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for file in files:
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))


def accuracies(command: list[str]) -> list[float]:
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    if done.returncode or "stays torch's own" in done.stderr:
        raise SystemExit(done.stderr)
    return [float(share) for share in re.findall(r"seed \d+: ([\d.]+)%", done.stdout)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the four published .gz files")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a spread needs at least two seeds")

    print("| Run by | mean accuracy, % | standard deviation | each seed | seconds |")
    print("|---|--:|--:|---|--:|", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as root:
        unpack(options.folder, Path(root))
        script = [str(SCRIPT), root, "--seeds", str(options.seeds), "--epochs", str(options.epochs)]
        for name, launcher in LAUNCHERS.items():
            began = time.perf_counter()
            results.append(each := accuracies([*launcher, *script]))
            print(
                f"| `{name}` | {statistics.mean(each):.2f} | {statistics.stdev(each):.2f} "
                f"| {', '.join(f'{share:.2f}' for share in each)} | {time.perf_counter() - began:.0f} |",
                flush=True,
            )
    plain, ours = results
    gap, spread = statistics.mean(ours) - statistics.mean(plain), max(plain) - min(plain)
    print(f"\nThe means differ by {gap:+.2f} points. The plain runs span {spread:.2f}.")
    sys.exit(abs(gap) > spread)


if __name__ == "__main__":
    main()
