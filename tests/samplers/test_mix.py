"""`Mix`: its shares, its passes through each dataset, and how it learns the epoch."""

import copy
import itertools
import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import torch
from cluster import run_script
from hypothesis import given, settings
from hypothesis import strategies as st
from order_datasets import APART, InBlocks, Numbers, Wrapper, block_reads, flat, resumed
from torch.utils import data

import feedline.torch
from feedline import BucketSampler, DataLoader, ShuffleSampler, transforms
from feedline.sources import ArrayDataset, Mix, Packed

SIZES = 7, 100, 45


def three(kind=Numbers):
    return Mix([kind(size, number) for number, size in enumerate(SIZES)], [0.5, 0.3, 0.2], 60)


def rows_of(samples, number):
    return [sample % APART for sample in samples if sample // APART == number]


def assert_used_up_in_turn(samples, sizes=SIZES):
    for number, size in enumerate(sizes):
        rows = rows_of(samples, number)
        assert len(rows) > size
        passes = [rows[start : start + size] for start in range(0, len(rows), size)]
        assert all(len(set(each)) == len(each) for each in passes)


def flat_list(epochs):
    return list(itertools.chain.from_iterable(epochs))


def epochs_of(loader, count):
    return [flat(loader) for _ in range(count)]


def in_order(mix, count):
    """The samples of the first epochs, by plain indexing."""
    mix = copy.deepcopy(mix)
    return [mix.set_epoch(epoch) or list(mix) for epoch in range(count)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any), st.sampled_from([1, 0.1, 1e-9]))
def test_shares_are_exact_and_evenly_spread(weights, scale):
    total = sum(weights)
    mix = Mix([Numbers(13, n) for n in range(len(weights))], [w * scale for w in weights], 2 * total)
    sources, rows = mix.locate(range(len(mix)))
    assert (sources * APART + rows).tolist() == list(mix)
    for number, weight in enumerate(weights):
        counts = np.cumsum(sources == number)
        assert (counts[total - 1], counts[-1]) == (weight, 2 * weight)
        assert abs(counts - np.arange(1, len(mix) + 1) * weight / total).max() < 2
        assert rows[sources == number].tolist() == [count % 13 for count in range(2 * weight)]


def test_shares_stay_exact_however_far_in():
    weights = [np.pi, 1e-4, 2**0.5]
    mix = Mix([Numbers(APART, number) for number in range(3)], weights, APART)
    indices = np.random.default_rng(0).integers(0, APART, 200)
    sources, rows = mix.locate(indices)
    assert (sources * APART + rows).tolist() == [mix[index] for index in indices]
    assert abs(rows - indices * (np.array(weights) / sum(weights))[sources]).max() < 2


