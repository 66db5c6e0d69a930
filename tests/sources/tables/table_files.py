"""The same rows, written in each of the ways that a Table reads."""

import gzip
import json

import pytest

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [
    {
        "id": n,
        "text": f"row {n} é\u2028" + "x" * (n % 17),
        "ids": list(range(n % 5)),
        "meta": {"odd": n % 2 == 1},
    }
    for n in range(240)
]


def write_parquet(path, rows=ROWS, group=10, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group, **options)
    return path


def write_arrow(path, rows=ROWS, group=10, new="new_stream", compression=None):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with getattr(pa.ipc, new)(str(path), table.schema, options=options) as writer:
        writer.write_table(table, group)
    return path


def lines_of(rows=ROWS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def write_every_format(root):
    write_parquet(root / "rows.parquet")
    write_arrow(root / "stream.arrow")
    write_arrow(root / "stream-zstd.arrow", compression="zstd")
    write_arrow(root / "file.arrow", new="new_file")
    write_arrow(root / "lz4.feather", new="new_file", compression="lz4")
    (root / "rows.jsonl").write_bytes(lines_of().encode())
    (root / "rows.jsonl.gz").write_bytes(gzip.compress(lines_of().encode()))
    return root


FORMATS = [
    "rows.parquet",
    "stream.arrow",
    "stream-zstd.arrow",
    "file.arrow",
    "lz4.feather",
    "rows.jsonl",
    "rows.jsonl.gz",
]
