"""Measures the CPU time that the GPU path takes on the host, on a machine with or without a GPU.

The loader is the real one, with real workers. The driver is the tests' stand-in, which is told to run no
kernels and to copy nothing. So the figures leave out the time spent inside NVIDIA's driver.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
from harness import MEAN, STD, WORKERS, linked_folder, parser
from torchvision import datasets, transforms

from feedline.torch import DataLoader

sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
import stand_in_gpu

BATCH_SIZE = 256


def epoch_costs(loader: Iterable[Any]) -> tuple[float, float]:
    """Microseconds an image in all processes, and milliseconds a batch in all of the trainer's threads."""

    def others_s() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))

    others, own, images = others_s(), time.process_time(), 0
    for _, labels in loader:
        images += len(labels)
    own = time.process_time() - own
    return (others_s() - others + own) * 1e6 / images, own * 1e3 * BATCH_SIZE / images


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("folder", type=Path, help="Photographs, one class a subfolder.")
    options = arguments.parse_args()
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    recipe = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    rows = {"GPU path": ("cuda", 200), "CPU workers, delivered to the GPU": ("cpu", 20)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STAND_IN_FOLDER"] = scratch
        stand_in_gpu.install(setattr)
        print("| Loader | All processes, µs an image | range | Trainer, ms a batch | range |")
        print("|---|--:|--:|--:|--:|")
        for name, (worker_device, batches) in rows.items():
            with (
                linked_folder(options.folder, 20 * BATCH_SIZE, exact=True) as folder,
                DataLoader(
                    dataset := datasets.ImageFolder(folder, recipe),
                    BATCH_SIZE,
                    sampler=[row % len(dataset) for row in range(batches * BATCH_SIZE)],
                    num_workers=WORKERS,
                    persistent_workers=True,
                    worker_device=worker_device,
                    device="cuda",
                ) as loader,
            ):
                stand_in_gpu.cuda.is_idle = False
                loader.explain()  # The self-check needs the kernels to run.
                stand_in_gpu.cuda.is_idle = True
                laps = [epoch_costs(loader) for _ in range(options.rounds + 1)][1:]
                if worker_device == "cuda" and not loader.stats()["gpu_decoded"]:
                    raise SystemExit("the GPU path took none of these files")
            cells = [
                f"{statistics.median(costs):.3g} | {min(costs):.3g} to {max(costs):.3g}"
                for costs in zip(*laps, strict=True)
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
