"""Checkpoints and ranks with Gluon's samplers."""

import itertools
import json

import numpy as np
import pytest
from gluon_batches import numbers

from feedline.gluon import DataLoader
from feedline.sources import Mix

ROWS = list(range(11))
PLACES = {
    "in-process": {},
    "threads": {"num_workers": 2, "thread_pool": True},
    "threads, ahead": {"num_workers": 2, "thread_pool": True, "auto_reload": True},
    "workers, ahead": {"num_workers": 1, "auto_reload": True},
}


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("last_batch", ["keep", "rollover"])
def test_every_state_goes_on_with_the_next_batch(last_batch, seed, place):
    def make():
        return DataLoader(ROWS, 4, shuffle=True, last_batch=last_batch, seed=seed, **PLACES[place])

    first, epochs, states = make(), [], []
    for epoch in range(3):
        states.append((epoch, 0, saved(first)))
        epochs.append([])
        for batch in first:
            epochs[epoch] += numbers([batch])
            states.append((epoch, len(epochs[epoch]), saved(first)))
    assert first.stats()["epoch"] == 2
    for epoch, step, state in states[: -len(epochs[2]) - 1]:
        np.random.seed(step)
        second, third = make(), make()
        second.load_state_dict(state)
        rest = numbers(itertools.islice(second, int(step + 1 < len(epochs[epoch]))))
        third.load_state_dict(saved(second))
        assert rest + numbers(third) == epochs[epoch][step:]
        assert seed is None or numbers(third) == epochs[epoch + 1]


@pytest.mark.parametrize("last_batch", ["keep", "discard", "rollover"])
def test_ranks_join_into_the_global_batch_and_resume_on_one(last_batch):
    def make(size, **ranks):
        return DataLoader(ROWS, size, shuffle=True, last_batch=last_batch, seed=3, tail="exact", **ranks)

    whole, ranks = make(4), [make(2, rank=rank, world_size=2) for rank in range(2)]
    for _ in range(3):
        assert [len(loader) for loader in ranks] == [len(whole)] * 2
        assert [one + other for one, other in zip(*map(numbers, ranks), strict=True)] == numbers(whole)
    next(iter(ranks[1]))
    alone = make(4)
    alone.load_state_dict(saved(ranks[1]))
    assert [numbers(alone), numbers(alone)] == [numbers(whole)[1:], numbers(whole)]


@pytest.mark.parametrize("seed", [None, 3])
def test_a_shuffled_mix_seeks_past_what_was_rolled_over(seed):
    def make():
        mix = Mix([range(900), range(1000, 1050)], [3, 1], 700)
        return DataLoader(mix, 90, shuffle=True, last_batch="rollover", seed=seed)

    first, second = make(), make()
    numbers(first)
    batches = iter(first)
    numbers(itertools.islice(batches, 5))
    second.load_state_dict(saved(first))
    assert [numbers(second), numbers(second)] == [numbers(batches), numbers(first)]
