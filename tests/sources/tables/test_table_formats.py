"""A Table gives the rows that its files hold, and names the file or the row that it cannot read."""

import bz2
import codecs
import datetime
import itertools
import json
import lzma
import math
import pickle
import sys

import numpy as np
import pytest
from storage_servers import Answer, web_server
from stored_images import IMAGES
from table_files import FORMATS, ROWS, lines_of, pa, pq, write_arrow, write_every_format, write_parquet

from feedline import DataLoader
from feedline.sources import Table
from feedline.sources.storage.base import FileChangedError
from feedline.sources.tables.arrow_cells import cells_of


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_every_format(tmp_path_factory.mktemp("tables"))


def loaded(table, **options):
    with DataLoader(table, batch_size=16, collate_fn=list, **options) as loader:
        return [row for batch in loader for row in batch]


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_rows(root, name, is_remote):
    pytest.importorskip("aiohttp")
    with web_server(root) as server:
        location = f"{server.url}/{name}" if is_remote else root / name
        table = Table(location)
        assert list(table) == loaded(table) == ROWS
        assert [table[at] for at in (200, 3, -1, np.int64(77))] == [ROWS[at] for at in (200, 3, -1, 77)]
        assert pickle.loads(pickle.dumps(table))[31] == ROWS[31]
        with pytest.raises(IndexError):
            table[240]
        some = Table(location, columns=["ids", "id"])
        assert [list(row.items()) for row in some] == [
            [("ids", row["ids"]), ("id", row["id"])] for row in ROWS
        ]
        for column in ("ids", "text"):
            assert table._lengths(column).tolist() == [len(row[column]) for row in ROWS]


@pytest.mark.parametrize("name", FORMATS)
def test_blocks_depend_on_the_files_alone(root, name, small_blocks):
    pytest.importorskip("aiohttp")
    expected = [0, 240] if name.endswith(".gz") else list(range(0, 241, 10))
    with web_server(root) as server:
        for table in (Table(root / name), Table(f"{server.url}/{name}", columns=["id"])):
            assert table._blocks().tolist() == expected
            assert [row["id"] for row in table] == list(range(240))


@pytest.fixture
def huge_groups(monkeypatch):
    """Makes a row group of a few kilobytes too large to be fetched, parsed or held in memory at once."""
    for name, size in (("_PIECE_BYTES", 1000), ("_FETCHED_BYTES", 1000), ("_BUFFER_BYTES", 500)):
        monkeypatch.setattr(f"feedline.sources.tables.arrow_files.{name}", size)
    monkeypatch.setattr("feedline.sources.storage.block_memory.usable_memory", lambda: 16_000)


@pytest.mark.parametrize("name", ["a.parquet", "rows.jsonl.gz"])
def test_a_huge_block_is_read_in_pieces_and_kept_on_disk(root, name, huge_groups):
    write_parquet(root / "a.parquet", group=240)
    table = Table(root / name)
    assert table._blocks().tolist() == [0, 240]
    assert (
        sorted(loaded(table, shuffle=True, num_workers=2), key=lambda row: row["id"]) == list(table) == ROWS
    )
    blocks = table._rows._blocks if name == "a.parquet" else table._rows._lines_in_blocks.blocks
    assert blocks._access.disk.has(0) and not blocks._access.memory.has(0)


def test_a_server_that_fails_within_a_huge_row_group_is_not_taken_for_damage(tmp_path, huge_groups):
    pytest.importorskip("aiohttp")
    for name in ("a", "b"):
        write_parquet(
            tmp_path / name, group=240, data_page_size=100, write_batch_size=10, use_dictionary=False
        )
    with web_server(tmp_path) as server:
        twin, table, requests = Table(f"{server.url}/a"), Table(f"{server.url}/b"), itertools.count(1)
        server.requests.clear()
        assert twin[0] == ROWS[0]
        last = len(server.requests)
        server.interfere = lambda request: 403 if next(requests) >= last else None
        with pytest.raises(ConnectionError):
            table[0]
        server.interfere = lambda request: None
        assert list(table) == ROWS


