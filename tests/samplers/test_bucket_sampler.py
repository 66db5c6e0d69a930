"""BucketSampler's batches, alone, between ranks and from checkpoints."""

import itertools
import json

import numpy as np
import pytest
import torch

from feedline import BucketSampler, DataLoader

LENGTHS = np.random.default_rng(0).lognormal(4, 0.7, 3000).astype(int)
SIZES = np.random.default_rng(0).integers(100, 400, (300, 2))


def padding(lengths, batches):
    return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)


@pytest.mark.parametrize(
    ("sizes", "limits"),
    [
        (LENGTHS, {"batch_size": 16}),
        (LENGTHS, {"max_total": 2000}),
        (LENGTHS / 7, {"batch_size": 9, "max_total": 150.5}),
        (LENGTHS[:40], {"max_total": 10**6}),
        (np.array([0, 0, 5, 5, 5, 5, 5]), {"max_total": 10}),
    ],
)
def test_every_sample_comes_once_within_the_limits_and_with_little_padding(sizes, limits):
    batches = list(sampler := BucketSampler(sizes, **limits))
    assert (sorted(itertools.chain(*batches)), len(batches)) == (list(range(len(sizes))), len(sampler))
    assert max(map(len, batches)) <= limits.get("batch_size", np.inf)
    assert max(len(batch) * sizes[batch].max() for batch in batches) <= limits.get("max_total", np.inf)
    assert padding(sizes, batches) < 0.05


def test_batches_are_full_where_there_are_samples_to_fill_them():
    assert sorted(map(len, BucketSampler(LENGTHS, 16))) == [8] + [16] * 187
    assert len(BucketSampler(LENGTHS, max_total=2000)) < 1.15 * LENGTHS.sum() / 2000
    assert list(map(len, BucketSampler(torch.full((24,), 100), max_total=800))) == [8] * 3


