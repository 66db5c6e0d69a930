"""A stream that reads a Mix follows its `set_epoch`, also in persistent workers that share no memory."""

import pytest

from feedline import DataLoader
from feedline.sources import Mix, Packed


class Stream:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


class MovesOn(Stream):
    passes = 0

    def __iter__(self):
        self.passes += 1
        self.dataset.set_epoch(self.passes)
        return super().__iter__()


@pytest.mark.parametrize("is_packed", [False, True])
def test_set_epoch_reaches_the_persistent_workers_of_a_service(service, is_packed):
    mix = Mix([[[number] for number in range(100)]], [1], length=2)
    dataset, epochs = Packed(mix, 1) if is_packed else mix, []
    with DataLoader(Stream(dataset), None, persistent_workers=True, **service) as loader:
        for epoch in (0, 1, 5):
            dataset.set_epoch(epoch)
            epochs.append([(each["input_ids"] if is_packed else each)[0] for each in loader])
    assert epochs == [[0, 1], [2, 3], [10, 11]]


def test_a_stream_may_set_the_epoch_itself(service):
    mix = Mix([range(100)], [1], length=2)
    mix.set_epoch(0)
    with DataLoader(MovesOn(mix), None, persistent_workers=True, **service) as loader:
        assert [list(loader) for _ in range(2)] == [[2, 3], [4, 5]]
