"""Block shuffles, computed shuffles, and going straight to a checkpoint's place in them."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from order_datasets import APART, InBlocks, Numbers, Wrapper, block_reads, flat, resumed
from torch.utils import data

import feedline.torch
from feedline import DataLoader, ShuffleSampler
from feedline.job.seeding import derive
from feedline.samplers import shuffles
from feedline.samplers.permutations import permute
from feedline.sources import Mix, Packed
from feedline.sources.ordering import layouts

ROWS = np.random.default_rng(0).permutation(3000)
VIEWS = {
    "itself": lambda blocks: blocks,
    "wrapper": lambda blocks: Wrapper(data.Subset(Wrapper(blocks), ROWS)),
    "transform": lambda blocks: blocks.transform(int),
    "take": lambda blocks: blocks.take(1234),
    "shard": lambda blocks: blocks.shard(2, 1).transform(int),
    "sample": lambda blocks: blocks.sample(ROWS[:2000]),
    "range": lambda blocks: data.Subset(blocks, range(7, 2900, 3)),
    "negative": lambda blocks: data.Subset(blocks, torch.from_numpy(ROWS[:2000] - 3000)),
    "split twice": lambda blocks: data.random_split(data.random_split(blocks, [0.9, 0.1])[0], [0.9, 0.1])[0],
    "concat": lambda blocks: data.ConcatDataset([blocks, [], InBlocks(1000, 1)]),
    "concat of splits": lambda blocks: data.ConcatDataset([blocks.sample(ROWS), InBlocks(1000, 1)]),
    "split of concat": lambda blocks: data.Subset(data.ConcatDataset([InBlocks(500, 1), blocks]), ROWS),
}


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("view", VIEWS)
def test_a_shuffle_reads_each_block_about_once(view, seed):
    dataset = VIEWS[view](InBlocks(3000))
    loader = DataLoader(dataset, 100, shuffle=True, seed=seed)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == sorted(dataset[index] for index in range(len(dataset)))
    assert block_reads(first) == block_reads(second) == 1
    assert {n // 50 for n in first[:100]} != {n // 50 for n in second[:100]}
    assert len({n // 50 for n in first[:60]}) >= 5
    assert 0.4 < (np.diff(first) > 0).mean() < 0.6


@pytest.mark.parametrize("is_split", [False, True])
def test_plain_rows_are_spread_among_blocks(is_split):
    dataset = data.ConcatDataset([Numbers(400, 1), InBlocks(3000), Numbers(600, 2)])
    dataset = data.Subset(dataset, range(3999, -1, -1)) if is_split else dataset
    samples = flat(DataLoader(dataset, 100, shuffle=True, seed=1))
    assert len(set(samples)) == 4000
    assert block_reads([n for n in samples if n < APART]) == 1
    for some in np.reshape(samples, (10, -1)) // APART:
        assert (some == 0).sum() == 300
        assert 20 < (some == 1).sum() < 60


def test_a_class_that_holds_other_rows_or_itself_has_the_ordinary_shuffle():
    dataset = Numbers(100)
    dataset.blocks, dataset.itself = InBlocks(3000), data.Subset(dataset, range(100))
    assert DataLoader(dataset, shuffle=True, seed=0).state_dict()["order"] == "shuffle(100)"


def test_sequences_that_reach_into_the_next_block_seldom_read_it_again():
    loader = DataLoader(Packed(InBlocks(2800, block=10).transform(lambda n: [n] * 3), 7), 500, True, seed=0)
    samples = flat(batch["input_ids"].ravel() for batch in loader)
    assert len(set(samples)) == 2800
    assert block_reads(samples, kept=24, block=10) < 1.3


def test_a_view_too_long_for_a_stored_order_keeps_to_blocks(monkeypatch):
    monkeypatch.setattr(layouts, "LONGEST_STORED", 100)
    dataset = data.ConcatDataset([Mix([InBlocks(3000)], [1]), InBlocks(1000, 1)])
    samples = flat(DataLoader(dataset, 100, shuffle=True, seed=1))
    assert (len(set(samples)), block_reads(samples)) == (4000, 1)


def test_without_a_seed_the_key_comes_from_the_shuffles_own_generator():
    def order(kind, **options):
        return flat(kind(InBlocks(500), 100, shuffle=True, **options))

    for seed_all, kind in ((torch.manual_seed, feedline.torch.DataLoader), (np.random.seed, DataLoader)):
        orders = [(seed_all(seed), order(kind))[1] for seed in (1, 1, 2)]
        assert orders[0] == orders[1] != orders[2]
        orders = [order(kind, generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
        assert orders[0] == orders[1] != orders[2]


def test_a_sampler_that_ignores_blocks_gets_a_warning(caplog):
    dataset = InBlocks(3000)
    assert "Shuffles 60 blocks" in DataLoader(dataset, shuffle=True).explain()
    for shuffle in (False, True):
        iter(DataLoader(dataset, sampler=data.DistributedSampler(dataset, 2, 0, shuffle)))
        assert ("DistributedSampler shuffles with no regard" in caplog.text) == shuffle


def test_a_sampler_of_plain_indices_shuffles_fully():
    sampler = data.RandomSampler(range(3000))
    assert block_reads(flat(DataLoader(InBlocks(3000), 100, sampler=sampler, seed=0))) > 30


@pytest.mark.parametrize(
    "dataset", [Numbers(300), InBlocks(999), Mix([InBlocks(700), Numbers(9, 1)], [1, 1], 300)]
)
def test_torchs_loader_gets_the_same_order_from_the_sampler(dataset):
    ours, sampler = DataLoader(dataset, 64, shuffle=True, seed=5), ShuffleSampler(dataset, seed=5)
    for epoch, expected in enumerate([flat(ours), flat(ours)]):
        sampler.set_epoch(epoch)
        assert flat(data.DataLoader(dataset, 64, sampler=sampler)) == expected
    shares = [ShuffleSampler(dataset, 5, rank, 3) for rank in range(3)]
    for share in shares:
        share.set_epoch(1)
    steps = np.array([[dataset[index] for index in share] for share in shares]).T
    assert np.array_equal(np.sort(steps), np.sort(np.reshape(expected, (-1, 3))))


@pytest.mark.parametrize("length", [1, 2, 3, 16, 17, 1000, 65_537])
def test_a_computed_order_is_a_permutation(length):
    assert np.array_equal(np.sort(permute(np.arange(length), length, 9)), np.arange(length))


def assert_uniform(cells, count):
    """Pearson's statistic must be within four standard deviations of its mean, on either side."""
    counts, expected = np.bincount(cells, minlength=count), len(cells) / count
    assert abs(((counts - expected) ** 2 / expected).sum() - (count - 1)) < 4 * (2 * (count - 1)) ** 0.5


