import itertools
import mmap
import multiprocessing
import os
from multiprocessing import shared_memory
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from probes import Probe, loader_of, seen, snapshot_of

from feedline.protocol.memory import MemoryMap
from feedline.serialise.memory import mirror
from feedline.serialise.memory.buffers import lay_out
from feedline.system import mapped_regions
from feedline.system.shared_memory import create_holding

PRIVATE = {"num_workers": 2}


@pytest.fixture
def mapped(tmp_path):
    def open_as(mode):
        np.arange(1 << 20, dtype=np.int32).tofile(tmp_path / "data")
        return np.memmap(tmp_path / "data", np.int32, mode, offset=40, shape=(1000, 1000))

    return open_as


@pytest.fixture(params=["with /proc", "without"])
def any_system(request, monkeypatch, tmp_path):
    if request.param == "without":
        monkeypatch.setattr(mapped_regions, "PROCESS_FOLDER", os.fspath(tmp_path / "absent"))


@pytest.mark.parametrize("mode", ["r", "r+", "w+"])
def test_a_memmap_and_its_views_travel_by_path(mapped, mode, on_workers, any_system):
    array = mapped(mode)
    if mode == "w+":
        array[:] = np.arange(1000)
    views = [array, array[5:, ::-3], np.asarray(array).T, array[7]]
    dataset = Probe(lambda views: [(type(v), v.flags.writeable, v[3].tolist()) for v in views], views)
    assert snapshot_of(dataset, private=False).size < array.nbytes / 20
    assert seen(dataset, on_workers)[0] == dataset[0]


def test_a_copy_on_write_memmap_brings_the_trainers_changes(mapped, on_workers):
    array = mapped("c")
    dataset = Probe(lambda array: int(array[0, 0]), array)
    assert snapshot_of(dataset).size < array.nbytes / 20
    assert seen(dataset, on_workers)[0] == 10
    array[0, 0] = -1
    assert seen(dataset, on_workers)[0] == -1


def test_a_memmap_outlives_the_replacement_of_its_file(mapped, on_workers):
    array = mapped("r")
    os.unlink(array.filename)
    np.zeros(1 << 20, np.int32).tofile(array.filename)
    assert seen(Probe(lambda array: int(array[0, 1]), array), on_workers)[0] == 11


def test_a_workers_write_reaches_a_mapped_file(mapped, on_workers):
    array = mapped("r+")
    seen(Probe(lambda array: array[2].fill(7), array), on_workers)
    assert (array[2] == 7).all()


def test_many_views_of_one_array_travel_once_and_still_share_it(on_workers):
    array, tensor = np.arange(1 << 18), torch.arange(1 << 18)
    views = [array[start:] for start in range(50)] + [array[start::2] for start in range(50)]
    views += [array[start : start + 4000] for start in range(500)]
    others = [torch.from_numpy(view) for view in views[:50]] + [tensor[start:] for start in range(50)]
    assert snapshot_of(Probe(len, views + others)).size < 2.2 * array.nbytes
    dataset = Probe(lambda v: ([int(one.sum()) for one in v], np.shares_memory(v[0], v[51])), views)
    assert seen(dataset, on_workers)[0] == dataset[0]


def test_shared_values_are_current_at_each_epoch_of_persistent_workers(on_workers):
    block = shared_memory.SharedMemory(create=True, size=8)
    names = shared_memory.ShareableList([0])
    held = [
        multiprocessing.Value("i"),
        multiprocessing.RawValue("d"),
        multiprocessing.Array("i", 3),
        np.frombuffer(multiprocessing.RawArray("q", 4), np.int64)[1::2],
        torch.zeros(2).share_memory_(),
        block,
        names,
    ]

    def look(held):
        return [
            held[0].value,
            held[1].value,
            held[2][1],
            held[3][1],
            held[4][1].item(),
            held[5].buf[1],
            held[6][0],
        ]

    try:
        with loader_of(Probe(look, held), on_workers, persistent_workers=True) as loader:
            for epoch in (1, 2, 1):
                held[0].value = held[1].value = held[2][1] = held[3][1] = held[4][1] = epoch
                block.buf[1] = names[0] = epoch
                assert list(loader) == [[epoch] * 7] * 4
    finally:
        for one in (block, names.shm):
            one.close()
            one.unlink()


def test_a_large_shared_array_is_current_at_each_epoch_of_persistent_workers(on_workers, any_system):
    array = np.frombuffer(multiprocessing.RawArray("B", 1 << 21), np.uint8)
    with loader_of(Probe(lambda array: int(array[-1]), array), on_workers, persistent_workers=True) as loader:
        for epoch in (1, 2):
            array[-1] = epoch
            assert list(loader) == [epoch] * 4


def count(counter):
    for _ in range(500):
        with counter.get_lock():
            counter.value += 1


def test_private_workers_writes_to_shared_memory_are_kept():
    counter, tensor = multiprocessing.Value("i"), torch.zeros(3).share_memory_()
    seen(Probe(count, counter, length=40), PRIVATE)
    seen(Probe(lambda tensor: tensor.fill_(5).tolist(), tensor), PRIVATE)
    assert (counter.value, tensor.tolist()) == (20_000, [5, 5, 5])


