"""Parquet rows and images beside Hugging Face's `datasets` under torch, and what reading by blocks saves."""

from __future__ import annotations

import contextlib
import http.server
import io
import itertools
import json
import os
import tarfile
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import WORKERS
from peers import torch_pillow
from peers.recipe import BATCH_SIZE
from torchvision import transforms

import feedline.torch
from feedline import sources
from feedline.sources.formats.recordio import RecordWriter, image_record

FILES = 4
Request = tuple[str, int, int]  # A file's name, and the first and last byte that were asked for.


class Consumed:
    """A loader whose batches are turned into the arrays that the harness reads."""

    def __init__(self, loader: Iterable[Any], read: Callable[[Any], Any]) -> None:
        self._loader, self._read = loader, read

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._loader)


def write_parquet(table: pa.Table, stem: Path, group: int, **options: Any) -> list[str]:
    names, size = [f"{stem}-{number}.parquet" for number in range(FILES)], -(-len(table) // FILES)
    for number, name in enumerate(names):
        pq.write_table(table.slice(number * size, size), name, row_group_size=group, **options)
    return names


def race_rows(
    datasets: Any, rows: list[dict[str, Any]], count: int, batch_size: int, folder: Path, rounds: int
) -> None:
    table = pa.Table.from_pylist(list(itertools.islice(itertools.cycle(rows), count)))
    files = write_parquet(table, folder / "rows", 1000)
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    shared = {"batch_size": batch_size, "num_workers": WORKERS}
    ours = feedline.torch.DataLoader(sources.Table(files), shuffle=True, seed=0, **shared)
    theirs = torch.utils.data.DataLoader(stream.shuffle(seed=0, buffer_size=1000), **shared)
    counts = [
        Counter(row for batch in each for row in zip(*batch.values(), strict=True)) for each in (ours, theirs)
    ]
    assert counts[0] == counts[1] and counts[0].total() == count, "the loaders give different rows"

    def lengths(batch: dict[str, Any]) -> Any:
        return sum(np.fromiter(map(len, cells), np.int64) for cells in batch.values())

    loaders = {
        "Feedline, `Table`": ours,
        "`datasets` streaming under torch, shuffled": theirs,
        "`datasets` streaming under torch, in order": torch.utils.data.DataLoader(stream, **shared),
    }
    consumed: dict[str, Any] = {name: Consumed(loader, lengths) for name, loader in loaders.items()}
    harness.race(f"Parquet rows, {count:,} an epoch, in batches of {batch_size}", consumed, rounds)


def race_images(datasets: Any, files: list[str], rounds: int) -> None:
    table = datasets.load_dataset("parquet", data_files=files, split="train").cast_column(
        "image", datasets.Image()
    )

    recipe = torch_pillow.transform()

    def augment(rows: dict[str, Any]) -> dict[str, Any]:
        return {**rows, "image": [recipe(image.convert("RGB")) for image in rows["image"]]}

    ours, theirs = (
        sources.Table(files, recipe, image="image"),
        table.with_transform(augment),
    )
    batches = []
    for kind, dataset in ((feedline.torch.DataLoader, ours), (torch.utils.data.DataLoader, theirs)):
        torch.manual_seed(0)
        batches.append(next(iter(kind(dataset, BATCH_SIZE))))
    assert all(torch.equal(batches[0][key], batches[1][key]) for key in batches[1]), "the batches differ"

    shared = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": WORKERS}
    loaders = {
        "Feedline, `Table`": feedline.torch.DataLoader(ours, **shared),
        "`datasets` under torch": torch.utils.data.DataLoader(theirs, **shared),
    }
    consumed: dict[str, Any] = {
        name: Consumed(each, lambda batch: batch["image"]) for name, each in loaders.items()
    }
    harness.race(f"Parquet images on the training recipe, {len(ours):,} an epoch", consumed, rounds)


@contextlib.contextmanager
def counting_server(folder: Path) -> Iterator[tuple[str, list[Request]]]:
    """Serves ranges of a folder's files on loopback. It yields its URL and a list of its requests."""
    requests: list[Request] = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            path = folder / self.path.rpartition("/")[2]
            if not path.is_file():
                return self.send_error(404)
            size = path.stat().st_size
            first, last = map(int, self.headers.get("Range", f"bytes=0-{size - 1}")[6:].split("-"))
            with path.open("rb") as file:
                data = os.pread(file.fileno(), last + 1 - first, first)
            requests.append((path.name, first, last))
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {first}-{first + len(data) - 1}/{size}")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_: Any) -> None:
            return

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_: Any) -> None:
            """Workers hang up as they end."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", requests
        finally:
            server.shutdown()


def shuffled_epoch(open_dataset: Callable[..., Any], requests: list[Request]) -> list[int]:
    """The labels that two ranks get, each with its own dataset and workers. It clears earlier requests."""
    crop = transforms.Compose([transforms.CenterCrop(32), transforms.ToTensor()])
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "seed": 0, "world_size": 2, "tail": "exact"}
    ranks = [
        feedline.torch.DataLoader(open_dataset(crop), rank=rank, num_workers=WORKERS, **options)
        for rank in (0, 1)
    ]
    requests.clear()
    batches = (batch for step in itertools.zip_longest(*ranks) for batch in step if batch)
    return sorted(
        label for each in batches for label in each["label" if isinstance(each, dict) else 1].tolist()
    )


def count_reads(folder: Path, files: list[str], images: list[bytes]) -> None:
    with open(folder / "a.rec", "wb") as records, open(folder / "a.idx", "wb") as index:
        writer = RecordWriter(records, index)
        for label, data in enumerate(images):
            writer.write(label, image_record(data, label, label))
    with tarfile.open(folder / "a.tar", "w") as shard:
        for label, image in enumerate(images):
            for field, data in (("cls", b"%d" % label), ("jpg", image)):
                member = tarfile.TarInfo(f"{label}.{field}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    labels = list(range(len(images)))
    with counting_server(folder) as (url, requests):
        urls = [f"{url}/{Path(file).name}" for file in files]
        assert shuffled_epoch(lambda crop: sources.Table(urls, crop, image="image"), requests) == labels
        reads = []
        for file in files:
            footer, own = pq.read_metadata(file), [each for each in requests if file.endswith(each[0])]
            for start in (
                footer.row_group(n).column(0).data_page_offset for n in range(footer.num_row_groups)
            ):
                reads.append(sum(first <= start <= last for _, first, last in own))
        print(f"\nA shuffled epoch of 2 ranks with {WORKERS} workers each, over HTTP\n")
        print(f"Reads of each of {len(reads)} row groups: mean {np.mean(reads):.2f}, most {max(reads)}\n")
        print("| Dataset | requests | with `shuffle_blocks=True` | times fewer |\n|---|--:|--:|--:|")
        for kind, name in ((sources.RecordIO, "a.rec"), (sources.TarShards, "a.tar")):
            counts = []
            for in_blocks in (False, True):
                open_dataset = partial(kind, f"{url}/{name}", shuffle_blocks=in_blocks)
                assert shuffled_epoch(open_dataset, requests) == labels
                counts.append(len(requests))
            print(f"| `{kind.__name__}` | {counts[0]:,} | {counts[1]:,} | {counts[0] / counts[1]:,.0f} |")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("text", type=Path, help="JSON Lines whose values are all text")
    parser.add_argument("folder", type=Path, help="photographs, one class a subfolder")
    parser.add_argument("--rows", type=int, default=300_000, help="the length of an epoch of text")
    parser.add_argument("--rows-a-batch", type=int, default=256, help="the batch size for text")
    parser.add_argument("--images", type=int, default=4000, help="the length of an epoch of photographs")
    parser.add_argument("--only", choices=["rows", "images", "reads"])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=temporary, XDG_CACHE_HOME=temporary)
        import datasets  # It reads those variables as it is imported.

        datasets.disable_progress_bars()
        folder = Path(temporary)
        if options.only in (None, "rows"):
            rows = list(map(json.loads, options.text.read_bytes().splitlines()))
            race_rows(datasets, rows, options.rows, options.rows_a_batch, folder, options.rounds)
        photographs = [file.read_bytes() for file in sorted(options.folder.glob("*/*"))]
        images = list(itertools.islice(itertools.cycle(photographs), options.images))
        table = pa.table(
            {"image": [{"bytes": data, "path": ""} for data in images], "label": range(len(images))}
        )
        files = write_parquet(table, folder / "images", 100, use_dictionary=False)
        if options.only in (None, "images"):
            race_images(datasets, files, options.rounds)
        if options.only in (None, "reads"):
            count_reads(folder, files, images)


if __name__ == "__main__":
    main()
