"""A replay is checked or refused, and is never a surprise."""

import dataclasses
import io
import logging
import pathlib
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import resume_datasets as sets
import torch
from cluster import eventually
from PIL import Image
from resume_datasets import Fuse, Journal, resumed, rows, saved, take

from feedline import DataLoader
from feedline.state.checksums import UNREADABLE, checksum_of_samples


class Plain:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Plain.__init__


@dataclasses.dataclass
class Holder:
    value: object


def picture(number):
    return Image.new("L", (4, 4), number)


def unread(number):
    picture(number).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


def nested(value, depth=20):
    return nested([value], depth - 1) if depth else value


def recursive(number):
    def function(depth):
        return function(depth - 1) if depth else number

    return function


FORMS = [
    recursive,
    lambda number: lambda: number,
    lambda number: lambda given=number: given,
    lambda number: lambda *, given=number: given,
    lambda number: eval(f"lambda: {number}"),
    lambda number: [number].copy,
    *(np.array, torch.tensor, Plain, Slotted, picture, unread, nested),
    lambda number: (0, {"x": torch.tensor(number)}),
    lambda number: {"x": [number], "y": torch.ones(number % 3)},
    lambda number: torch.tensor(number, dtype=torch.bfloat16, requires_grad=True),
    lambda number: torch.tensor([number, 0]).to_sparse(),
    lambda number: Holder(Plain(np.array([number]))),
    lambda number: {"label": 0, "file": pathlib.Path(str(number))},
    lambda number: {str(number), "x"},
    lambda number: bytearray([number]),
]


@pytest.mark.parametrize("form", FORMS)
def test_the_checksum_of_a_batch_depends_on_every_sample_and_on_their_order(form):
    batches = [[*range(at), 99, *range(at + 1, 8)] for at in range(8)] + [range(8), [1, 0, *range(2, 8)]]
    first, second = ([checksum_of_samples(list(map(form, batch)), 0) for batch in batches] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(batches)
    assert max(first) < UNREADABLE


def test_an_objects_checksum_is_the_same_in_every_process():
    program = (
        "from types import SimpleNamespace as Item; from feedline.state.checksums import checksum;"
        "print(checksum([Item(tags=set('abcdefg'), kind=int)], 0))"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program], env={"PYTHONHASHSEED": n}) for n in "12"]
    assert runs[0] == runs[1]


def test_checking_an_image_does_not_decode_it():
    checksum_of_samples([image := unread(7)], 0)
    assert image.tile
    assert image.getpixel((0, 0)) == 7


class Shuffled:
    def __init__(self, form, *, repeats, fuse=None):
        self.form, self.seed, self.fuse = form, 0 if repeats else None, fuse

    def __iter__(self):
        for place, number in enumerate(np.random.default_rng(self.seed).permutation(40).tolist()):
            if self.fuse:
                self.fuse.reach(place)
            yield self.form(number)


def values(batch):
    return np.array([item.value if hasattr(item, "value") else item.getpixel((0, 0)) for item in batch])


@pytest.mark.parametrize(("form", "repeats"), [(Plain, True), (Plain, False), (picture, False)])
def test_a_stream_of_objects_goes_on_after_a_death_only_if_it_repeats(form, repeats, tmp_path):
    stream = Shuffled(form, repeats=repeats, fuse=Fuse(tmp_path / "fuse", 20))
    loader = DataLoader(stream, 4, num_workers=1, collate_fn=values)
    if repeats:
        assert sorted(np.concatenate(list(loader))) == list(range(40))
    else:
        with pytest.raises(RuntimeError, match=r"gave other items when . of its batches were replayed"):
            list(loader)


@pytest.mark.parametrize(
    ("part", "reason"),
    [(threading.Lock(), "cannot pickle"), (np.broadcast_to(0, 10**9), "it holds too much")],
)
def test_items_with_no_checksum_load_but_do_not_pass_as_checked(part, reason):
    def form(number):
        (item := Plain(number)).part = part
        return item

    def make(**options):
        return DataLoader(Shuffled(form, repeats=True), 4, collate_fn=values, **options)

    take(batches := iter(first := make()), 2)
    with pytest.raises(RuntimeError, match=rf"items hold a Plain \({reason}.*trust_state=True"):
        rows(resumed(make(), saved(first)))
    assert rows(resumed(make(trust_state=True), saved(first))) == rows(batches)


@pytest.mark.parametrize("repeats", [True, False])
def test_a_stream_of_closures_goes_on_only_if_it_repeats(repeats):
    def make():
        stream = Shuffled(recursive, repeats=repeats)
        return DataLoader(stream, 4, collate_fn=lambda batch: np.array([each(1) for each in batch]))

    take(batches := iter(first := make()), 5)
    second = resumed(make(), saved(first))
    if repeats:
        assert rows(second) == rows(batches)
    else:
        with pytest.raises(RuntimeError, match="gave other items"):
            rows(second)


def test_a_samplers_objects_are_checked_too():
    class Keys(sets.Sampler):
        def __iter__(self):
            return iter(Shuffled(Plain, repeats=False))

    class Values(sets.Rows):
        def __getitem__(self, key):
            return key.value

    first, second = (DataLoader(Values(40), 4, sampler=Keys(40)) for _ in range(2))
    take(first, 3)
    with pytest.raises(RuntimeError, match="gave other indices"):
        rows(resumed(second, saved(first)))


class Noisy(sets.CountingStream):
    def __iter__(self):
        return (row + np.array([0, np.random.default_rng().random(), 0]) for row in super().__iter__())