@pytest.mark.parametrize(
    ("sizes", "weights", "length"),
    [((10, 4), (1, 1), 20), ((5, 3, 9), (5, 3, 9), 17), ((6, 0, 99), (1, 0, 0), 6)],
)
def test_by_default_an_epoch_holds_all_of_every_dataset(sizes, weights, length):
    mix = Mix([Numbers(size, number) for number, size in enumerate(sizes)], torch.tensor(weights))
    assert len(mix) == length
    for samples in (list(mix), flat(DataLoader(mix, 4, shuffle=True))):
        assert len(set(samples)) == sum(size for size, weight in zip(sizes, weights, strict=True) if weight)
    assert mix[-1] == mix[length - 1]
    for index in (length, -length - 1):
        with pytest.raises(IndexError, match="out of range"):
            mix[index]
        with pytest.raises(IndexError, match="out of range"):
            mix.locate([0, index])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (([], []), "at least one dataset"),
        (([[1], [2]], [0, 0]), "at least one dataset"),
        (([[1], [2]], [1]), "2 datasets but 1 weights"),
        (([[1], [2]], [1, -1]), "weight 1 is -1"),
        (([[1], [2]], [np.nan, 1]), "weight 0 is nan"),
        (([[1], [2]], [1, np.inf]), "weight 1 is inf"),
        (([[1], [2]], [1, "2"]), "must be numbers"),
        (([[1], [2]], 0.5), "a number for each dataset"),
        (([[1], [2]], [1, 1e-30]), "weight 1 is too small"),
        (([[1], []], [1, 1]), "dataset 1 is empty"),
        (([[1], iter([2])], [1, 1]), "dataset 1 is a list_iterator"),
        (([data.ChainDataset([])], [1]), "dataset 0 is a stream"),
        ((Numbers(9), [1]), "a list of datasets"),
        (([[1]], [1], 0), "length must be from 1"),
        (([[1]], [1], 1e6), "length must be an integer"),
    ],
)
def test_bad_arguments_are_refused(arguments, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        Mix(*arguments)


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("kind", [Numbers, InBlocks])
def test_a_shuffle_keeps_the_turns_and_shuffles_each_pass(kind, seed):
    epochs = epochs_of(DataLoader(three(kind).transform(int), 16, shuffle=True, seed=seed), 12)
    samples = flat_list(epochs)
    assert_used_up_in_turn(samples)
    assert [n // APART for n in samples] == [n // APART for n in flat_list(in_order(three(), 12))]
    assert max(rows_of(epochs[0], 1)) > 50  # An epoch draws on the whole dataset, and not on its start.
    assert rows_of(samples, 1)[:100] != rows_of(samples, 1)[100:200]


def test_workers_that_have_their_copy_follow_the_epoch(on_workers):
    for view, shuffle in ((Wrapper(three()), False), (three(), True)):
        with DataLoader(view, 30, shuffle, seed=0, persistent_workers=True, **on_workers) as loader:
            expected = epochs_of(DataLoader(view, 30, True, seed=0), 3) if shuffle else in_order(three(), 3)
            assert epochs_of(loader, 3) == expected


VIEWS = {
    "wrapper": Wrapper,
    "take": lambda mix: mix.take(60),
    "subset": lambda mix: data.Subset(mix, list(range(59, -1, -1))),
    "concat": lambda mix: data.ConcatDataset([Numbers(5, 9), mix]),
    "mix": lambda mix: Mix([mix, Numbers(5, 9)], [3, 1], 80),
    "mix of a wrapper": lambda mix: Mix([Wrapper(mix), Numbers(5, 9)], [3, 1], 80),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_inside_a_view_goes_on_in_each_epoch(view, shuffle):
    epochs = epochs_of(DataLoader(VIEWS[view](three()), 16, shuffle, seed=0), 8)
    if (view, shuffle) == ("subset", False):  # It reverses each epoch.
        epochs = [sorted(n for n in epoch if n < 9 * APART) for epoch in epochs]
        assert epochs == list(map(sorted, in_order(three(), 8)))
    else:
        assert_used_up_in_turn(flat_list(epochs))


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_inner_mix_goes_at_its_own_pace(shuffle):
    outer = Mix([Numbers(5, 9), three()], [1, 2], 51)
    assert_used_up_in_turn(flat_list(epochs_of(DataLoader(outer, 16, shuffle, seed=0), 14)))


def test_shuffled_parts_of_a_mix_do_not_leak_into_each_other():
    parts = data.random_split(Mix([InBlocks(300), Numbers(100, 1)], [3, 1]), [0.8, 0.2])
    train, held_out = (epochs_of(DataLoader(part, 50, shuffle=True), 2) for part in parts)
    assert len({*train[0], *train[1]}) + len({*held_out[0], *held_out[1]}) == 400


@pytest.mark.parametrize("view", [lambda mix: mix, lambda mix: mix.take(4000), VIEWS["concat"]])
def test_datasets_with_blocks_keep_to_them(view):
    mix = Mix([InBlocks(3000), InBlocks(2000, 1).sample(range(1999, -1, -1)), Numbers(9, 2)], [3, 2, 1])
    samples = flat(DataLoader(view(mix), 100, shuffle=True, seed=0))
    assert [block_reads(rows_of(samples, number)) for number in (0, 1)] == [1, 1]


def test_packing_a_mix_reads_the_blocks_of_each_dataset_about_once_a_pass():
    mix = Mix([InBlocks(1600, block=4), InBlocks(400, 1, 4), InBlocks(9, 2)], [8, 2, 1])
    loader = DataLoader(Packed(mix.transform(lambda n: [n]), 5), 500, shuffle=True, seed=0)
    epochs = [flat(batch["input_ids"].ravel() for batch in loader) for _ in range(2)]
    assert epochs[0][:300] != epochs[1][:300]
    for samples, number in itertools.product(epochs, (0, 1)):
        assert block_reads(rows_of(samples, number), kept=24, block=4) < 1.1


def images(size, number):
    pixels = np.random.default_rng(number).integers(0, 256, (size, 8, 8, 3), np.uint8)
    steps = transforms.Compose([transforms.RandomResizedCrop(4), transforms.ToTensor()])
    return ArrayDataset(pixels, np.arange(size) + number * APART).transform_first(steps)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("view", "is_whole"),
    [
        (lambda mix: mix, True),
        (lambda mix: Mix([images(5, 9), data.Subset(mix, range(3, 20)), []], [1, 9, 0], 50), True),
        (lambda mix: Mix([images(5, 9), Wrapper(mix)], [1, 9], 50), False),
        (
            lambda mix: Mix([data.ConcatDataset([images(5, 9), Wrapper(mix)]), images(4, 8)], [9, 1], 50),
            False,
        ),
    ],
)
def test_fused_datasets_stay_fused(view, is_whole, shuffle):
    dataset = view(three(images))
    fused, written = (DataLoader(dataset, 25, shuffle, seed=1, fuse=fuse) for fuse in (True, False))
    assert "fused: gathering, RandomResizedCrop, ToTensor" in fused.explain()
    assert ("fused: collation" in fused.explain()) == is_whole
    for _ in range(3):
        np.testing.assert_equal(list(fused), list(written))


@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("view", [lambda mix: mix, VIEWS["take"]])
@pytest.mark.parametrize("done", [2, None])
def test_a_resumed_mix_goes_on_in_later_epochs(view, seed, done):
    def loader(mix):
        return feedline.torch.DataLoader(view(mix), 10, shuffle=True, seed=seed)

    first = loader(mix := three())
    mix.set_epoch(5)
    flat(first)
    flat(itertools.islice(batches := iter(first), done))
    state, generator = first.state_dict(), torch.get_rng_state()
    expected = [*([flat(batches)] if done else []), *epochs_of(first, 2)]
    torch.set_rng_state(generator)
    assert epochs_of(resumed(loader(three()), state), len(expected)) == expected


def test_either_set_epoch_chooses_the_next_epoch_and_the_loader_counts_on():
    expected, mix = in_order(three(), 8), three()
    loader = DataLoader(Wrapper(mix), 20)
    mix.set_epoch(4)
    assert epochs_of(loader, 2) == expected[4:6]
    mix.set_epoch(4)
    assert flat(loader) == expected[4]
    loader.set_epoch(1)
    assert epochs_of(loader, 2) == expected[1:3]
    DataLoader(mix := three()).set_epoch(7)
    assert flat(DataLoader(mix, 20)) == expected[0]


def test_the_sampler_obeys_the_latest_set_epoch():
    expected, mix = epochs_of(DataLoader(three(), 20, shuffle=True, seed=0), 3), three()
    loader = DataLoader(mix, 20, sampler=ShuffleSampler(mix))
    for epoch, owner in enumerate((loader.sampler, mix, loader)):
        owner.set_epoch(epoch)
        assert flat(loader) == expected[epoch]


class Texts(list):
    lengths = property(lambda self: list(map(len, self)))


def texts():
    short, long = (Texts(letter * size for size in range(1, end)) for letter, end in (("x", 8), ("y", 40)))
    return Mix([Mix([short, long], [1, 1], 9), long], [2, 1], 50)


def bucketed(kind, mix, sizes=None, **options):
    sampler = BucketSampler(mix.lengths if sizes is None else sizes, max_total=60)
    return kind(Wrapper(mix), batch_sampler=sampler, collate_fn=list, **options)


@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_bucket_sampler_moves_its_mix_on(kind, options):
    expected, loader = in_order(texts(), 8), bucketed(kind, mix := texts(), **options)
    assert not hasattr(mix, "durations")
    for epoch, owner in ((0, None), (1, None), (5, mix), (6, None), (2, loader.batch_sampler), (3, None)):
        if owner is not None:
            owner.set_epoch(epoch)
        batches = list(loader)
        assert (sorted(flat_list(batches)), len(batches)) == (sorted(expected[epoch]), len(loader))
        assert max(len(batch) * max(map(len, batch)) for batch in batches) <= 60


@pytest.mark.parametrize("done", [3, None])
def test_a_bucketed_mix_resumes_beside_another_loader_of_it(done):
    first = bucketed(DataLoader, mix := texts(), seed=1)
    list(first)
    list(itertools.islice(batches := iter(first), done))
    second = resumed(bucketed(DataLoader, mix, seed=1), first.state_dict())
    epochs = [(list(batches) if done and not at else list(first), list(second)) for at in range(3)]
    assert all(ours == theirs for ours, theirs in epochs)
    assert sorted(flat_list(epochs[-1][0])) == sorted(in_order(texts(), 5)[3 if done else 4])


def test_buckets_that_would_hold_a_mix_back_are_refused():
    sizes = (mix := texts()).lengths
    sizes[0] += 1
    first = sorted(flat_list(loader := bucketed(DataLoader, mix, sizes)))
    with pytest.raises(ValueError, match="Mix cannot move on"):
        iter(loader)
    mix.set_epoch(0)
    assert sorted(flat_list(loader)) == first
    whole = Mix(mix.datasets[1:], [1])
    loader = bucketed(DataLoader, whole, list(whole.lengths))
    assert sorted(flat_list(loader)) == sorted(flat_list(loader)) == list(whole)


def test_users_classes_get_ordinary_indices_and_keep_the_turns():
    class Numbered(Mix):
        def __getitem__(self, index):
            return index

    for dataset in (Numbered(three().datasets, [5, 3, 2], 60), Wrapper(Numbered([range(9)], [1], 60))):
        assert [sorted(each) for each in epochs_of(DataLoader(dataset, 9, True), 2)] == [list(range(60))] * 2
    samples = np.array(flat(DataLoader(Wrapper(three()), 9, True, seed=0)))
    assert abs(np.cumsum(samples < APART) - np.arange(1, 61) / 2).max() < 2


@pytest.mark.parametrize("is_mixed_first", [False, True])
def test_four_ranks_go_on_as_three_and_then_six_with_the_very_same_batches(is_mixed_first):
    def ranks_of(world_size, state=None):
        generator = np.random.default_rng(0)
        texts = [[generator.integers(1, 999, 1 + n % 13) for n in range(count)] for count in (900, 70)]
        if is_mixed_first:
            dataset = Packed(Mix(texts, [3, 1]), 16)
        else:
            dataset = Mix([Packed(texts[0], 16), Packed(texts[1], 16, split=False)], [3, 1], 500)
        options = {"shuffle": True, "drop_last": True, "seed": 7, "world_size": world_size}
        loaders = [DataLoader(dataset, 12 // world_size, rank=rank, **options) for rank in range(world_size)]
        return [resumed(loader, state) for loader in loaders] if state else loaders

    def steps(loaders, count):
        endless = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders]
        joined = itertools.islice(zip(*endless, strict=True), count)
        return [{key: flat_list(one[key].tolist() for one in step) for key in step[0]} for step in joined]

    broken, state = [], None
    for world_size, count in ((4, 30), (3, 45), (6, 55)):
        loaders = ranks_of(world_size, state)
        broken += steps(loaders, count)
        state = loaders[-1].state_dict()
    assert state["epoch"] >= 2
    assert broken == steps(ranks_of(4), 130) == steps(ranks_of(1), 130)


@pytest.mark.parametrize("view", ["take", "mix"])
def test_set_epoch_reaches_torchs_persistent_workers(view):
    dataset = pickle.loads(pickle.dumps(VIEWS[view](three())))
    loader = data.DataLoader(dataset, 30, num_workers=1, persistent_workers=True)
    assert [dataset.set_epoch(epoch) or flat(loader) for epoch in range(3)] == in_order(dataset, 3)
    assert not hasattr(InBlocks(5).take(3), "set_epoch")


@pytest.mark.parametrize("view", [lambda mix: mix, lambda mix: Packed(mix.transform(lambda n: [n]), 1)])
def test_a_mix_that_torchs_loader_leaves_in_its_first_epoch_says_so(view):
    dataset = view(three())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(data.DataLoader(dataset, 30))
        told, whole = view(three()), view(Mix([range(30), range(9)], [1, 1]))
        told.set_epoch(0)
        for loader in (DataLoader(Wrapper(dataset), 30), data.DataLoader(told), data.DataLoader(whole)):
            for _ in range(3):
                list(loader)
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        list(data.DataLoader(dataset, 30))
    # The collector may add a ResourceWarning about an earlier test's object.
    assert sum(each.category is not ResourceWarning for each in caught) == 1


def test_a_fused_mix_that_feedline_run_leaves_in_its_first_epoch_says_so(tmp_path):
    source = """
        import warnings, numpy, torch, feedline.torch
        from feedline.sources import ArrayDataset, Mix

        feedline.torch.install()
        rows = ArrayDataset(numpy.arange(50), numpy.arange(50))
        loader = torch.utils.data.DataLoader(Mix([rows, rows], [1, 1], 4), 2)
        for epoch in range(2):
            with warnings.catch_warnings(record=True) as caught:
                list(loader)
            print(sum("set_epoch" in str(each.message) for each in caught))
    """
    assert run_script(tmp_path, source).split() == ["0", "1"]


def test_reads_are_counted_through_the_workers_of_all_epochs():
    list(data.DataLoader(mix := three(), 30, num_workers=1))
    with pytest.warns(UserWarning, match="set_epoch"):
        list(mix)


# Each process starts its child, which is a rank and then a worker, before it has set any epoch.
GENERATIONS = """
import multiprocessing
context = multiprocessing.get_context(method)
if generation < 2:
    ours, theirs = context.Pipe()
    names = dict(source=source, method=method, generation=generation + 1, mix=mix, pipe=theirs)
    child = context.Process(target=exec, args=(source, names))
    child.start()
    theirs.close()
    if generation == 1:
        ours.send(mix.set_epoch(2))
    samples = ours.recv()
    child.join()
else:
    pipe.recv()
    samples = list(mix)
if generation:
    pipe.send(samples)
"""


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_set_epoch_reaches_workers_that_a_rank_had_already_started(method):
    mix = Mix([range(100)], [1], 3)
    exec(GENERATIONS, names := {"source": GENERATIONS, "method": method, "generation": 0, "mix": mix})
    assert (names["samples"], list(mix)) == ([6, 7, 8], [0, 1, 2])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_keeps_its_epoch_once_the_parent_has_other_mixes():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda mix: theirs.send(theirs.recv() or list(mix)), args=(three(),))
    process.start()  # This drops the parent's last reference to that Mix.
    others = [three() for _ in range(100)]
    for other in others:
        other.set_epoch(5)
    ours.send(None)
    assert ours.recv() == list(three())
    process.join()


def test_each_rank_of_the_sampler_gets_every_dataset():
    mix = Mix([Numbers(200), Numbers(200, 1)], [1, 1])
    assert 70 < len(rows_of([mix[index] for index in ShuffleSampler(mix, 0, 0, 2)], 0)) < 130


def test_a_bad_sample_is_named_by_its_dataset_and_row():
    mix = Mix([Numbers(9), {0: 1, 1: 1, 3: 1}], [3, 1])
    loader = DataLoader(mix, 4, shuffle=True, seed=0, on_error="replace")
    assert len(flat(loader)) == 12
    assert [bad["sample"] for bad in loader.stats()["bad_samples"]] == ["sample 2 of the Mix's dataset 1"]


def test_only_a_mix_takes_the_indices_of_its_shuffle():
    with pytest.raises(IndexError, match="out of range for 5 samples"):
        list(DataLoader(images(5, 0), sampler=[10**18]))