@pytest.mark.parametrize("length", [2**24 + 1, 10**9, 2**50])
def test_a_computed_order_is_well_mixed(length):
    steps = np.arange(60_000)
    values, next_keys = permute(steps, length, 1), permute(steps, length, 2)
    side = int(np.ceil(length**0.5 / 2) * 2)
    next_rows = permute(steps % side + side, length, 1)[:side]
    for digit in (lambda each: each // -(-length // 32), lambda each: each % 32):
        assert_uniform(digit(values) * 32 + steps % 32, 1024)
        assert_uniform(digit(values) * 32 + steps * 32 // len(steps), 1024)
        assert_uniform(digit(values[::2]) * 32 + digit(values[1::2]), 1024)
        assert_uniform(digit(values) * 32 + digit(next_keys), 1024)
        assert_uniform(digit(values[:side]) * 32 + digit(next_rows), 1024)


def test_all_orders_of_a_few_rows_are_equally_likely():
    orders = permute(np.tile(np.arange(5), 12_000), 5, np.repeat(np.arange(12_000), 5)).reshape(-1, 5)
    assert_uniform(np.unique(orders, axis=0, return_inverse=True)[1].ravel(), 120)


def test_the_orders_that_checkpoints_name_never_change():
    datasets = (
        Numbers(10**8),
        InBlocks(3000),
        InBlocks(3000).sample(ROWS),
        Mix([InBlocks(700), range(90)], [2, 1]),
    )
    loaders = [DataLoader(dataset, 4, shuffle=True, seed=7) for dataset in datasets]
    assert [(each.state_dict()["order"], next(iter(each)).tolist()) for each in loaders] == [
        ("computed(100000000)", [12435343, 11006912, 92499402, 73340348]),
        ("blocks(3000, 5a5628c7)", [811, 312, 2292, 2284]),
        ("blocks(3000, d78d7199)", [2432, 425, 2767, 1424]),
        ("mix(1050, fe5e0a1d)", [103, 59, 405, 493]),
    ]


def as_released(length, seed, epoch):
    key = derive(seed, epoch, "order")
    return np.random.RandomState([key & 0xFFFFFFFF, key >> 32]).permutation(length).tolist()


@pytest.mark.parametrize("later", [Numbers(1000), InBlocks(1000)])
def test_a_checkpoint_goes_on_in_the_order_that_it_names(later, monkeypatch):
    first = DataLoader(Numbers(1000), 100, shuffle=True, seed=2)
    assert flat(itertools.islice(first, 4)) == as_released(1000, 2, 0)[:400]
    monkeypatch.setattr(shuffles, "LONGEST_STORED", 999)
    assert flat(DataLoader(later, 100, shuffle=True, seed=2)) != as_released(1000, 2, 0)
    second = resumed(DataLoader(later, 100, shuffle=True, seed=2), first.state_dict())
    assert [flat(second), flat(second)] == [as_released(1000, 2, 0)[400:], as_released(1000, 2, 1)]
    third = resumed(DataLoader(later, 100, shuffle=True, seed=2), second.state_dict())
    assert flat(third) == as_released(1000, 2, 2)


@pytest.mark.parametrize("other", [Numbers(1000), InBlocks(1000, block=40)])
def test_a_checkpoint_of_other_blocks_is_refused(other):
    state = DataLoader(InBlocks(1000), shuffle=True, seed=0).state_dict()
    with pytest.raises(ValueError, match=r"its order came from blocks\(1000, "):
        DataLoader(other, shuffle=True, seed=0).load_state_dict(state)


class Faulty(InBlocks):
    def __getitem__(self, index):
        return super().__getitem__(index) + 0 // (index % 23)


ORDERS = {
    "range": lambda: DataLoader(
        Faulty(2000), 30, sampler=data.SequentialSampler(range(900)), seed=1, on_error="replace"
    ),
    "stored": lambda: DataLoader(
        Faulty(2000), 30, sampler=data.RandomSampler(range(900)), seed=1, on_error="replace"
    ),
    "blocks": lambda: DataLoader(Faulty(900), 10, True, seed=1, rank=1, world_size=3, on_error="replace"),
    "unseeded": lambda: feedline.torch.DataLoader(InBlocks(900), 30, True),
    "own generator": lambda: DataLoader(InBlocks(900), 30, True, generator=np.random.default_rng()),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("done", [0, 3, 9, 20, 30])
def test_seeking_gives_the_batches_and_replacements_of_an_unbroken_run(order, done):
    batches = iter(first := ORDERS[order]())
    flat(itertools.islice(batches, done))
    state = first.state_dict()
    assert flat(batches) == flat(resumed(ORDERS[order](), state))


def test_replacements_come_from_the_blocks_that_are_being_read():
    assert block_reads(flat(DataLoader(Faulty(2000), 30, True, seed=1, on_error="replace")), kept=24) == 1


def test_a_drawn_key_that_does_not_come_back_is_noticed():
    next(iter(first := ORDERS["unseeded"]()))
    state = first.state_dict()
    state["samplers"]["generators"] = {}
    with pytest.raises(RuntimeError, match="gave other indices"):
        flat(resumed(ORDERS["unseeded"](), state))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("on_error", ["raise", "replace"])
@pytest.mark.parametrize(
    "dataset",
    [
        Numbers(10**11),
        InBlocks(10**11, block=10**7),
        Mix([Numbers(10**10), InBlocks(999, 1)], [1, 3], 10**11),
    ],
)
def test_a_vast_order_starts_and_resumes_in_little_memory(dataset, shuffle, on_error):
    first, second = (DataLoader(dataset, 10, shuffle, seed=0, on_error=on_error) for _ in range(2))
    next(iter(first))
    state = first.state_dict()
    state["progress"]["position"] = 10**11 - 30  # A replay would take hours.
    tracemalloc.start()
    try:
        assert Counter(map(len, resumed(second, state))) == {10: 3}
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_seeking_keeps_the_batches_that_were_overtaken():
    expected = list(DataLoader(InBlocks(900), 30, True, seed=1))
    next(iter(first := DataLoader(InBlocks(900), 30, True, seed=1)))
    state = first.state_dict()
    state["progress"] |= {"position": 600, "overtaken": [480, 540]}
    assert flat(resumed(first, state)) == flat([expected[16], expected[18], *expected[20:]])
