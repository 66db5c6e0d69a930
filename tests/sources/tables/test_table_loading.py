"""Loaders give a Table's rows and images, wherever the work runs."""

import json
import random
import shutil

import numpy as np
import pytest
from storage_servers import web_server
from stored_images import COUNT, IMAGES, LABELS, NAMES, RECIPE, batches, write_folder
from table_files import ROWS, lines_of, pq, write_arrow, write_every_format, write_parquet
from torchvision.transforms import v2

import feedline.torch
from feedline import DataLoader
from feedline.sources import ImageFolder, Mix, Table
from feedline.transforms.decode.images import decode_image


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_every_format(tmp_path_factory.mktemp("tables"))
    write_folder(root / "folder")

    def rows(images):
        return [{"label": label, "photo": image} for label, image in zip(LABELS, images, strict=True)]

    paths = [f"folder/{name}" for name in NAMES]
    mixed = [{"bytes": IMAGES[n] if n % 2 else None, "path": paths[n]} for n in range(COUNT)]
    write_parquet(root / "structs.parquet", rows({"bytes": data, "path": "gone.jpg"} for data in IMAGES))
    write_parquet(root / "mixed.parquet", rows(mixed))
    write_arrow(root / "bytes.arrow", rows(IMAGES))
    (root / "paths.jsonl").write_text(lines_of(rows(paths)), "utf-8")
    return root


def photos(table, **options):
    with DataLoader(table, **{"batch_size": 36, "shuffle": True, "seed": 5, **options}) as loader:
        return [(each["photo"].tobytes(), each["label"].dtype, each["label"].tolist()) for each in loader]


def draw(row):
    return {"id": row["id"], "drawn": random.random()}


def test_rows_are_the_same_wherever_the_work_runs(root, anywhere, small_blocks):
    # The trainer has used pyarrow's threads, which a fork does not have.
    assert pq.read_table(root / "rows.parquet").num_rows == 240
    table = Table([root / name for name in ("rows.parquet", "lz4.feather", "stream-zstd.arrow")], draw)
    assert table[0]["id"] == 0

    def epoch(**options):
        with DataLoader(table, batch_size=50, shuffle=True, seed=3, collate_fn=list, **options) as loader:
            return [row for batch in loader for row in batch]

    rows = epoch(**anywhere)
    assert rows == epoch()
    assert sorted(row["id"] for row in rows) == sorted([*range(240)] * 3) != [row["id"] for row in rows]


FLAT = [{"id": n, "text": f"é{n}", "half": n / 2, "odd": n % 2 == 1, "raw": b"%d" % n} for n in range(100)]


@pytest.mark.parametrize("loader", [DataLoader, feedline.torch.DataLoader])
def test_columns_go_straight_into_the_batches_that_collation_gives(tmp_path, loader, small_blocks):
    table, other = (
        Table(write_parquet(tmp_path / "a.parquet", FLAT)),
        Table(write_arrow(tmp_path / "b", FLAT[::-1])),
    )
    (tmp_path / "c.jsonl").write_text(lines_of([row | {"raw": "r"} for row in FLAT]), "utf-8")
    lines = Table(tmp_path / "c.jsonl")

    def epoch(dataset, **options):
        with loader(dataset, batch_size=30, shuffle=True, seed=3, **options) as opened:
            return repr(list(opened))

    cases = [(table, {"num_workers": 2}), (table, {"cache": "encoded"}), (lines, {})]
    for dataset, options in [*cases, (Mix([table, other], [1, 2]), {})]:
        assert "fused: collation" in loader(dataset, batch_size=2).explain()
        assert epoch(dataset, **options) == epoch(dataset, fuse=False)
    assert epoch(Mix([table, lines], [1, 1])) == epoch(Mix([table, lines], [1, 1]), fuse=False)


def test_a_cell_that_no_batch_can_hold_is_named_and_never_skipped(root, tmp_path):
    rows = [{"text": None, "score": 0.5}, {"text": "a", "score": None}]
    path = write_parquet(tmp_path / "a.parquet", rows)
    assert list(DataLoader(Table(path, columns=["text"]), batch_size=2)) == [{"text": [None, "a"]}]
    with pytest.raises(TypeError, match=r"'score' is None in .*a\.parquet, row 1"):
        list(DataLoader(Table(path), batch_size=2, on_error="skip"))
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(Table(root / "rows.jsonl"), batch_size=2))
    assert "field 'ids' needs a collate function" in caught.value.__notes__[0]


def test_a_null_among_texts_may_fall_anywhere_in_a_batch(tmp_path):
    texts = ["a", None, None, "b", None, None]
    (tmp_path / "a.jsonl").write_text(lines_of([{"text": text} for text in texts]))
    path = write_parquet(tmp_path / "a.parquet", [{"photo": IMAGES[0], "text": text} for text in texts])
    for table in (Table(tmp_path / "a.jsonl"), Table(path, RECIPE, image="photo")):
        assert [text for batch in DataLoader(table, batch_size=2) for text in batch["text"]] == texts


def test_torchs_own_loader_reads_at_random(root, small_blocks):
    data = pytest.importorskip("torch.utils.data")
    tables = [Table(root / name) for name in ("rows.parquet", "lz4.feather", "stream.arrow", "rows.jsonl")]
    joined = data.ConcatDataset([data.Subset(table, range(n, 240, 4)) for n, table in enumerate(tables)])
    for kind in (data.DataLoader, DataLoader):
        rows = [
            row for batch in kind(joined, 16, shuffle=True, num_workers=2, collate_fn=list) for row in batch
        ]
        assert sorted(rows, key=lambda row: row["id"]) == ROWS


