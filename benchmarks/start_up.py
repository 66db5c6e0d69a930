"""Time to the first batch of each epoch, and workers' memory, beside torch's loader.

Each measurement has a fresh interpreter, so that it starts with no pool.
"""

from __future__ import annotations

import json
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import psutil
import torch
from imagenet import recipe
from torchvision.datasets import ImageFolder

import feedline.torch

IMAGENET_LENGTH = 1_281_167
LOADERS = {"Feedline": feedline.torch.DataLoader, "torch DataLoader": torch.utils.data.DataLoader}


class Strings(torch.utils.data.Dataset[int]):
    def __init__(self, length: int) -> None:
        self.paths = [
            f"/data/imagenet/train/n{index % 1000:08}/n{index:08}_photo.JPEG" for index in range(length)
        ]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        return len(self.paths[index])


def long_folder(root: Path, length: int = IMAGENET_LENGTH) -> ImageFolder:
    dataset = ImageFolder(root, recipe("plain"))
    few = dataset.samples
    # Each path is a string of its own, as in a real listing.
    dataset.samples = [(few[n % len(few)][0].encode().decode(), n % 1000) for n in range(length)]
    return dataset


DATASETS: dict[str, Callable[[Path], Any]] = {
    "own class, 1,000 paths": lambda root: Strings(1000),
    "own class, 1.28 million paths": lambda root: Strings(IMAGENET_LENGTH),
    "ImageFolder, 1.28 million paths": long_folder,
}


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    result = action()  # Held, so that its clean-up is not timed.
    elapsed = time.perf_counter() - began
    del result
    time.sleep(0.5)  # Let abandoned workers leave.
    return elapsed


def measure_start(loader_name: str, dataset_name: str, root: Path) -> dict[str, float]:
    dataset = DATASETS[dataset_name](root)

    def build() -> Any:
        return LOADERS[loader_name](dataset, batch_size=64, shuffle=True, num_workers=harness.WORKERS)

    def first_batch(loader: Any) -> tuple[Any, Any]:
        batches = iter(loader)
        return batches, next(batches)

    loader = build()
    return {
        "first epoch": seconds(lambda: first_batch(loader)),
        "later epoch": seconds(lambda: first_batch(loader)),
        "new loader": seconds(lambda: first_batch(build())),
        "one pickling": seconds(lambda: pickle.dumps(dataset, protocol=5)),
    }


def measure_memory(loader_name: str) -> dict[str, float]:
    """PSS in MB at the end of a shuffled epoch."""
    loader = LOADERS[loader_name](
        Strings(1_000_000),
        batch_size=1000,
        shuffle=True,
        num_workers=harness.WORKERS,
        persistent_workers=True,
    )
    harness.run_epoch(loader)
    trainer = psutil.Process()
    children = trainer.children(recursive=True)
    pss = {process: process.memory_full_info().pss / 1e6 for process in [trainer, *children]}
    workers = sum(pss[child] for child in children if not child.children())
    others = sum(pss[child] for child in children) - workers
    return {"workers": workers, "other processes": others, "trainer": pss[trainer], "all": sum(pss.values())}


def measure_apart(commands: dict[str, list[str]], rounds: int) -> dict[str, dict[str, float]]:
    """The medians of the figures that each script prints as JSON, in an interpreter of its own."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            results[name].append(json.loads(subprocess.check_output([sys.executable, *command])))
    return {
        name: {column: statistics.median(run[column] for run in runs) for column in runs[0]}
        for name, runs in results.items()
    }


def print_table(title: str, rows: dict[str, dict[str, float]], digits: int) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, figures in rows.items():
        print(f"| {name} | {' | '.join(f'{figure:.{digits}f}' for figure in figures.values())} |", flush=True)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    parser.add_argument("--loader", choices=LOADERS, help="make one measurement: of memory, unless --dataset")
    parser.add_argument("--dataset", choices=DATASETS)
    options = parser.parse_args()
    if options.dataset:
        print(json.dumps(measure_start(options.loader, options.dataset, options.folder)))
    elif options.loader:
        print(json.dumps(measure_memory(options.loader)))
    else:
        imports = (seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"])) for _ in range(3))
        print(f"Importing torch takes {statistics.median(imports):.2f} s.")
        each = {loader: [__file__, str(options.folder), "--loader", loader] for loader in LOADERS}
        starts = {
            f"{loader}; {name}": [*each[loader], "--dataset", name] for name in DATASETS for loader in each
        }
        print_table("Seconds to the first batch", measure_apart(starts, options.rounds), digits=2)
        print_table("PSS in MB, a million strings", measure_apart(each, options.rounds), digits=0)


if __name__ == "__main__":
    main()