def test_cells_are_the_values_that_pyarrow_gives():
    kinds = [pa.int8(), pa.uint16(), pa.int32(), pa.uint64(), pa.float32(), pa.float64()]
    arrays = [pa.array([1, 2, 3, 127], kind) for kind in kinds]
    arrays += [
        pa.array([[1], [], [2, 3], [4]], new(kind)) for kind in kinds for new in (pa.list_, pa.large_list)
    ]
    arrays += [pa.array([b"a", b"", b"\xff\0", b"b"], kind) for kind in (pa.binary(), pa.large_binary())]
    arrays += map(pa.array, [[-1, None, 2, 3], [[1], [None], None, []], [["a"], [], [], ["b"]], [True] * 4])
    arrays += [
        pa.array([{"a": n, "b": b"x" * n or None} if n != gap else None for n in range(4)]) for gap in (0, 9)
    ]
    for array in arrays:
        pieces = [array[1:], array[:0], array]
        expected = [cell for piece in pieces for cell in piece.to_pylist()]
        assert repr(cells_of(pieces)([0, 0, 1, 2, 3, 6])) == repr([expected[at] for at in (0, 0, 1, 2, 3, 6)])


def test_s3(root, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with web_server(root.parent) as server:
        place = {"endpoint_url": server.url, "region_name": "us-east-1"}
        options = {"key": "test", "secret": "test", "client_kwargs": place, "config_kwargs": {"proxies": {}}}
        for name in ("rows.parquet", "stream.arrow", "rows.jsonl"):
            table = Table(f"s3://{root.name}/{name}", storage_options=options)
            assert loaded(table) == ROWS


def test_small_row_groups_are_joined_within_each_file(root):
    assert Table([root / "rows.parquet", root / "stream.arrow"])._blocks().tolist() == [0, 240, 480]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_only_the_wanted_columns_are_fetched(tmp_path, name):
    pytest.importorskip("aiohttp")
    noise = np.random.default_rng(0)
    rows = [{"id": n, "id.large": noise.bytes(20_000)} for n in range(20)]
    write_parquet(tmp_path / "a.parquet", [{"id": row["id"], "large": row["id.large"]} for row in rows])
    write_arrow(tmp_path / "a.arrow", rows, new="new_file")
    with web_server(tmp_path) as server:
        assert list(Table(f"{server.url}/{name}", columns=["id"])) == [{"id": n} for n in range(20)]
        spans = [wanted.removeprefix("bytes=").split("-") for _, _, wanted in server.requests]
    assert sum(int(last) - int(first) for first, last in spans) < 20_000


@pytest.mark.parametrize(
    "data",
    [
        lines_of(end="\r\n").encode(),
        lines_of(end="\r").encode(),
        codecs.BOM_UTF8 + lines_of().encode(),
        codecs.BOM_UTF8 + b"\r\n" + lines_of(end=" \n\n \t\r\n").encode(),
        b"".join(codecs.BOM_UTF8 + lines_of([row]).encode() for row in ROWS),
        lines_of().encode()[:-1],
        lines_of(end="\r\n").encode("utf-16"),
        pa.compress(lines_of().encode(), "zstd", asbytes=True),
    ],
    ids=["CRLF", "CR", "BOM", "blank lines", "joined files", "no last newline", "UTF-16", "zstd"],
)
def test_json_lines_read_as_clean_ones_do(tmp_path, data, monkeypatch):
    monkeypatch.setattr("feedline.sources.tables.json_lines._CHUNK_BYTES", 101)
    (tmp_path / "a.jsonl").write_bytes(data)
    assert list(Table(tmp_path / "a.jsonl")) == ROWS


def test_json_rows_all_have_every_key_and_numbers_have_one_type(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1, "b": "x"}\n{"c": NaN, "a": 0.5}\n{"b": 2}\n')
    first, second, third = Table(tmp_path / "a.jsonl")
    assert repr(first) == "{'a': 1.0, 'b': 'x', 'c': None}"
    assert math.isnan(second["c"])
    assert third == {"a": None, "b": 2, "c": None}


def test_a_large_integer_among_floats_is_never_rounded(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"id": 0.5}}\n{{"id": {2**60}}}\n{{"id": {2**60 + 1}}}\n')
    table = Table(tmp_path / "a.jsonl")
    assert table[1] == {"id": 2**60}
    for read in (lambda: table[2], lambda: list(DataLoader(table, 3))):
        with pytest.raises(
            OSError, match=rf"row 2 \(line 3\): {2**60 + 1} is in a column that also has floats"
        ):
            read()


