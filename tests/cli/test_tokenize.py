import itertools
import json
import os
import signal
import struct
import sys

import numpy as np
import pytest
import typer
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from feedline.cli import pack_files
from feedline.cli import tokenize as command
from feedline.sources import Tokens

TEXTS = [f"the número {number} comes after {'the one before ' * (number % 5)}" for number in range(50)]


def run_tokenize(*arguments):
    app = typer.Typer(pretty_exceptions_enable=False)
    app.command()(command.tokenize)
    app(list(map(str, arguments)), standalone_mode=False)


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts))
    return path


def listed(path):
    return [document.tolist() for document in Tokens(path)]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(command, "_ROWS_AT_ONCE", 4)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture
def tokenizer():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Whitespace()
    trained.train_from_iterator(
        TEXTS, trainers.BpeTrainer(special_tokens=["</s>", "<s>"], show_progress=False)
    )
    return trained


@pytest.fixture
def folder(tmp_path, tokenizer):
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    return tmp_path / "model"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "corpus.v1"


@pytest.fixture
def run(tmp_path, folder, out):
    def run(*flags, texts=TEXTS):
        run_tokenize(write_rows(tmp_path / "rows.jsonl", texts), out, "--tokenizer", folder, *flags)
        return listed(out)

    return run


@pytest.mark.parametrize("threads", [1, 3])
def test_each_row_becomes_a_document(run, tokenizer, out, threads, capsys):
    assert run("--threads", threads) == [tokenizer.encode(text).ids for text in TEXTS]
    assert sorted(os.listdir(out.parent)) == ["corpus.v1.bin", "corpus.v1.idx"]
    printed = capsys.readouterr()
    assert "50 documents" in printed.out and "uint16" in printed.out
    assert "50/50" in printed.err and "none is appended" in printed.err


def test_the_files_are_megatrons_and_an_empty_row_keeps_its_number(run, tokenizer, out):
    the = tokenizer.token_to_id("the")
    texts = ["the the", None, "", None, "the"]
    assert run("--eos", "</s>", texts=texts) == [[the, the, 0], [], [], [], [the, 0]]
    index = struct.pack("<9sQBQQ2i2q6q", b"MMIDIDX", 1, 8, 2, 6, 3, 2, 0, 6, 0, 1, 1, 1, 1, 2)
    assert out.with_name("corpus.v1.idx").read_bytes() == index


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"eos_token": "</s>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "</s>"}}),
        ("config.json", {"eos_token_id": 0}),
        ("config.json", {"eos_token_id": [0, 1]}),
    ],
)
def test_the_tokenizers_own_last_token_ends_each_document(run, folder, file, settings):
    (folder / file).write_text(json.dumps(settings))
    plain = run("--no-eos")
    assert run("--overwrite") == [[*ids, 0] for ids in plain]


def test_what_a_tokenizer_adds_is_added_once_and_its_limits_are_ignored(run, tokenizer, folder):
    plain = [tokenizer.encode(text).ids for text in TEXTS]
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("</s>", 0), ("<s>", 1)]
    )
    tokenizer.enable_truncation(6)
    tokenizer.enable_padding(length=64)
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(folder / "tokenizer.json"))
    assert run("--eos", "</s>") == [[1, *ids, 0] for ids in plain]
    assert run("--no-special-tokens", "--overwrite") == plain


def test_large_numbers_are_kept(run, folder, out):
    Tokenizer(models.WordLevel({"a": 0, "b": 65_536}, "a")).save(str(folder / "tokenizer.json"))
    assert run(texts=["b", "a"]) == [[65_536], [0]]
    assert Tokens(out)[0].dtype == np.int32


def test_parquet_is_read_and_the_tokenizer_may_be_one_file(tmp_path, folder, tokenizer):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS}), tmp_path / "a.parquet", row_group_size=7)
    flags = "--tokenizer", folder / "tokenizer.json", "--column", "body"
    run_tokenize(tmp_path / "*.parquet", tmp_path / "b.bin", *flags)
    run_tokenize(tmp_path / "a.parquet", f"{tmp_path}/c/", *flags)
    assert (
        listed(tmp_path / "b")
        == listed(tmp_path / "c/tokens")
        == [tokenizer.encode(text).ids for text in TEXTS]
    )


@pytest.mark.parametrize(
    ("flags", "texts", "cause"),
    [
        (["--column", "body"], TEXTS, "body"),
        (["--column", "id"], TEXTS, r"rows\.jsonl.*int, and not text"),
        ([], [*TEXTS, "half of \ud83d"], r"rows\.jsonl"),
        ([], [None, ""], "no row"),
        (["--eos", "<eos>"], TEXTS, "no token '<eos>'"),
        (["--eos", "</s>", "--no-eos"], TEXTS, "not both"),
        (["--tokenizer", "./nowhere"], TEXTS, "neither a folder nor a file"),
        (["--tokenizer", os.path.dirname(__file__)], TEXTS, "no tokenizer.json"),
        (["--tokenizer", __file__], TEXTS, "not a tokenizer"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_older_result(run, out, flags, texts, cause):
    before = run(texts=TEXTS[:2])
    with pytest.raises((OSError, ValueError), match=cause):
        run("--overwrite", *flags, texts=texts)
    assert listed(out) == before
    assert len(os.listdir(out.parent)) == 2


def test_a_missing_library_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match="`text` extra"):
        run()


def test_nothing_is_replaced_unasked_or_written_twice_at_once(run, out):
    run()
    with pytest.raises(FileExistsError, match="--overwrite"):
        run()
    with pytest.raises(KeyboardInterrupt), pack_files.token_files(pack_files.token_paths(str(out)), True):
        with pytest.raises(OSError, match="another `feedline tokenize`"):
            run("--overwrite")
        raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("renames", range(4))
def test_a_stop_between_any_two_renames_loses_nothing(run, out, stop, renames):
    before, replace, calls = run(), os.replace, itertools.count()

    def stopping(*paths):
        if next(calls) == renames:
            signal.raise_signal(stop)
        replace(*paths)

    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.replace = stopping
            with pack_files.token_files(pack_files.token_paths(str(out)), overwrite=True) as files:
                files[0].write(b"new!")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    if stop == signal.SIGKILL:
        if renames:
            with pytest.raises(FileNotFoundError):
                Tokens(out.parent, "uint16")
        with pytest.raises(FileExistsError):  # The next run puts the older pair back.
            run()
    assert listed(out) == before
    assert len(os.listdir(out.parent)) == 2
