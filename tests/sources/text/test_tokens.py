import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from storage_servers import web_server

from feedline import DataLoader
from feedline.sources import Packed, Tokens
from feedline.sources.text import megatron

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}
SEQUENCES = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]


def write_megatron(prefix, sequences=SEQUENCES, dtype="uint16", documents=None, tail=b""):
    """By the format's description, and with none of Feedline's code."""
    documents = range(len(sequences) + 1) if documents is None else documents
    parts = [np.array(each, dtype).tobytes() for each in sequences]
    offsets = np.cumsum([0, *map(len, parts)])[:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(sequences), len(documents))
    form = f"<{len(parts)}i{len(parts)}q{len(documents)}q"
    prefix.with_suffix(".bin").write_bytes(b"".join(parts))
    prefix.with_suffix(".idx").write_bytes(
        header + struct.pack(form, *map(len, sequences), *offsets, *documents) + tail
    )
    return prefix.with_suffix(".bin")


def write_llm_c(path, tokens, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(struct.pack("<3i1012x", magic, version, len(tokens)) + np.array(tokens, dtype).tobytes())
    return path


def listed(dataset):
    return [document.tolist() for document in dataset]


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(megatron, "_ENTRIES_AT_ONCE", 3)


@pytest.mark.parametrize("dtype", sorted(set(CODES) - {"float32"}))
def test_an_index_gives_the_dtype_and_the_documents(tmp_path, dtype):
    tokens = Tokens(write_megatron(tmp_path / "a", dtype=dtype))
    assert listed(tokens) == SEQUENCES
    assert tokens.lengths.tolist() == [3, 1, 2, 4]
    assert tokens[-1].dtype == dtype
    with pytest.raises(IndexError):
        tokens[4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"documents": [0, 2, 2, 4]}, [[1, 2, 3, 4], [], [5, 6, 7, 8, 9, 10]]),
        ({"documents": [0, 1]}, [[1, 2, 3], [4, 5, 6, 7, 8, 9, 10]]),
        ({"documents": [0]}, SEQUENCES),
        ({"tail": bytes([0, 1, 0, 1])}, SEQUENCES),
    ],
)
def test_a_document_is_all_its_sequences(tmp_path, options, expected):
    assert listed(Tokens(write_megatron(tmp_path / "a", **options))) == expected


@pytest.mark.parametrize("name", ["", "*", "*.bin", "*.idx", "{a,b}", "{a,b}.idx"])
def test_pairs_are_read_once_however_they_are_named(tmp_path, name):
    write_megatron(tmp_path / "a")
    write_megatron(tmp_path / "b", [[70_000]], "int32")
    (tmp_path / "a.bin.partial").touch()
    assert listed(Tokens(tmp_path / name)) == [*SEQUENCES, [70_000]]


def test_a_flat_file_is_one_document(tmp_path):
    np.array([1, 65_535], "uint16").tofile(tmp_path / "nano.bin")
    np.array([2, 3], "uint16").tofile(tmp_path / "headless.npy")
    (tmp_path / "empty.bin").touch()
    assert listed(Tokens(tmp_path, "uint16")) == [[], [2, 3], [1, 65_535]]

    np.save(tmp_path / "a.npy", np.array([4, 5], ">i4"))
    gpt2 = write_llm_c(tmp_path / "b.bin", [50_256, 6])
    llama = write_llm_c(tmp_path / "c.bin", [128_000], 20240801, 7, "<u4")
    assert listed(Tokens([tmp_path / "a.npy", gpt2, llama])) == [[4, 5], [50_256, 6], [128_000]]