@pytest.mark.parametrize("line", [b'{"id": 1', b"[1]", b'{"id": "\xe9"}'])
def test_a_bad_line_is_named_and_can_be_skipped(tmp_path, line):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n')
    (tmp_path / "b.jsonl").write_bytes(b'{"id": 1}\r\n\r\n' + line + b'\r\n{"id": 3}')
    table = Table(tmp_path)
    for read in (lambda: table[2], lambda: loaded(table)):
        with pytest.raises(OSError, match=r"b\.jsonl, row 1 \(line 3\): it is not"):
            read()
    assert loaded(table, on_error="skip") == [{"id": 0}, {"id": 1}, {"id": 3}]


def test_a_damaged_row_group_costs_only_its_own_rows(tmp_path):
    path = write_parquet(tmp_path / "a.parquet")
    data, start = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(2).column(1).data_page_offset
    data[start : start + 12] = b"\xff" * 12
    path.write_bytes(data)
    with pytest.raises(OSError, match=r"a\.parquet, row 23: its row group, number 2, is damaged"):
        Table(path)[23]
    assert loaded(Table(path), on_error="skip") == ROWS[:20] + ROWS[30:]


def test_a_bad_cell_costs_only_its_own_row(tmp_path):
    texts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    table = Table(write_arrow(tmp_path / "a.arrow", pa.table({"text": texts})))
    with pytest.raises(OSError, match=r"a\.arrow, row 1: .*utf-8"):
        loaded(table)
    assert loaded(table, on_error="skip") == [{"text": "a"}, {"text": "c"}]


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("rows.parquet", lambda data: data[:-100], "truncated"),
        ("rows.parquet", lambda data: b"", "empty"),
        ("rows.parquet", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("rows.parquet", lambda data: IMAGES[1], "not Parquet, Arrow or JSON Lines"),
        ("stream.arrow", lambda data: data[:-100], "cannot read"),
        ("stream.arrow", lambda data: data * 2, "something else follows"),
        ("file.arrow", lambda data: data[:-100], "cannot read"),
        ("rows.jsonl.gz", lambda data: data[:-100], "cannot read"),
        ("rows.jsonl", lambda data: json.dumps(ROWS).encode(), "JSON array"),
        (
            "rows.jsonl",
            lambda data: json.dumps({"rows": [{}, *ROWS]}, indent=1).encode(),
            "one object on each line",
        ),
        ("rows.jsonl", lambda data: b"id,text\n1,a\n", "line 1"),
        ("rows.jsonl", lambda data: b"\n", "no rows"),
        ("rows.jsonl", bz2.compress, "gzip or Zstandard"),
        ("rows.jsonl", lzma.compress, "gzip or Zstandard"),
    ],
)
def test_a_file_that_is_no_table_is_refused_by_name(root, tmp_path, name, change, complaint):
    (tmp_path / name).write_bytes(change((root / name).read_bytes()))
    with pytest.raises(ValueError, match=complaint) as caught:
        Table(tmp_path / name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"columns": ["txt"]}, ValueError, r"no column 'txt' .* are \['id', 'text'"),
        ({"columns": []}, ValueError, "empty"),
        ({"columns": [0]}, TypeError, "list of names"),
        ({"image": "photo"}, ValueError, "no column 'photo'"),
        ({"image": "ids"}, ValueError, "needs one encoded image"),
        ({"transform": ["text"]}, TypeError, "callable"),
    ],
)
def test_wrong_arguments_are_refused(root, options, error, complaint):
    with pytest.raises(error, match=complaint):
        Table(root / "rows.parquet", **options)


def test_files_whose_schemas_differ(tmp_path, caplog):
    write_parquet(tmp_path / "0.parquet", [{"a": 1, "b": [1], "c": None}])
    pq.write_table(pa.table({"z": pa.array([], pa.int8())}), tmp_path / "1.parquet")
    write_parquet(tmp_path / "2.parquet", [{"d": "new", "c": "x", "b": [0.5], "a": 2}])
    expected = [{"a": 1, "b": [1.0], "c": None, "d": None}, {"a": 2, "b": [0.5], "c": "x", "d": "new"}]
    assert repr(list(Table(tmp_path))) == repr(expected)
    assert "no column 'd' in" in caplog.text
    assert list(Table(tmp_path, columns="d")) == [{"d": None}, {"d": "new"}]
    write_parquet(tmp_path / "3.parquet", [{"a": "three", "c": "y"}])
    with pytest.raises(ValueError, match=r"'a' holds int in .*0\.parquet, but text in .*3\.parquet"):
        Table(tmp_path)
    assert len(Table(tmp_path, columns=["c"])) == 3