def test_a_transform_can_be_assigned_and_its_error_names_the_row(root):
    table = Table(root / "rows.parquet")
    with DataLoader(table, batch_size=240, collate_fn=list) as loader:
        assert list(loader) == [ROWS]
        table.transform = lambda row: 1 / (row["id"] - 7)
        with pytest.raises(ZeroDivisionError) as caught:
            list(loader)
    assert "rows.parquet, row 7" in caught.value.__notes__[0]
    assert table[8] == next(iter(table)) * -7 == 1


@pytest.mark.parametrize("steps", [RECIPE, v2.Compose([v2.RandomResizedCrop(12), v2.ToImage()])])
def test_steps_for_images_need_their_column_named(root, steps):
    with pytest.raises(ValueError, match=r"name its column with image=.*'photo'"):
        Table(root / "structs.parquet", steps)
    with pytest.raises(ValueError, match="name its column"):
        Table(root / "structs.parquet").transform = steps


def test_mistaken_arguments_and_indices_say_what_to_do(root):
    with pytest.raises(TypeError, match="pass the others by name"):
        Table(root / "rows.parquet", ["id"])
    table = Table(root / "rows.parquet")
    for index in ("id", slice(2)):
        with pytest.raises(TypeError, match=r"one integer.*take\(count\)"):
            table[index]
    with pytest.raises(IndexError, match=f"for {len(ROWS)} samples"):
        table[len(ROWS)]


def test_iterating_obeys_a_subclass(root):
    class Ids(Table):
        def __getitem__(self, index):
            return super().__getitem__(index)["id"]

    assert list(Ids(root / "rows.parquet")) == list(range(240))


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", ["structs.parquet", "mixed.parquet", "bytes.arrow", "paths.jsonl"])
def test_an_image_column_is_fused_and_gives_a_folders_batches(root, name, is_remote):
    pytest.importorskip("aiohttp")
    order = {"sampler": random.Random(0).sample(range(COUNT), COUNT), "shuffle": False}
    with web_server(root) as server:
        location = f"{server.url}/{name}" if is_remote else root / name
        table = Table(location, RECIPE, ["label"], "photo")
        assert (
            photos(table, **order)
            == photos(table, fuse=False, **order)
            == batches(ImageFolder(root / "folder", RECIPE), **order)
        )
        assert "fused: collation" in DataLoader(table, batch_size=4).explain()
        sample = Table(location, image="photo")[-1]
        assert list(sample) == ["label", "photo"]
        np.testing.assert_array_equal(sample["photo"], decode_image(IMAGES[-1]))
        assert table.image_sizes.tolist() == [[16 + n % 5, 24] for n in range(COUNT)]


def test_images_are_the_same_on_workers(root, on_workers):
    table = Table(root / "structs.parquet", RECIPE, image="photo")
    assert photos(table, **on_workers) == photos(table)


@pytest.mark.parametrize("image", [None, "photo"])
def test_a_cache_holds_whole_rows(root, image, monkeypatch):
    table = Table(root / "structs.parquet", image=image)
    with DataLoader(table, batch_size=8, collate_fn=list, cache="decoded") as loader:
        first = list(loader)
        monkeypatch.setattr(type(table._rows), "_start", None)
        np.testing.assert_equal(list(loader), first)
    assert [row["label"] for batch in first for row in batch] == LABELS


def test_a_row_that_is_sampled_twice_shares_no_list(tmp_path):
    table = Table(write_parquet(tmp_path / "a.parquet", [{"photo": IMAGES[0], "tags": [1]}]), image="photo")
    [[first, second]] = DataLoader(table, batch_sampler=[[0, 0]], collate_fn=list)
    assert first["tags"] == second["tags"] and first["tags"] is not second["tags"]


@pytest.mark.parametrize(
    "cell",
    [
        None,
        {"bytes": None, "path": None},
        {"bytes": b"no image", "path": None},
        {"bytes": None, "path": "gone.jpg"},
    ],
)
def test_a_bad_image_is_named_and_can_be_skipped(tmp_path, cell):
    good = {"bytes": IMAGES[1], "path": "a.jpg"}
    rows = [{"label": n, "photo": each} for n, each in enumerate([good, cell, good])]
    table = Table(write_parquet(tmp_path / "a.parquet", rows), RECIPE, image="photo")
    for read in (lambda: table[1], lambda: photos(table)):
        with pytest.raises(OSError) as caught:
            read()
        assert "a.parquet, row 1" in f"{caught.value} {getattr(caught.value, '__notes__', '')}"
    assert sorted(photos(table, on_error="skip")[0][2]) == [0, 2]


def test_a_remote_table_gets_no_local_file_and_sends_its_credentials_to_no_other_server(root, tmp_path):
    pytest.importorskip("aiohttp")
    local = shutil.copy(root / "folder" / NAMES[1], tmp_path / "a.jpg")
    with web_server(tmp_path) as own, web_server(tmp_path) as other:
        own.interfere = lambda request: None if request.headers["X-Key"] else 403
        other.interfere = lambda request: 400 if request.headers["X-Key"] else None
        paths = [f"{own.url}/a.jpg", f"{other.url}/a.jpg", str(local)]
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"photo": path}) for path in paths))
        table = Table(f"{own.url}/a.jsonl", image="photo", storage_options={"headers": {"X-Key": "test"}})
        assert table[0]["photo"].shape == table[1]["photo"].shape == (17, 24, 3)
        with pytest.raises(OSError, match=r"row 2 .* on the machine that wrote it"):
            table[2]
