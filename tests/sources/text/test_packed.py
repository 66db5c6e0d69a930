import itertools
import json
import zlib

import numpy as np
import pytest
import torch

import feedline.torch
from feedline import DataLoader
from feedline.sources import ArrayDataset, Mix, Packed, Table, Tokens
from feedline.sources.text import packing
from feedline.sources.text.megatron import write_index

both_ways = pytest.mark.parametrize("split", [True, False])


def documents_of(lengths, first=1):
    """No token is 0, and no two are equal."""
    return np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])


def stored(prefix, documents):
    np.concatenate(documents).astype("<i4").tofile(prefix.with_suffix(".bin"))
    with open(prefix.with_suffix(".idx"), "wb") as index:
        write_index(index, np.dtype("<i4"), [np.array(list(map(len, documents)))])
    return Tokens(prefix)


def listed(samples):
    return [{key: values.tolist() for key, values in sample.items()} for sample in samples]


def pieces_of(packed):
    """The runs of tokens that the positions mark, without the padding."""
    pieces = []
    for sample in packed:
        tokens, positions = sample["input_ids"], sample["position_ids"]
        assert tokens.shape == positions.shape == (packed.length,)
        assert tokens.dtype == positions.dtype == np.int64
        count = np.count_nonzero(tokens)
        assert not tokens[count:].any() and not positions[count:].any()
        bounds = [*np.flatnonzero(positions[:count] == 0), count]
        assert positions[:count].tolist() == [at for size in np.diff(bounds) for at in range(size)]
        pieces += [tokens[start:end].tolist() for start, end in itertools.pairwise(bounds)]
    return pieces


@pytest.fixture
def documents():
    return documents_of(np.random.default_rng(0).integers(0, 17, 60))


@pytest.fixture
def tokens(tmp_path, documents):
    return stored(tmp_path / "a", documents)


def test_documents_go_on_in_the_next_sequence_and_the_tail_is_padded():
    assert listed(Packed([[1, 2], [], [3, 4, 5, 6, 7], [8, 9]], 4, pad_id=-1)) == [
        {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]},
        {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 2, 0]},
        {"input_ids": [9, -1, -1, -1], "position_ids": [0, 0, 0, 0]},
    ]


@pytest.mark.parametrize("length", [1, 5, 16, 1000])
def test_no_token_is_lost_or_repeated(tmp_path, documents, length):
    stored(tmp_path / "a", documents[:20])
    stored(tmp_path / "b", documents[20:])
    packed = Packed(Tokens(tmp_path), length)
    total, pieces = sum(map(len, documents)), pieces_of(packed)
    assert len(packed) == -(-total // length)
    assert list(itertools.chain(*pieces)) == list(range(1, total + 1))
    starts = {each[0] for each in documents if len(each)} | set(range(1, total + 1, length))
    assert {piece[0] for piece in pieces} == starts


@pytest.mark.parametrize("window", [1 << 20, 7])
@pytest.mark.parametrize("length", [16, 37, 70_000])
def test_without_splitting_each_document_is_whole_and_comes_once(
    tokens, documents, length, window, monkeypatch
):
    monkeypatch.setattr(packing, "_WINDOW", window)
    pieces = pieces_of(Packed(tokens, length, split=False))
    assert sorted(pieces) == [each.tolist() for each in documents if len(each)]


def test_whole_documents_waste_little_and_are_always_fitted_in_the_same_way():
    lengths = (np.arange(5000) * 7919 % 61 + 20) * (np.arange(5000) * 104_729 % 5 + 2)
    plan = packing.Fitted.of(np.cumsum([0, *lengths]), 2048, None)
    assert lengths.sum() > 0.99 * 2048 * plan.count
    # Stored checkpoints depend on this plan.
    assert zlib.crc32(np.concatenate([plan.order, plan.bounds]).astype("<i8")) == 2_704_442_726


def test_a_document_that_is_too_long_is_named(tmp_path):
    stored(tmp_path / "a", documents_of([1, 2]))
    stored(tmp_path / "b", documents_of([4, 5, 9]))
    with pytest.raises(
        ValueError, match=r"document 3 \(document 1 of .*b\.bin\) has 5 tokens.*2 of 5.*up to 9"
    ):
        Packed(Tokens(tmp_path), 4, split=False)


@both_ways
def test_any_dataset_of_the_same_documents_packs_alike(tokens, documents, split):
    data = torch.utils.data
    expected = listed(Packed(tokens, 20, split))
    backwards = data.Subset(tokens, list(range(-1, -61, -1)))
    for dataset in (
        documents,
        [{"input_ids": each.tolist(), "id": "x"} for each in documents],
        [{"ids": torch.from_numpy(each)} if len(each) else {"ids": None} for each in documents],
        tokens.transform(lambda each: each.tolist()),
        data.Subset(backwards, torch.arange(59, -1, -1)),
        data.ConcatDataset([tokens.take(10), [], documents[10:30], tokens.shard(2, 1)]),
    ):
        assert listed(Packed(dataset, 20, split)) == expected
    assert listed(Packed([{"a": each, "b": [0]} for each in documents], 20, split, column="a")) == expected


@both_ways
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_tables_column_is_packed(tmp_path, documents, suffix, split):
    import pyarrow.parquet

    rows = [{"text": "x", "input_ids": each.tolist() or None} for each in documents]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=7)
    table = Table(tmp_path / f"a.{suffix}")
    assert listed(Packed(table, 20, split)) == listed(Packed(documents, 20, split))
    assert table.columns == ["text", "input_ids"]
    longer = Table(table.files, lambda row: [*(row["input_ids"] or ()), 1])
    assert listed(Packed(longer.take(9), 20, split)) == listed(Packed(list(longer)[:9], 20, split))
    with pytest.raises(TypeError, match=rf"a\.{suffix}, row 0.* is text"):
        Packed(table, 20, split, column="text")