@pytest.mark.parametrize("count", [2, 13, 50, 51])
def test_no_other_place_for_the_short_batch_leaves_less_padding(count):
    lengths = np.sort(np.random.default_rng(count).integers(1, 100, count) ** 3)
    cuts = ([*range(4, at + 1, 4), *range(at + count % 4, count, 4)] for at in range(0, count, 4))
    least = min(padding(lengths, np.split(np.arange(count), each)) for each in cuts)
    batches = list(BucketSampler(lengths, 4))
    assert (len(batches), padding(lengths, batches)) == (count // 4 + 1, least)


def test_images_are_grouped_by_aspect_ratio_whatever_their_size():
    sizes = np.array([(3, 4), (400, 300), (300, 400), (50, 50), (41, 30), (9, 9)])
    assert sorted(map(sorted, BucketSampler(sizes, 4))) == [[0, 2], [1, 4], [3, 5]]
    assert all(len(each) * SIZES[each].max(0).prod() <= 10**6 for each in BucketSampler(SIZES, None, 10**6))


def test_the_order_follows_from_the_seed_and_the_epoch():
    sampler, again = BucketSampler(LENGTHS, 8, seed=3), BucketSampler(LENGTHS.tolist(), 8, seed=3)
    first, second = list(sampler), list(sampler)
    again.set_epoch(1)
    assert list(again) == second
    assert list(BucketSampler(LENGTHS, 8, seed=4)) != first
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 4


def test_the_order_that_checkpoints_rely_on_never_changes():
    assert list(BucketSampler([7] * 9 + [2] * 3, 3, seed=1)) == [[6, 1, 4], [5, 2, 0], [10, 9, 11], [8, 3, 7]]


def test_any_two_samples_of_a_bucket_are_as_likely_to_meet():
    sampler, meetings = BucketSampler([1] * 6, 2), np.zeros((6, 6))
    for low, high in (sorted(batch) for _ in range(300) for batch in sampler):
        meetings[low, high] += 1
    assert 35 < meetings[np.triu_indices(6, 1)].min() <= meetings.max() < 85


def loader_of(sampler=None, **options):
    sampler = sampler or BucketSampler(LENGTHS[:200], max_total=500)
    return DataLoader(range(200), batch_sampler=sampler, **{"seed": 1, **options})


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_ranks_share_every_step_under_either_loader():
    whole = lists(loader_of())
    ours = [lists(loader_of(rank=rank, world_size=4)) for rank in range(4)]
    samplers = [BucketSampler(LENGTHS[:200], max_total=500, rank=rank, world_size=4) for rank in range(4)]
    assert [lists(torch.utils.data.DataLoader(range(200), batch_sampler=each)) for each in samplers] == ours
    assert min(map(len, whole)) < 4
    for batch, *shares in zip(whole, *ours, strict=True):
        assert all(shares) and list(itertools.chain(*shares)) == (batch * 4)[: max(len(batch), 4)]


def test_a_rank_may_come_from_the_launcher(monkeypatch):
    sampler = BucketSampler(SIZES, 50, rank="auto")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(sampler) == list(BucketSampler(SIZES, 50, rank=1, world_size=2))
    with pytest.raises(ValueError, match="so does this loader's BucketSampler"):
        iter(DataLoader(range(300), batch_sampler=sampler, seed=1, rank="auto"))


def test_batches_that_were_overtaken_come_first_on_resuming():
    whole, loader = lists(loader_of()), loader_of()
    list(itertools.islice(loader, 9))
    state = loader.state_dict()
    state["progress"]["overtaken"] = [sum(map(len, whole[:6]))]
    loader.load_state_dict(state)
    assert lists(loader) == [whole[6], *whole[9:]]


def test_torchs_workers_see_each_epoch_in_turn():
    loader = torch.utils.data.DataLoader(range(300), batch_sampler=BucketSampler(SIZES, 50), num_workers=1)
    sampler = BucketSampler(SIZES, 50)
    assert [lists(loader), lists(loader)] == [list(sampler), list(sampler)]


@pytest.mark.parametrize("options", [{}, {"seed": None}, {"on_error": "skip"}])
def test_a_checkpoint_goes_on_from_any_position_into_the_next_epoch(options):
    unbroken = loader_of(**options)
    _, second, third = (lists(unbroken) for _ in range(3))
    loader = loader_of(**options)
    next(iter(loader))
    states = [json.dumps(loader.state_dict()) for _ in loader]
    for done, state in [*enumerate(states, 1), (0, json.dumps(loader.state_dict()))]:
        (resumed := loader_of(**options)).load_state_dict(json.loads(state))
        assert lists(resumed) == (second[done:] if done else third)
        assert not done or lists(resumed) == third


def test_a_checkpoint_serves_another_number_of_ranks_and_other_workers(anywhere):
    with loader_of(rank=1, world_size=4, **anywhere) as loader:
        list(itertools.islice(loader, 9))
        state = loader.state_dict()
    for rank in range(3):
        (resumed := loader_of(rank=rank, world_size=3)).load_state_dict(state)
        assert lists(resumed) == lists(loader_of(rank=rank, world_size=3))[9:]


def test_the_first_ranks_checkpoint_serves_samplers_that_shard():
    def sharded(rank):
        return loader_of(BucketSampler(LENGTHS[:200], max_total=500, rank=rank, world_size=3))

    list(itertools.islice(first := sharded(0), 20))
    (last := sharded(2)).load_state_dict(first.state_dict())
    assert lists(last) == lists(sharded(2))[20:]


def test_resuming_pulls_no_earlier_batches_and_notices_another_sampler(monkeypatch):
    list(itertools.islice(loader := loader_of(on_error="skip"), 20))
    pulled, share_of = [], BucketSampler.share_of
    monkeypatch.setattr(BucketSampler, "share_of", lambda *given: pulled.append(1) or share_of(*given))
    (resumed := loader_of(on_error="skip")).load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert len(pulled) == 2
    (other := loader_of(BucketSampler(LENGTHS[:200], max_total=500, seed=9))).load_state_dict(
        loader.state_dict()
    )
    with pytest.raises(RuntimeError, match="not those of the checkpoint"):
        next(iter(other))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "batch_size, max_total or both"),
        (([1, 9], None, 8), "sample 1 has the length 9, which is over max_total=8"),
        (([1, float("nan")], 2), "that of sample 1 is nan"),
        (([[1, 2, 3]], 2), r"shape \(1, 3\)"),
        (([], 2), "from 1 to"),
        (([1], 0), "positive integer"),
        ((torch.utils.data.TensorDataset(), 2), "it is a TensorDataset"),
    ],
)
def test_mistaken_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BucketSampler(*arguments)


def test_passing_it_as_the_sampler_of_single_indices_is_refused():
    sampler = BucketSampler(LENGTHS, 16)
    with pytest.raises(ValueError, match="pass it as batch_sampler="):
        next(iter(DataLoader(LENGTHS, sampler=sampler)))
    assert next(iter(DataLoader(LENGTHS, sampler=sampler, batch_size=None))).ndim == 1


@pytest.mark.parametrize("length", [9, 11])
def test_the_sizes_of_another_dataset_are_refused(length):
    with pytest.raises(ValueError, match=f"has 10 sizes, but the dataset has {length} samples"):
        list(DataLoader(range(length), batch_sampler=BucketSampler(LENGTHS[:10], 2)))
