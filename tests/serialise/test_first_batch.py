"""Fresh processes' first batch is compared with one that a fork of the trainer makes."""

import decimal
import multiprocessing
import os
import random
import socket
import sys
import time
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq
from cluster import eventually
from PIL import Image
from probes import Probe, loader_of, seen

from feedline import DataLoader, get_worker_info, sources, transforms
from feedline.serialise.first_batch.fields import differences, fields_of

PRIVATE = {"num_workers": 2}
SAME = "was checked against a fork of the trainer, and is the same"


def in_fork():
    """Whether this is a fork of the trainer. Pickling does not carry a change to a library."""
    return hasattr(sys, "is_trainer")


@pytest.fixture(autouse=True)
def _mark_trainer(monkeypatch):
    monkeypatch.setattr(sys, "is_trainer", True, raising=False)


class Data:
    def __init__(self, look, length=8):
        self.look, self.length = look, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.look(index)


def outcome(dataset, place, batch_size=4, **options):
    with DataLoader(dataset, batch_size, **place, **options) as loader:
        list(loader)
        return loader.explain().splitlines()[2]


def test_a_lost_setting_is_an_error_that_names_the_sample(on_workers):
    def look(index):
        return {
            "noise": random.random(),
            "pid": os.getpid(),
            "size": int(decimal.Decimal(index / 2).quantize(1)),
        }

    with (
        decimal.localcontext() as context,
        DataLoader(Data(look), 4, sampler=[0, 2, 5, 6], **on_workers) as loader,
    ):
        context.rounding = decimal.ROUND_HALF_UP
        complaint = (
            r"make sample 5 differently.*batch\['size'\]\[2\] is 2 there, and 3 here.*environment variable"
        )
        with pytest.raises(RuntimeError, match=complaint):
            next(iter(loader))


def test_a_variable_that_a_service_lacks_is_an_error_unless_the_check_is_off(service, monkeypatch):
    monkeypatch.setenv("SPLIT", "val")
    dataset = Probe(lambda _: os.environ.get("SPLIT", "train"))
    with pytest.raises(RuntimeError, match=r"sample 0 differently.*'train' there, and 'val' here"):
        seen(dataset, service)
    monkeypatch.setenv("FEEDLINE_CHECK_FIRST_BATCH", "0")
    assert seen(dataset, service) == ["train"] * 4


@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"worker_init_fn": lambda worker: random.seed(worker)}])
def test_the_fork_draws_what_the_worker_drew(options, on_workers):
    own = np.random.default_rng(5)
    dataset = Data(lambda index: (random.random(), np.random.rand(), own.random()))
    assert SAME in outcome(dataset, on_workers, shuffle=True, **options)


def test_a_resumed_epoch_is_checked_with_the_generators_that_it_resumes_from():
    dataset = Data(lambda index: random.random(), length=20)
    with DataLoader(dataset, 2, **PRIVATE) as first, DataLoader(dataset, 2, **PRIVATE) as second:
        batches = iter(first)
        for _ in range(3):
            next(batches)
        second.load_state_dict(first.state_dict())
        assert next(iter(second)).tolist() == next(batches).tolist()
        assert SAME in second.explain()


@pytest.mark.parametrize(
    "look",
    [
        lambda _: int(time.time()) - (not in_fork()),
        lambda _: (os.getpid(), os.getppid(), os.urandom(4)),
        lambda _: socket.gethostname() if in_fork() else "elsewhere",
        lambda _: get_worker_info().id if in_fork() else 7,
    ],
    ids=["seconds", "process", "host", "worker"],
)
def test_a_dataset_that_does_not_repeat_itself_is_let_through(look, service):
    assert "but for the parts of it that differ each time" in outcome(Data(look), service, collate_fn=list)


