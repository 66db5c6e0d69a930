"""Does the rate grow with the pools? Each has one worker and a network namespace of its own.

Samples sleep in place of working, so that two cores can stand in for many machines. The loader is given
an address, a key and a batch size, and nothing that depends on the number of pools.
Needs Linux, iproute2, and root or user namespaces.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

BATCH_SIZE = 32
SLEEP_S = 0.005
OURS, PEER = "Feedline", "torch"


class Sleepy:
    def __init__(self, length: int, sample_bytes: int) -> None:
        self.length = length
        self.sample_bytes = sample_bytes

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        time.sleep(SLEEP_S)
        return np.full(self.sample_bytes, index % 256, np.uint8), index


class Trainer:
    """Runs on a machine of its own."""

    def prepare(self, length: int, sample_bytes: int, workers: int, service: dict[str, Any]) -> None:
        import torch

        import feedline

        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "This DataLoader will create")  # They sleep.
        dataset = Sleepy(length, sample_bytes)
        self._loaders = {
            OURS: feedline.DataLoader(dataset, BATCH_SIZE, **service),
            PEER: torch.utils.data.DataLoader(dataset, BATCH_SIZE, num_workers=workers),
        }
        for loader in self._loaders.values():
            for _ in zip(range(len(loader) // 4), loader, strict=False):  # Start-up has its own benchmark.
                pass

    def samples_per_s(self, name: str) -> float:
        import harness

        return harness.run_epoch(self._loaders[name]).samples_per_s


def own_cpu_s(processes: list[Any]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    import harness
    import scaling  # This file, by a name that the trainer's process can import.
    from cluster import Cluster
    from namespaces import Network, NoNamespacesError
    from puppet import Puppet

    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--pools", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--batches", type=int, default=50, help="in an epoch, for each pool")
    parser.add_argument("--sample-bytes", type=int, default=12_288)
    options = parser.parse_args()
    try:
        network = Network()
    except NoNamespacesError as error:
        raise SystemExit(f"cannot make network namespaces: {error}") from None

    print(f"Samples of {options.sample_bytes:,} bytes that sleep {SLEEP_S * 1000:g} ms, batch {BATCH_SIZE}\n")
    print("| Pools | samples/s | range | speed-up | torch, as many local workers | its speed-up ", end="")
    print("| CPU ms/batch: trainer | dispatcher | pool |\n|" + "--:|" * 9)
    firsts: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster, network:
        dispatcher = cluster.serve(workers=0, on=network.add_machine())
        trainer = Puppet(cluster, scaling.Trainer, on=network.add_machine())
        pools: list[Any] = []
        for wanted in sorted(options.pools):
            pools += [cluster.add_pool(on=network.add_machine()) for _ in range(wanted - len(pools))]
            batches = wanted * options.batches
            trainer.prepare(batches * BATCH_SIZE, options.sample_bytes, wanted, cluster.arguments)
            parts = [trainer.process], [dispatcher], pools
            rates: dict[str, list[float]] = {OURS: [], PEER: []}
            spent_s = np.zeros(len(parts))
            for _ in range(options.rounds):
                spent_s -= list(map(own_cpu_s, parts))
                rates[OURS].append(trainer.samples_per_s(OURS))
                spent_s += list(map(own_cpu_s, parts))
                rates[PEER].append(trainer.samples_per_s(PEER))

            cells = [str(wanted)]
            for name, measured in rates.items():
                rate = statistics.median(measured)
                spread = [f"{min(measured):,.0f} to {max(measured):,.0f}"] if name == OURS else []
                cells += [f"{rate:,.0f}", *spread, f"{rate / firsts.setdefault(name, rate):.2f}"]
            cells += [f"{part_s * 1000 / batches / options.rounds:.2f}" for part_s in spent_s]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
