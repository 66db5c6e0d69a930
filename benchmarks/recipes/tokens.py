"""Language-model pretraining: a stream of windows on a memory-mapped file of tokens.

A window's tokens count up from its number, so each epoch shows whether all came once and whole.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

CONTEXT, WINDOWS = 1024, 16_000


class TokenStream(torch.utils.data.IterableDataset):
    def __init__(self, file):
        self.tokens = np.memmap(file, np.uint16, mode="r")
        self.epoch = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        order = np.random.default_rng(self.epoch).permutation(len(self.tokens) // (CONTEXT + 1))
        for window in order[worker.id :: worker.num_workers] if worker else order:
            start = window * (CONTEXT + 1)
            tokens = torch.from_numpy(self.tokens[start : start + CONTEXT + 1].astype(np.int64))
            yield tokens[:-1], tokens[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    file = args.folder / "tokens.bin"
    np.add.outer(np.arange(WINDOWS, dtype=np.uint16), np.arange(CONTEXT + 1, dtype=np.uint16)).tofile(file)
    dataset = TokenStream(file)
    loader = torch.utils.data.DataLoader(dataset, batch_size=32, num_workers=args.workers)
    for epoch in range(args.epochs):
        dataset.epoch, seen = epoch, []
        for inputs, targets in loader:
            assert targets.sum() - inputs.sum() == inputs.numel()
            seen += inputs[:, 0].tolist()
        assert sorted(seen) == list(range(WINDOWS))
        assert seen[0] == np.random.default_rng(epoch).permutation(WINDOWS)[0]
        print(f"epoch {epoch}: {len(seen)} samples")


if __name__ == "__main__":
    main()