def test_a_dataset_that_seldom_differs_from_itself_is_let_through(service, tmp_path, monkeypatch):
    def look(_):
        """The 41st toss comes after the first try, and after two more in each of three repeats."""
        if not in_fork():
            return True
        with open(tmp_path / "tosses", "ab") as tosses:
            tosses.write(b".")
            return tosses.tell() == 41

    monkeypatch.setattr("feedline.serialise.first_batch.fork._REPEATING_S", 20)
    assert "but for the parts of it that differ each time" in outcome(Data(look), service, collate_fn=list)


def unreadable(index):
    return Path("/absent" if in_fork() else __file__).read_text()[index]


def quietly_unreadable(index):
    try:
        return unreadable(index)
    except OSError:
        return "default"


@pytest.mark.parametrize(
    ("look", "obstacle"),
    [
        (unreadable, "could not make it (FileNotFoundError"),
        (quietly_unreadable, "cannot read all the data"),
        (lambda index: os._exit(1) if in_fork() else index, "crashed"),
    ],
)
def test_a_trainer_that_cannot_make_the_batch_says_so(look, obstacle, service):
    said = outcome(Data(look), service)
    assert "is not checked" in said
    assert obstacle in said


def test_a_stalled_fork_is_left_to_finish_its_sample_and_is_not_tried_again(service, tmp_path):
    def look(index):
        if in_fork():
            (tmp_path / f"began {index} {os.getpid()}").touch()
            (tmp_path / "gate").read_bytes()
            (tmp_path / f"ended {index}").touch()
        return index

    os.mkfifo(tmp_path / "gate")
    dataset = Data(look)
    with DataLoader(dataset, 4, **service) as loader:
        list(loader)
        (tmp_path / "gate").write_bytes(b"")
        assert "a fork of the trainer stalled" in loader.explain()
        dataset.length = 4
        list(loader)
    [began] = tmp_path.glob("began *")
    eventually(lambda: not psutil.pid_exists(int(began.name.split()[2])))
    assert [path.name for path in tmp_path.glob("ended *")] == ["ended 0"]


def test_the_fork_waits_for_the_worker_and_checks_a_job_once(service, tmp_path):
    def look(index):
        with open(tmp_path / "log", "a") as log:
            print("fork" if in_fork() else "worker", file=log)
        return index

    dataset = Data(look, length=2)
    with DataLoader(dataset, 2, **service) as loader:
        for changed in (False, False, True):
            dataset.changed = changed
            list(loader)
    checked, unchecked = ["worker"] * 2 + ["fork"] * 2, ["worker"] * 2
    assert (tmp_path / "log").read_text().split() == checked + unchecked + checked


def test_the_fork_changes_no_memory_that_the_trainer_sees(tmp_path):
    block = shared_memory.SharedMemory(create=True, size=8)
    counters = [
        np.frombuffer(multiprocessing.RawArray("B", 1 << 21), np.uint8)[5000:5001],
        np.ndarray(1, np.uint8, block.buf),
        np.memmap(tmp_path / "counter", np.uint8, "w+", shape=1),
    ]

    def count(index):
        for counter in counters:
            counter[0] += 1
        return index

    def count_by_name(index, name=block.name):
        opened = shared_memory.SharedMemory(name)
        opened.buf[1] += 1
        return index

    try:
        assert SAME in outcome(Data(count), {"num_workers": 1})
        assert [counter[0] for counter in counters] == [8, 8, 8]
        assert "opens shared memory" in outcome(Data(count_by_name), {"num_workers": 1})
        assert block.buf[1] == 8
    finally:
        block.unlink()
        counters.clear()


def test_a_value_that_depends_on_the_workers_own_writes_is_let_through(tmp_path):
    flag = multiprocessing.RawValue("i")

    def first_time(_):
        was_there = (tmp_path / "cache").exists()
        (tmp_path / "cache").touch()
        return was_there

    def next_number(_):
        return flag.value + in_fork()

    assert "has been written to since iter()" in outcome(Data(first_time), {"num_workers": 1})
    with DataLoader(Data(next_number), 4, **PRIVATE) as loader:
        batches = iter(loader)
        flag.value = 5
        next(batches)
        assert "shared memory changed" in loader.explain()