@pytest.mark.parametrize("step", [1, 3])
def test_a_state_that_cannot_be_checked_needs_trust(step, tmp_path):
    take(batches := iter(first := DataLoader(Noisy(10), 2)), step)
    with pytest.raises(
        RuntimeError, match=r"nothing shows that its state_dict\(\) holds all.*trust_state=True"
    ):
        rows(resumed(DataLoader(Noisy(10), 2), saved(first)))
    journal = Journal(tmp_path / "read")
    trusting = resumed(DataLoader(Noisy(10, journal=journal), 2, trust_state=True), saved(first))
    assert sets.indices(trusting) == sets.indices(batches)
    assert journal.read() == list(range(2 * step, 10))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_value_that_a_checkpoint_cannot_hold_is_named_by_state_dict_alone(workers):
    class Locked(sets.SkippingStream):
        def state_dict(self):
            return {"done": self.done, "files": [0, {"lock": self.done and threading.Lock()}]}

    batches = iter(loader := DataLoader(Locked(8), 2, num_workers=workers))
    next(batches)
    with pytest.raises(TypeError, match=re.escape("stream's state_dict()['files'][1]['lock'] is a lock")):
        loader.state_dict()
    assert len(list(batches)) == 3


def test_a_samplers_state_that_cannot_be_taken_is_named_too():
    class Failing(sets.SkipsOnce):
        def state_dict(self):
            return {"done": 1 // (not self.done)}

    take(loader := DataLoader(range(8), 2, sampler=Failing(8)), 2)
    with pytest.raises(TypeError, match=r"sampler's state_dict\(\) raised ZeroDivisionError"):
        loader.state_dict()


def test_a_path_in_a_state_does_not_cause_a_replay(tmp_path):
    class InFile(sets.SkippingStream):
        def state_dict(self):
            return {"done": self.done, "file": tmp_path}

    journal = Journal(tmp_path / "read")
    take(first := DataLoader(InFile(8), 2), 3)
    rows(resumed(DataLoader(InFile(8, journal=journal), 2), saved(first)))
    assert journal.read() == [4, 5, 6, 7]


class ByRank(sets.SkippingStream):
    def __init__(self, rank, **options):
        super().__init__(draws=False, **options)
        self.rank = rank

    def numbers(self):
        return range(self.rank, 16, 2)


@pytest.fixture
def first_ranks_state(monkeypatch):
    """Returns it as the process of rank 1, of 4."""

    def state(**options):
        monkeypatch.setenv("WORLD_SIZE", "4")
        monkeypatch.setenv("RANK", "0")
        take(first := DataLoader(ByRank(0), 2, **options), 3)
        state = saved(first)
        monkeypatch.setenv("RANK", "1")
        return state

    return state


def test_ranks_that_read_the_same_stream_share_one_state_without_a_replay(first_ranks_state, tmp_path):
    state, journal = first_ranks_state(stream_shard=(0, 2)), Journal(tmp_path / "read")
    peer = DataLoader(ByRank(0, journal=journal), 2, stream_shard=(0, 2))
    assert sets.indices(resumed(peer, state)) == [[12, 14]]
    assert journal.read() == [8, 10, 12, 14]


def test_another_ranks_state_skips_as_many_of_this_ranks_batches_but_only_under_a_seed(first_ranks_state):
    second = resumed(DataLoader(ByRank(1), 2, seed=0), first_ranks_state(seed=0))
    assert sets.indices(second) == [[13, 15]]
    with pytest.raises(ValueError, match=r"it is rank 0's.*no seed.*stream_shard.*trust_state"):
        DataLoader(ByRank(1), 2).load_state_dict(first_ranks_state())
    assert sets.indices(resumed(DataLoader(ByRank(1), 2, trust_state=True), first_ranks_state())) == [
        [13, 15]
    ]


@pytest.mark.parametrize(
    ("dataset", "shard", "reason"),
    [(range(4), (0, 2), "is for streams"), (ByRank(0), 1, "two integers"), (ByRank(0), (2, 2), "from 0 to")],
)
def test_a_stream_shard_that_cannot_work_is_refused(dataset, shard, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        DataLoader(dataset, stream_shard=shard)


@pytest.fixture
def notices(monkeypatch, caplog):
    monkeypatch.setattr("feedline.streams.replay_notice._FIRST_S", 0)
    monkeypatch.setattr("feedline.streams.replay_notice._INTERVAL_S", 0)
    return lambda: re.findall(r"by reading it again: (.*) batches", caplog.text)


def test_a_long_replay_shows_its_progress(notices):
    take(first := DataLoader(sets.Stream(8), 2, seed=0), 3)
    rows(resumed(DataLoader(sets.Stream(8), 2, seed=0), saved(first)))
    assert notices() == ["1 of 3", "2 of 3", "3 of 3"]


def test_the_trainer_says_that_its_worker_is_replaying(notices, tmp_path, monkeypatch):
    class Slow(sets.Stream):
        def __iter__(self):
            eventually((tmp_path / "told").exists)
            return super().__iter__()

    def release(record):
        (tmp_path / "told").touch()
        return True

    take(first := DataLoader(sets.Stream(8), 2, seed=0, num_workers=1), 3)
    assert notices() == []
    monkeypatch.setattr(logging.getLogger("feedline"), "filters", [release])
    rows(resumed(DataLoader(Slow(8), 2, seed=0, num_workers=1), saved(first)))
    assert set(notices()) == {"up to 3"}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_another_trainer_seeded_differently_is_restored(workers, tmp_path):
    def make(seed, **options):
        stream = sets.ForgetsItsGenerator(10, **options)
        stream.generator.seed(seed)
        return DataLoader(stream, 2, num_workers=workers)

    take(batches := iter(first := make(1)), 3)
    journal = Journal(tmp_path / "read")
    state, expected = saved(first), rows(batches)
    assert rows(resumed(make(2, journal=journal), state)) == expected
    assert 0 not in journal.read()
