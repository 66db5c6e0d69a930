"""Measures one row of `gpu.py`, which runs this in a new process: `gpu_row.py ROW_AS_JSON RESULT_FILE`.

Libraries are imported by the rows that use them, after the process has been confined to its cores.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peers.processes import adopt_orphans, tree_cpu_s
from peers.recipe import SIDE

LAPS = 3


@dataclass(frozen=True)
class Row:
    """What to measure. `kind` names a method of `Workloads`, which gets `setting` as keywords."""

    kind: str
    setting: dict[str, Any]
    cores: int
    root: str
    device: str
    batch_size: int
    epoch_images: int
    lap_s: float


@dataclass
class Workloads:
    """Each public method does one batch's work at each step, without end, and yields the batch's size."""

    row: Row
    stack: ExitStack
    loaders: list[Any] = field(default_factory=list)

    def feedline(self, worker_device: str, workers: int) -> Iterator[int]:
        return self._read(self._loader(worker_device, workers))

    def torchvision(self) -> Iterator[int]:
        from peers.torchvision_jpeg import Loader

        row = self.row
        return self._read(_epochs(Loader(self._dataset(), row.batch_size, min(row.cores, 4), row.device)))

    def dali(self) -> Iterator[int]:
        import torch
        from peers.dali import pipeline

        row = self.row
        running = pipeline(row.root, row.batch_size, row.cores, on_gpu=row.device == "cuda")
        return self._read(
            (torch.from_dlpack(images.as_tensor()), None) for images, _ in iter(running.run, None)
        )

    def nvimagecodec(self, **setting: Any) -> Iterator[int]:
        from peers.nvimagecodec import batches

        row = self.row
        decoded = batches(row.root, row.batch_size, row.cores, row.device == "cuda", **setting)
        self.stack.callback(decoded.close)
        return map(len, decoded)

    def resnet(self, workers: int) -> Iterator[int]:
        """Train on the loader's batches, or with no workers on one batch that stays on the device."""
        import torch
        from torchvision.models import resnet50

        device, size, layout = self.row.device, self.row.batch_size, torch.channels_last
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
        classes = max(1000, len(os.listdir(self.row.root)))
        model = resnet50(num_classes=classes).to(device, memory_format=layout)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        if workers:
            batches = self._loader(device, workers)
        else:
            noise = torch.randn(size, 3, SIDE, SIDE, device=device).contiguous(memory_format=layout)
            batches = _epochs([(noise, torch.randint(classes, (size,), device=device))])
        for images, labels in batches:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(
                    model(images.contiguous(memory_format=layout)), labels
                )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield len(images)

    def _dataset(self) -> Any:
        """The folder's files, listed over and over. Each is read and decoded anew whenever it comes up."""
        from peers.torch_pillow import transform
        from torchvision.datasets import ImageFolder

        dataset = ImageFolder(self.row.root, transform())
        copies = -(-self.row.epoch_images // len(dataset))
        dataset.samples *= copies
        dataset.targets *= copies
        return dataset

    def _loader(self, worker_device: str, workers: int) -> Iterator[Any]:
        from feedline.torch import DataLoader

        loader = DataLoader(
            self._dataset(),
            self.row.batch_size,
            shuffle=True,
            drop_last=True,
            num_workers=workers,
            persistent_workers=True,
            worker_device=worker_device,
            device=self.row.device,
        )
        self.loaders.append(self.stack.enter_context(loader))
        return _epochs(loader)

    def _read(self, batches: Iterable[Any]) -> Iterator[int]:
        """A consumer that reads every value of every batch, and accepts only the recipe's result."""
        import torch

        torch.set_num_threads(1)  # The consumer must not take the loader's cores.
        wanted = self.row.device, torch.float32, (3, SIDE, SIDE)
        for images, _ in batches:
            if (found := (images.device.type, images.dtype, tuple(images.shape[1:]))) != wanted:
                raise RuntimeError(f"a batch's device, type and shape are {found}, and should be {wanted}")
            images.sum()
            yield len(images)


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def _wait_for_gpu() -> None:
    """Every library here uses the device's primary context, so this waits for all their streams."""
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def measure(steps: Iterator[int], lap_s: float, finish: Callable[[], None]) -> dict[str, Any]:
    """Time `LAPS` laps after one to warm up. `finish` waits for the work that the steps have only queued.

    The clock runs on between laps, so that no loader gets time to work ahead in.
    """

    def lap() -> tuple[int, int]:
        images, batches, end = 0, 0, time.perf_counter() + lap_s
        while not batches or time.perf_counter() < end:
            images += next(steps)
            batches += 1
        finish()
        return images, batches

    next(steps)  # Starts workers and compiles kernels.
    finish()
    lap()
    clock, host_s, trainer_s = [time.perf_counter()], tree_cpu_s(), time.process_time()
    laps = []
    for _ in range(LAPS):
        laps.append(lap())
        clock.append(time.perf_counter())
    trainer_s, host_s = time.process_time() - trainer_s, tree_cpu_s() - host_s
    images, batches = zip(*laps, strict=True)
    return {
        "images_per_s": sum(images) / (clock[-1] - clock[0]),
        "laps_images_per_s": [count / (clock[at + 1] - clock[at]) for at, count in enumerate(images)],
        "host_cpu_us_per_image": host_s * 1e6 / sum(images),
        "trainer_cpu_ms_per_batch": trainer_s * 1e3 / sum(batches),
    }


def main() -> None:
    faulthandler.enable()  # A crash, or the SIGABRT of the time limit, then shows where each thread was.
    row = Row(**json.loads(sys.argv[1]))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: row.cores])  # Workers and threads inherit it.
    adopt_orphans()
    with ExitStack() as stack:
        workloads = Workloads(row, stack)
        steps = getattr(workloads, row.kind)(**row.setting)
        figures = measure(steps, row.lap_s, _wait_for_gpu if row.device == "cuda" else lambda: None)
        for loader in workloads.loaders:
            figures |= {"explain": str(loader.explain()), "stats": str(loader.stats())}
        Path(sys.argv[2]).write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
