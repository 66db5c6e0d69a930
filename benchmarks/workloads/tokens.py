"""Packed tokens beside LitData on its own format, and the padding that whole documents cost.

python -m benchmarks.workloads.tokens gsm8k-train.jsonl [--tokenizer NAME]
"""

from __future__ import annotations

import importlib.util
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import WORKERS, parser, race

from feedline.sources import Packed, Tokens
from feedline.sources.text.megatron import write_index
from feedline.sources.text.tokenizer import DocumentEncoder
from feedline.torch import DataLoader

LENGTH = 2048


class EveryField:
    """A loader's tokens for the harness to read. The positions, which only Feedline gives, are read here."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if isinstance(batch, dict):
                batch["position_ids"].numpy().sum()
                batch = batch["input_ids"]
            yield batch.numpy()


def stored(prefix: Path, tokens: np.ndarray, lengths: np.ndarray, copies: int) -> Tokens:
    with open(f"{prefix}.bin", "wb") as data, open(f"{prefix}.idx", "wb") as index:
        data.writelines([tokens.data] * copies)
        write_index(index, tokens.dtype, [lengths] * copies)
    return Tokens(prefix)


def litdata_loader(folder: Path, packed: Packed, tokens_file: str, dtype: Any, batch_size: int) -> Any:
    """The same sequences in LitData's chunks of 64 MB, but for the last, as LitData does not pad."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    tokens, item = np.memmap(tokens_file, dtype, "r"), 1024 * LENGTH
    folder.mkdir()
    cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, start in enumerate(range(0, len(tokens), item)):
        cache[number] = np.array(tokens[start : start + item])
    cache.done()
    cache.merge()

    in_order = StreamingDataset(str(folder), item_loader=TokensLoader(LENGTH))
    assert len(in_order) == len(tokens) // LENGTH
    ours = (row for batch in DataLoader(packed, 256) for row in batch["input_ids"].numpy())
    assert all(np.array_equal(*pair) for pair in zip(in_order, ours, strict=False)), "the tokens differ"
    shuffled = StreamingDataset(str(folder), item_loader=TokensLoader(LENGTH), shuffle=True)
    return StreamingDataLoader(shuffled, batch_size=batch_size, num_workers=WORKERS)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("rows", type=Path, help="JSON Lines; a row's values are joined into a document")
    arguments.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments.add_argument("--tokens", type=float, default=1e8, help="in an epoch; the rows are repeated")
    arguments.add_argument("--batch-size", type=int, default=32)
    options = arguments.parse_args()
    with options.rows.open(encoding="utf-8") as lines:
        texts = ["\n".join(json.loads(line).values()) for line in lines]
    tokens, lengths = DocumentEncoder(options.tokenizer, eos=True, special_tokens=True).encode(texts)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        once = stored(folder / "once", tokens, lengths, 1)
        repeated = stored(folder / "repeated", tokens, lengths, max(round(options.tokens / len(tokens)), 1))
        print(f"| Documents | Sequences of {LENGTH:,}, split=False | Padding | CPU s to plan |")
        print("|--:|--:|--:|--:|")
        for documents in (once, repeated):
            began = time.process_time()
            whole = Packed(documents, LENGTH, split=False)
            planned_s = time.process_time() - began
            print(f"| {len(documents):,} | {len(whole):,} | {whole.padding:.2%} | {planned_s:.3f} |")

        packed, batch_size = Packed(repeated, LENGTH), options.batch_size
        settings = {"batch_size": batch_size, "shuffle": True, "num_workers": WORKERS, "seed": 0}
        loaders = {"Feedline": DataLoader(packed, **settings)}
        if importlib.util.find_spec("litdata"):
            loaders["LitData"] = litdata_loader(
                folder / "litdata", packed, repeated.files[0], tokens.dtype, batch_size
            )
        else:
            print("LitData is not installed, so it is left out.")
        loaders["Feedline, split=False"] = DataLoader(whole, **settings)
        title = f"Shuffled sequences of {LENGTH:,} tokens, in batches of {batch_size}"
        race(title, {name: EveryField(loader) for name, loader in loaders.items()}, options.rounds)


if __name__ == "__main__":
    main()