def nested_mix(tokens):
    inner = Mix([tokens.take(7), tokens.shard(3, 1)], [1, 2], length=10)
    both = torch.utils.data.ConcatDataset([inner, tokens.shard(3, 2)])
    return Mix([inner.take(8), both, ["never read"]], [3, 2, 0], length=30)


def packed_epochs(mix, split, count):
    """Each epoch of the mix packed by itself, cut into epochs as long as the first."""
    each = [mix.set_epoch(epoch) or listed(Packed(list(mix), 20, split)) for epoch in range(2 * count)]
    assert len(set(map(len, each))) > 1
    sequences, size = list(itertools.chain(*each)), len(each[0])
    return [sequences[epoch * size :][:size] for epoch in range(count)]


def unbatched(loader):
    return listed(
        {key: batch[key][at] for key in batch} for batch in loader for at in range(len(batch["input_ids"]))
    )


@both_ways
def test_a_packed_mix_goes_on_in_each_epoch(tokens, split):
    expected = packed_epochs(nested_mix(tokens), split, 6)
    for dataset in (nested_mix(tokens), nested_mix(tokens).transform(list)):
        loader = DataLoader(Packed(dataset, 20, split), 5)
        assert [unbatched(loader) for _ in range(6)] == expected
        loader.set_epoch(2)
        assert unbatched(loader) == expected[2]
    loader = DataLoader(Packed(mix := nested_mix(tokens), 20, split), 50, shuffle=True)
    mix.set_epoch(5)
    assert sorted(unbatched(loader), key=str) == sorted(expected[5], key=str)
    outer = Mix([Packed(nested_mix(tokens), 20, split)], [1], 6 * len(expected[0]))
    assert unbatched(DataLoader(outer, 7)) == list(itertools.chain(*expected))


def test_a_packed_mix_goes_on_in_workers_that_have_their_copy(tokens, on_workers):
    expected, packed = packed_epochs(nested_mix(tokens), True, 3), Packed(nested_mix(tokens), 20)
    with DataLoader(packed, 5, persistent_workers=True, **on_workers) as loader:
        assert [unbatched(loader) for _ in range(3)] == expected


def test_set_epoch_moves_a_packed_mix_on_under_torchs_loader(tokens):
    expected, packed = packed_epochs(nested_mix(tokens), False, 3), Packed(nested_mix(tokens), 20, False)
    loader = torch.utils.data.DataLoader(packed, 5, num_workers=1, persistent_workers=True)
    assert [packed.set_epoch(epoch) or unbatched(loader) for epoch in range(3)] == expected
    assert not hasattr(Packed(tokens, 20), "set_epoch")


def test_a_mix_that_cannot_be_followed_is_refused_if_samples_would_be_lost(tokens):
    class Own(torch.utils.data.Subset):
        pass

    loader = DataLoader(Packed(Own(Mix([tokens], [1]), range(60)), 20), 5)
    assert unbatched(loader) == unbatched(loader) == listed(Packed(tokens, 20))
    list(loader := DataLoader(Packed(Own(Mix([tokens], [1], 30), range(30)), 20), 5, on_error="skip"))
    with pytest.raises(ValueError, match=r"cannot move a Mix on .* Own"):
        list(loader)
    with pytest.raises(ValueError, match="Pack each dataset, and mix the results"):
        Packed(Mix([tokens], [1], 10**9), 20)
    with pytest.raises(ValueError, match=r"document 1 of the Mix's dataset 1 .* has 5 tokens"):
        Packed(Mix([[[1]], [[1], [1] * 5]], [1, 1], 2), 4, split=False)