@pytest.mark.parametrize("size", [1, 1 << 21])
def test_a_shared_service_refuses_a_write_to_shared_memory(service, size):
    array = np.frombuffer(multiprocessing.RawArray("B", size), np.uint8)
    with pytest.raises(RuntimeError, match="wrote to a value in shared memory"):
        seen(Probe(lambda array: array.fill(1), array), service)


class Marks:
    def __init__(self, size, marked):
        self.flags, self.marked = multiprocessing.RawArray("b", size), marked

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 19:
            self.flags[self.marked] = 1
        return index


@pytest.mark.parametrize("marked", [0, 12_345_678, -1])
def test_a_late_write_of_one_byte_to_large_shared_memory_is_refused(service, marked):
    with loader_of(Marks(1 << 25, marked), service) as loader:
        batches = iter(loader)
        assert [next(batches) for _ in range(19)] == list(range(19))
        with pytest.raises(RuntimeError, match="wrote to a value in shared memory"):
            next(batches)


def copies_of(size):
    descriptor = create_holding("test", [bytes(size)])
    copies = [np.asarray(MemoryMap(descriptor, copy_on_write=True))[100:] for _ in range(2)]
    os.close(descriptor)
    return copies


def test_only_written_pages_are_compared(monkeypatch):
    (copy, expected), compared = copies_of(1 << 24), []
    differing = mirror.differing_blocks
    monkeypatch.setattr(mirror, "differing_blocks", lambda a, b: compared.append(len(a)) or differing(a, b))
    watched = mirror.Mirror([copy], [expected])
    copy[1 << 23] = copy.sum()  # It reads every page, and writes to one what is there already.
    watched.refuse_writes()
    assert compared == [mmap.PAGESIZE]


@pytest.mark.parametrize("size", [200, 1 << 20])
def test_a_write_between_batches_is_refused_on_any_system(size, any_system):
    copy, expected = copies_of(size)
    watched = mirror.Mirror([copy], [expected])
    watched.refuse_writes()
    copy[-1] = 1
    for notice in (watched.refuse_writes, lambda: watched.update([(0, [len(copy) - 1], [b"0"])])):
        with pytest.raises(RuntimeError, match="wrote to a value in shared memory"):
            notice()


@pytest.fixture
def steady_clock(monkeypatch):
    """Each comparison takes a millisecond. After one in which the trainer was stalled, it would skip some."""
    monkeypatch.setattr(mirror, "time", SimpleNamespace(monotonic=itertools.count(1000, 0.001).__next__))


def test_the_trainers_write_to_large_shared_memory_is_seen_within_the_epoch(service, steady_clock):
    array = np.frombuffer(multiprocessing.RawArray("B", 1 << 21), np.uint8)
    with loader_of(Probe(lambda array: array[[5, -1]].tolist(), array, length=40), service) as loader:
        batches = iter(loader)
        for values in ([0, 0], [1, 2], [0, 3]):
            array[[5, -1]] = values
            assert [next(batches) for _ in range(12)][-1] == values


def test_a_change_too_large_to_send_is_reported_and_seen_in_the_next_epoch(service, steady_clock):
    array = np.frombuffer(multiprocessing.RawArray("B", 1 << 21), np.uint8)
    dataset = Probe(lambda array: int(array[-1]), array, length=20)
    with loader_of(dataset, service, persistent_workers=True) as loader:
        batches = iter(loader)
        array[:] = 1
        with pytest.warns(RuntimeWarning, match="only in the next epoch"):
            list(batches)
        assert list(loader) == [1] * 20


def test_a_managers_proxy_works_privately_and_is_refused_by_name_on_a_service(service):
    with multiprocessing.get_context("spawn").Manager() as manager:
        dataset = Probe(lambda log: log.append(1), manager.list())
        seen(dataset, PRIVATE)
        assert list(dataset.held) == [1] * 4
        with pytest.raises(TypeError, match=r"dataset\.held \(a ListProxy\).*Manager"):
            seen(dataset, service)


@pytest.mark.parametrize(
    ("mode", "elsewhere", "complaint"),
    [("r", None, "cannot be opened"), ("r", 1 << 23, "has 8,388,608 bytes"), ("r+", 1 << 22, "mode='r'")],
)
def test_a_machine_without_the_mapped_file_says_so(mapped, mode, elsewhere, complaint):
    array = mapped(mode)
    [window] = lay_out([array.data.cast("B")], private=False)[0].windows
    os.unlink(array.filename)
    if elsewhere:
        array.filename.write_bytes(bytes(elsewhere))
    with pytest.raises((FileNotFoundError, ValueError), match=complaint):
        window.map()


def test_the_default_dtype_reaches_the_workers(on_workers):
    torch.set_default_dtype(torch.float64)
    try:
        assert seen(Probe(lambda _: torch.zeros(1).dtype), on_workers)[0] == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchvisions_return_type_reaches_the_workers():
    from torchvision import tv_tensors

    probe = Probe(lambda _: type(tv_tensors.Mask(torch.zeros(2, 2)) + 1).__name__)
    with tv_tensors.set_return_type("TVTensor"):
        assert seen(probe, {"num_workers": 1})[0] == "Mask"