def test_a_field_that_a_files_struct_lacks_is_none(tmp_path):
    for number, turn in enumerate([{"a": 1}, {"b": "x", "a": 2}, {"a": 0.5, "b": "y"}]):
        write_parquet(tmp_path / f"{number}.parquet", [{"meta": {"turns": [turn]}}])
    turns = [row["meta"]["turns"][0] for row in pickle.loads(pickle.dumps(Table(tmp_path)))]
    assert repr(turns) == repr([{"a": 1.0, "b": None}, {"a": 2.0, "b": "x"}, {"a": 0.5, "b": "y"}])


def test_times_may_differ_in_their_unit_but_are_not_dates(tmp_path):
    noon = datetime.datetime(2020, 1, 1, 12)
    for unit in ("ms", "us"):
        pq.write_table(pa.table({"at": pa.array([noon], pa.timestamp(unit))}), tmp_path / f"{unit}.parquet")
    assert list(Table(tmp_path)) == [{"at": noon}] * 2
    write_parquet(tmp_path / "z.parquet", [{"at": noon.date()}])
    with pytest.raises(ValueError, match=r"holds timestamp in .*ms\.parquet, but date in"):
        Table(tmp_path)


def test_audio_that_is_stored_decoded_stays_as_it_is(tmp_path):
    rows = [{"audio": {"path": "gone.wav", "array": [0.0, 0.5], "sampling_rate": 8000}}]
    assert list(Table(write_parquet(tmp_path / "a.parquet", rows))) == rows


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("texts", [["", "", ""], ["a", None, "猫"], ["\0", "", "é"]])
def test_texts_may_be_empty_or_null(tmp_path, kind, texts):
    table = pa.table({"text": pa.array(texts, kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    for path in (tmp_path / "a.parquet", write_arrow(tmp_path / "a.arrow", table, 2)):
        assert [row["text"] for row in Table(path)] == texts


@pytest.mark.parametrize("block_bytes", [1, 10_000])
def test_dictionaries_are_looked_up(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("feedline.sources.tables.arrow_rows.BLOCK_BYTES", block_bytes)
    words = [["a", "b"], ["a", "b"], ["c", "d"], ["c", "d"]]
    table = pa.table({"word": pa.chunked_array([pa.array(each).dictionary_encode() for each in words])})
    write_arrow(tmp_path / "plain.arrow", table)
    write_arrow(tmp_path / "zstd.arrow", table, compression="zstd")
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    for path in tmp_path.iterdir():
        assert "".join(Table(path)[at]["word"] for at in reversed(range(8))) == "dcdcbaba"


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_changes_is_noticed(tmp_path, name):
    table = Table(write_every_format(tmp_path) / name)
    assert table[0] == ROWS[0]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
    with pytest.raises(FileChangedError, match=name):
        loaded(table, on_error="skip")


def test_a_folder_stands_for_its_tables_but_never_for_several_splits(tmp_path):
    (data := tmp_path / "data").mkdir()
    (tmp_path / "README.md").write_text("A repository")
    (tmp_path / "statistics.json").write_text('{"rows": 240}')
    (data / "_common.parquet").touch()
    (data / "about.json").write_text("{}")
    write_parquet(data / "train-00001-of-00002.parquet", ROWS[100:])
    write_parquet(data / "train-00000-of-00002.parquet", ROWS[:100])
    assert list(Table(tmp_path)) == ROWS
    write_parquet(data / "test-00000-of-00001.parquet")
    with pytest.raises(ValueError, match="several splits"):
        Table(tmp_path)
    assert len(Table(data / "train-*")) == 240


def test_a_folder_of_json_gives_neither_its_description_nor_its_evaluation_set(tmp_path):
    (tmp_path / "train.json").write_text(lines_of(), "utf-8")
    (tmp_path / "dataset_infos.json").write_text('{"default": {}}')
    assert list(Table(tmp_path)) == ROWS
    (tmp_path / "eval.json").write_text(lines_of(), "utf-8")
    with pytest.raises(ValueError, match="several splits"):
        Table(tmp_path)


def test_what_datasets_saves_gives_the_rows_that_it_gives(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "label": datasets.ClassLabel(names=["a", "b"]),
        "when": datasets.Value("timestamp[us]"),
        "half": datasets.Value("float32"),
        "grid": datasets.Array2D((1, 2), "int32"),
        "turns": [{"role": datasets.Value("string"), "extra": datasets.Json()}],
    }
    turns = [{"role": "user", "extra": {"k": [1]}}, {"role": None, "extra": None}]
    rows = [
        {
            "label": n % 2,
            "when": datetime.datetime(2020, 1, n + 1),
            "half": n / 3,
            "grid": [[n, 1]],
            "turns": turns,
        }
        for n in range(12)
    ]
    saved = datasets.Dataset.from_list(rows, datasets.Features(features))
    splits = datasets.DatasetDict(train=saved, test=saved.select([3]))
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    splits.save_to_disk(tmp_path, num_shards={"train": 11, "test": 1})  # The first two shards stay behind.
    saved.to_parquet(tmp_path / "a.parquet", batch_size=5)
    assert (
        repr(list(Table(tmp_path / "train")))
        == repr(list(Table(tmp_path / "a.parquet")))
        == repr(list(saved))
    )
    assert len(Table(tmp_path / "{train,test}")) == 13
    with pytest.raises(ValueError, match=r"splits \['train', 'test'\]: name the folder of one"):
        Table(tmp_path)
    (tmp_path / "train/data-00003-of-00011.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="lacks data-00003-of-00011"):
        Table(tmp_path / "train")


def test_the_hub(tmp_path, monkeypatch):
    settings = pytest.importorskip("huggingface_hub.constants")
    # For its telemetry, the library would ask the real Hub for a list, whatever the file system's endpoint.
    monkeypatch.setattr(settings, "HF_HUB_DISABLE_TELEMETRY", True)
    (data := tmp_path / "datasets/a/b/resolve/main/data").mkdir(parents=True)
    write_parquet(data / "train-0.parquet", ROWS[:100])
    write_parquet(data / "train-1.parquet", ROWS[100:])
    files = [{"type": "file", "path": f"data/{each.name}", "size": 1, "oid": "0"} for each in data.iterdir()]

    def answer(request):
        path = request.path.partition("?")[0].rstrip("/")
        if not path.startswith("/api/"):
            return None
        listings = {"main": [{"type": "directory", "path": "data", "oid": "0"}], "data": files}
        body = listings.get(path.rpartition("/")[2]) if "/tree/" in path else {"id": "a/b"}
        if body is None:
            return Answer(404, {"X-Error-Code": "EntryNotFound"})
        return Answer(200, {}, json.dumps(body).encode())

    with web_server(tmp_path) as server:
        server.interfere = answer
        for pattern in ("hf://datasets/a/b/data/train-*.parquet", "hf://datasets/a/b"):
            assert list(Table(pattern, storage_options={"endpoint": server.url, "token": "test"})) == ROWS


def test_a_secret_in_a_url_stays_out_of_messages(tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "a.jsonl").write_text('{"a": 1}\nbad\n')
    with web_server(tmp_path) as server:
        url = f"{server.url}/a.jsonl?token=hush"
        for fail in (lambda: Table(url)[1], lambda: Table(url, columns=["b"])):
            with pytest.raises((OSError, ValueError), match=r"token=\*\*\*") as caught:
                fail()
            assert "hush" not in f"{caught.value} {Table(url)}"


def test_only_json_lines_can_do_without_pyarrow(tmp_path, monkeypatch):
    Table(write_every_format(tmp_path) / "rows.parquet")  # Its index is now stored.
    monkeypatch.setitem(sys.modules, "pyarrow.ipc", None)
    assert list(Table(tmp_path / "rows.jsonl")) == ROWS
    with pytest.raises(ImportError, match="`tables` extra"):
        Table(tmp_path / "rows.parquet")