def test_a_mix_of_packed_sources_resumes_on_other_ranks(tmp_path, tokens):
    other = stored(tmp_path / "b", documents_of([9, 3, 12] * 20, first=1000))
    mix = Mix([Packed(tokens, 16), Packed(other, 16, split=False)], [2, 1], length=72)

    def loaders(ranks):
        settings = {"shuffle": True, "seed": 1, "world_size": ranks}
        return [DataLoader(mix, 12 // ranks, rank=rank, **settings) for rank in range(ranks)]

    state, steps = None, []
    for ranks in (4, 3, 6):
        group = loaders(ranks)
        for loader in group if state else ():
            loader.load_state_dict(state)
        for batches in itertools.islice(zip(*group, strict=True), 2):
            steps.append({key: np.concatenate([each[key] for each in batches]) for key in batches[0]})
        state = group[-1].state_dict()
    assert listed(steps) == listed(loaders(1)[0])


def test_a_datasets_own_lengths_save_reading_it_unless_they_are_wrong(documents):
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    for extra, reads in ((0, 4), (1, 64)):
        dataset = Counted(documents)
        dataset.lengths = [len(each) + extra for each in documents]
        packed = Packed(dataset, 20)
        assert dataset.reads == reads
        assert listed(packed) == listed(Packed(documents, 20))


@pytest.mark.parametrize(
    ("dataset", "length", "cause"),
    [
        ([[1], "text"], 4, "document 1 .* is text"),
        ([[1], [0.5]], 4, "document 1 .*float64"),
        ([[1, None]], 4, "document 0 .*integers"),
        ([([1, 2], 0)], 4, "document 0 .*integers, but is a tuple"),
        ([1, 2], 4, r"document 0 .*shape \(\)"),
        ([{"a": [1], "b": [2]}], 4, "no 'input_ids'.*column="),
        ([[], []], 4, "no tokens"),
        ([], 4, "no tokens"),
        (iter([[1]]), 4, "map-style"),
        ([[1]], 0, "at least 1"),
    ],
)
def test_what_cannot_be_packed_is_refused(dataset, length, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Packed(dataset, length)


def test_a_bad_document_costs_only_its_sequence_and_a_new_length_is_never_skipped():
    documents = documents_of([2] * 6)
    loader = DataLoader(Packed(documents, 4), 3, on_error="skip")
    documents[2] = "damaged"
    assert [batch["input_ids"].tolist() for batch in loader] == [[[1, 2, 3, 4], [9, 10, 11, 12]]]
    assert "document 2" in str(loader.stats()["bad_samples"])
    documents[2] = [5]
    with pytest.raises(ValueError, match=r"document 2 .* has 1 tokens, but had 2"):
        list(loader)


@both_ways
def test_sequences_keep_to_the_blocks_of_their_documents(split):
    class InBlocks(ArrayDataset):
        def _blocks(self):
            return np.arange(0, 1201, 120)

    packed = Packed(InBlocks(documents_of([3, 5, 4] * 400)), 8, split)
    bounds = packed._blocks()
    assert bounds[0] == 0 and bounds[-1] == len(packed) and len(bounds) > 5
    for first, end in itertools.pairwise(bounds):
        ids = np.concatenate([packed[row]["input_ids"] for row in range(first, end)])
        assert np.ptp(ids[ids > 0]) < 960  # The tokens of two blocks.


def test_every_loader_gives_torchs_batches(tokens, documents, anywhere):
    packed = Packed(tokens, 20)
    for other in (Packed(tokens, 20, split=False), Packed(documents, 20)):
        dataset = torch.utils.data.ConcatDataset([packed.take(5), other])
        expected = listed(torch.utils.data.DataLoader(dataset, 4))
        with feedline.torch.DataLoader(dataset, 4, **anywhere) as loader:
            batches = list(loader)
        assert listed(batches) == expected
        assert batches[0]["input_ids"].dtype == torch.int64
    assert listed(DataLoader(packed, None)) == listed(packed)


def test_tokens_are_written_straight_into_the_batch(tokens, documents):
    def is_fused(*datasets):
        return "fused: collation" in DataLoader(torch.utils.data.ConcatDataset(datasets), 4).explain()

    assert is_fused(Packed(tokens, 20), Packed(tokens.take(9), 20, split=False))
    assert not is_fused(Packed(tokens, 20), Packed(documents, 20))
    assert not is_fused(Packed(tokens, 20), ArrayDataset(*np.zeros((2, 3, 20), np.int64)))


def test_a_list_of_corpora_is_refused_before_any_is_loaded():
    corpus = ArrayDataset([[1, 2], [3]]).transform(lambda _: pytest.fail("a document was loaded"))
    with pytest.raises(TypeError, match="Packed takes one dataset"):
        Packed([corpus, corpus], 4)