class Stream:
    def __init__(self, look):
        self.look = look

    def __iter__(self):
        return map(self.look, range(8))


def test_a_stream_is_checked(on_workers):
    assert SAME in outcome(Stream(lambda _: random.random()), on_workers)
    with pytest.raises(RuntimeError, match="make item 2 of the stream's first batch differently"):
        outcome(Stream(lambda index: index == 2 and in_fork()), on_workers)


def test_the_error_says_why_workers_are_fresh_and_how_to_get_forks():
    with pytest.raises(RuntimeError, match=r"start method is 'spawn'.*multiprocessing_context=.fork."):
        outcome(Data(lambda _: in_fork()), PRIVATE)


def test_a_resumed_stream_is_checked_from_its_place():
    stream = Stream(lambda index: index + random.random())
    with DataLoader(stream, 2, **PRIVATE) as first, DataLoader(stream, 2, **PRIVATE) as second:
        batches = iter(first)
        for _ in range(3):
            next(batches)
        second.load_state_dict(first.state_dict())
        assert next(iter(second)).tolist() == next(batches).tolist()
        assert SAME in second.explain()


def test_a_stream_that_connects_outside_python_loses_no_items():
    class Subscriber:
        def __iter__(self):
            with zmq.Context() as context, context.socket(zmq.PULL) as pull:
                pull.connect(f"tcp://127.0.0.1:{port}")
                yield from iter(pull.recv, b"")

    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        port = push.bind_to_random_port("tcp://127.0.0.1")
        with DataLoader(Subscriber(), None, num_workers=1) as loader:
            batches = iter(loader)
            push.send(b"a")
            assert next(batches) == b"a"
            for item in (b"b", b"c", b""):
                push.send(item)
            assert list(batches) == [b"b", b"c"]
            assert "a second reading could lose items" in loader.explain()


def test_a_stream_that_takes_files_is_not_read_twice(service, tmp_path):
    class Spool:
        def __iter__(self):
            for path in sorted(tmp_path.iterdir()):
                path.unlink()
                yield path.name

    for name in "abcdef":
        (tmp_path / name).touch()
    with loader_of(Spool(), service, num_workers=1) as loader:
        assert "".join(loader) == "abcdef"
        assert "a second reading could lose items" in loader.explain()


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"cache": "decoded"}])
def test_a_fused_job_is_checked(options, on_workers, tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(8):
        pixels = np.random.default_rng(number).integers(0, 255, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"a/{number}.jpg")
    recipe = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    assert SAME in outcome(sources.ImageFolder(tmp_path, recipe), on_workers, 8, **options)


def wrong_samples(found, expected, samples=3):
    return [
        each.sample for each in differences(fields_of(found, samples), fields_of(expected, samples), samples)
    ]


def test_rounding_is_allowed_for_and_nothing_more():
    floats = np.random.default_rng(0).normal(size=(3, 3, 20, 20)).astype(np.float32)
    floats[0, 0, 0, 0] = np.nan
    pixels, labels = np.full(floats.shape, 100, np.uint8), np.arange(3)

    def moved(array, place, amount):
        array = array.copy()
        array[place] += amount
        return array

    assert wrong_samples([floats * (1 + 1e-6), moved(pixels, (1, 0, 0, 0), 1)], [floats, pixels]) == []
    assert wrong_samples(moved(floats, 1, 0.01), floats) == [1]
    assert wrong_samples(moved(floats, (2, 0, 0, 0), 1), floats) == [2]
    assert wrong_samples(moved(pixels, 2, 1), pixels) == [2]
    assert wrong_samples(moved(labels, 1, 1), labels) == [1]
    assert wrong_samples(floats.astype(np.float64), floats) == [None]
    assert wrong_samples([{"a": Path(name)} for name in "xyz"], [{"a": Path(name)} for name in "xyw"]) == [2]