def test_what_is_not_known_to_be_tokens_is_refused(tmp_path):
    (flat := tmp_path / "flat.bin").write_bytes(bytes(6))
    np.save(tmp_path / "floats.npy", np.zeros(3))
    np.save(tmp_path / "rows.npy", np.zeros((3, 2), int))
    (tmp_path / "meta.pkl").touch()
    (tmp_path / "none.bin").touch()
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1")
    write_megatron(tmp_path / "lone").unlink()
    for pattern, dtype, cause in [
        (flat, None, "flat.bin has no header.*dtype"),
        (flat, "uint32", "flat.bin has 6 bytes.*whole number of uint32"),
        (flat, "float16", "integer type"),
        (tmp_path / "floats.npy", None, "floats.npy holds float64"),
        (tmp_path / "rows.npy", None, r"shape \(3, 2\)"),
        (tmp_path / "*", "uint16", "meta.pkl is not a .bin"),
        (tmp_path / "none.bin", "uint16", "no tokens"),
        (tmp_path / "pointer.bin", "uint16", "Git LFS"),
        (tmp_path / "lone.idx", None, "lone.bin, are missing"),
        (tmp_path / "nowhere", None, "nowhere is neither"),
        (write_llm_c(tmp_path / "new.bin", [1], version=2), None, "version 2"),
        (write_megatron(tmp_path / "a"), "int32", "recorded as uint16"),
        (write_megatron(tmp_path / "b", dtype="float32"), None, "dtype code 7"),
        (write_megatron(tmp_path / "c", documents=[0, 3, 2, 4]), None, "out of order"),
        (write_megatron(tmp_path / "d", documents=[0, 5]), None, "missing sequences"),
        (write_megatron(tmp_path / "e", documents=[1, 4]), None, "first document"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            Tokens(pattern, dtype)


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "b.bin", "c.npy"])
def test_a_file_of_another_size_is_refused(tmp_path, name):
    write_megatron(tmp_path / "a")
    write_llm_c(tmp_path / "b.bin", range(9))
    np.save(tmp_path / "c.npy", np.arange(9))
    whole = (tmp_path / name).read_bytes()
    for data in (whole[:-8], whole[:-1], whole[:12], whole + bytes(8)):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ValueError, match=f"{name}.*(cut short|grown)"):
            Tokens(tmp_path)


def test_an_index_whose_offsets_are_wrong_is_refused(tmp_path):
    write_megatron(tmp_path / "a")
    with open(tmp_path / "a.idx", "r+b") as index:
        index.seek(34 + 4 * 4 + 3 * 8)
        index.write(b"\2")
    with pytest.raises(ValueError, match=r"a\.idx is damaged.*sequence 3"):
        Tokens(tmp_path)


@pytest.mark.parametrize("count", [10, 3 << 20], ids=["read", "mapped"])
@pytest.mark.parametrize("change", ["cut", "removed", "replaced"])
def test_a_file_that_changes_is_an_error_that_is_never_skipped(tmp_path, count, change):
    np.ones(count, "uint16").tofile(path := tmp_path / "a.bin")
    tokens = Tokens(path, "uint16")
    assert tokens[0][-1] == 1
    if change == "cut":
        os.truncate(path, 2)
    elif change == "removed":
        path.unlink()
    else:
        np.zeros(count, "uint16").tofile(tmp_path / "new")
        os.replace(tmp_path / "new", path)
    for dataset in (tokens, Packed(tokens, 4)):
        with pytest.raises(OSError, match=r"a\.bin has changed"):
            next(iter(DataLoader(dataset, on_error="skip")))


def test_a_huge_file_is_never_loaded(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.seek(2 * 5_000_000_000)
        file.write(b"\7\0")
    tracemalloc.start()
    try:
        tokens = Tokens(tmp_path, "uint16")
        assert tokens[0][-2:].tolist() == [0, 7]
        assert Packed(tokens, 4)[-1]["input_ids"].tolist() == [7, 0, 0, 0]
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_pickle_holds_neither_the_tokens_nor_the_index(tmp_path):
    documents = [[number, number] for number in range(2000)]
    tokens = Tokens(write_megatron(tmp_path / "a", documents))
    pickled = pickle.dumps((tokens, Packed(tokens, 4)))
    assert len(pickled) < 3000
    assert listed(pickle.loads(pickled)[0].take(9)) == documents[:9]
    write_megatron(tmp_path / "a", [documents[0] * 2, [], *documents[2:]])
    with pytest.raises(OSError, match="has changed"):
        pickle.loads(pickled)


def test_a_loader_gives_the_documents(tmp_path, anywhere):
    with DataLoader(Tokens(write_megatron(tmp_path / "a")), 3, collate_fn=list, **anywhere) as loader:
        assert [listed(batch) for batch in loader] == [SEQUENCES[:3], SEQUENCES[3:]]


def test_remote_files_read_as_local_ones_do(tmp_path, on_workers):
    write_megatron(tmp_path / "a")
    with web_server(tmp_path) as server:
        tokens = Tokens(f"{server.url}/a.bin")
        assert listed(tokens) == SEQUENCES
        with DataLoader(Packed(tokens, 5), 2, **on_workers) as loader:
            assert [batch["input_ids"].ravel().tolist() for batch in loader] == [list(range(1, 11))]
        with pytest.raises(FileNotFoundError) as raised:
            Tokens(f"{server.url}/missing.bin?token=hunter2hunter2")
        assert "hunter2" not in str(raised.value)
