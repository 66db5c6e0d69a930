"""`device=`: batches that are on the trainer's GPU when it gets them."""

import collections
import copy
import ctypes
import dataclasses
import threading

import numpy as np
import pytest
import torch
from cluster import eventually
from device_fixtures import assert_same_batches, on_host, pictures

import feedline
import feedline.torch
from feedline import transforms
from feedline.client.courier import Courier
from feedline.job.devices import bridges
from feedline.transforms.cuda import cupy_device
from feedline.transforms.cuda.device import DeviceError

OPTIONS = {"batch_size": 5, "shuffle": True, "seed": 3}
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    values: object
    name: str


def rows(count):
    return [np.full(1000, number, np.float32) for number in range(count)]


@pytest.mark.parametrize("loader_class", [feedline.DataLoader, feedline.torch.DataLoader])
def test_delivered_batches_have_the_bits_of_the_hosts(service, gpu, anywhere, folder, loader_class):
    dataset = pictures(folder, transforms.Normalize(0.4, 0.2), transforms.RandomErasing())
    with loader_class(dataset, **OPTIONS, **anywhere, device="cuda") as loader:
        batches = list(loader)
    assert_same_batches(batches, loader_class(dataset, **OPTIONS))
    assert {int(field.__dlpack_device__()[0]) for batch in batches for field in batch} == {2 if gpu else 1}


def test_images_travel_as_uint8_through_the_same_pinned_buffers(stand_in, folder):
    loader = feedline.DataLoader(pictures(folder, size=96), 4, num_workers=1, device="cuda")
    assert "as uint8" in loader.explain()
    collections.deque(loader, 0)
    [device] = stand_in.opened
    sent, buffers = device.bytes_in, device.pinned_buffers
    collections.deque(loader, 0)
    assert 1 <= (device.bytes_in - sent) / (12 * 3 * 96 * 96) < 1.2
    assert device.pinned_buffers == buffers


def test_the_next_two_batches_are_delivered_while_the_trainer_works(stand_in):
    batches = iter(feedline.DataLoader(rows(9), num_workers=2, prefetch_factor=3, device="cuda"))
    [device] = stand_in.opened
    before = device.bytes_in
    eventually(lambda: len(batches._run.arrived) == 6)
    next(batches)
    eventually(lambda: device.bytes_in - before >= 3 * 4000)
    assert sum(arrival._sent for arrival in list(batches._run.arrived.values())) == 2


@pytest.mark.parametrize("take", [lambda array: array[3:], torch.from_dlpack])
def test_memory_is_not_reused_while_a_view_or_another_stream_may_read_it(stand_in, take):
    courier = Courier(bridges.Bridge(0))
    [device] = stand_in.opened
    arrays = iter(rows(5))
    kept = take(courier.send(next(arrays))())
    dropped = courier.send(next(arrays))()

    # A read that the trainer has queued on a stream of its own, which only a wait for the device runs.
    seen, address, others = np.empty_like(dropped), dropped.ctypes.data, [None]
    device.synchronize_all = lambda: (
        others and [others.pop(), ctypes.memmove(seen.ctypes.data, address, 4000)]
    )
    del dropped
    later = [courier.send(array)() for array in arrays]
    assert address in [array.ctypes.data for array in later], "dropped memory is never used again"
    assert (set(on_host(kept)), set(seen)) == ({0}, {1})


@pytest.mark.gpu
def test_a_busy_stream_still_reads_the_batch_that_it_was_given():
    sums, stream = [], torch.cuda.Stream()
    for batch in feedline.torch.DataLoader(rows(40), num_workers=2, device="cuda"):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            sums.append(batch.sum())
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [1000 * number for number in range(40)]


def test_a_trainer_that_drops_its_batches_holds_a_few_at_most(stand_in):
    used = [stand_in.opened[0].used for _ in feedline.DataLoader(rows(40), num_workers=1, device="cuda")]
    assert max(used) <= 6 * 4000


def test_torch_batches_keep_their_containers_types_and_layouts(gpu):
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = [images, images.bfloat16(), images > 0.5, images[:, :, ::2], torch.tensor(7), torch.empty(0, 3)]
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    original = {"all": tensors, "pair": Pair(Record(images, "x"), np.ones(2)), "packed": packed}
    [batch] = feedline.torch.DataLoader([0], collate_fn=lambda _: original, device="cuda")

    for moved, tensor in zip(batch["all"], tensors, strict=True):
        assert (moved.is_cuda, moved.dtype) == (gpu, tensor.dtype) and torch.equal(moved.cpu(), tensor)
    record, array = batch["pair"].first, batch["pair"].second
    assert (record.name, record.values.stride(), type(array)) == ("x", images.stride(), np.ndarray)
    assert record.values.data_ptr() != images.data_ptr() == original["pair"].first.values.data_ptr()
    assert (batch["packed"].data.is_cuda, batch["packed"].batch_sizes.is_cuda) == (gpu, False)


def test_numpy_batches_leave_behind_only_what_a_gpu_cannot_hold(gpu):
    numbers = [np.arange(3, dtype=">i4"), np.array(True), np.empty((0, 2)), np.arange(6)[::-2]]
    names = np.array(["a", "b"])
    [(moved, kept)] = feedline.DataLoader([0], collate_fn=lambda _: (numbers, names), device="cuda:0")
    assert [on_host(torch.from_dlpack(one)).tolist() for one in moved] == [one.tolist() for one in numbers]
    assert kept is names


def test_an_error_in_delivery_keeps_its_place_and_the_epoch_goes_on(stand_in):
    samples = [np.zeros(size, np.uint8) for size in (10, 10, 1 << 20, 10)]
    batches = iter(feedline.DataLoader(samples, num_workers=1, prefetch_factor=4, device="cuda"))
    stand_in.opened[0]._limit = 1 << 19
    eventually(lambda: len(batches._run.arrived) == 4)
    assert [next(batches).size for _ in range(2)] == [10, 10]
    with pytest.raises(MemoryError, match="CUDA"):
        next(batches)
    assert [batch.size for batch in batches] == [10]


def test_without_cupy_torch_copies_the_batches_and_says_so(stand_in, folder, monkeypatch, caplog):
    def missing(index):
        raise DeviceError("CUDA needs CuPy")

    monkeypatch.setattr(cupy_device, "CupyDevice", missing)
    monkeypatch.setattr(bridges, "torch_gpu", lambda index: torch.device("meta"))
    images, labels = next(iter(feedline.torch.DataLoader(pictures(folder), 2, device="cuda")))
    assert (images.is_meta, labels.is_meta, images.dtype) == (True, True, torch.float32)
    assert "without overlap, because CUDA needs CuPy" in caplog.text
    with pytest.raises(DeviceError, match="CuPy"):
        iter(feedline.DataLoader([1], device="cuda"))


def test_a_gpu_that_finishes_batches_wrongly_is_not_trusted_with_them(stand_in, folder, caplog):
    stand_in.make_faulty()
    loader = feedline.torch.DataLoader(pictures(folder), **OPTIONS, device="cuda")
    assert_same_batches(loader, feedline.DataLoader(pictures(folder), **OPTIONS))
    assert "CUDA gives wrong results" in caplog.text


def test_closing_ends_the_thread_and_a_copy_opens_its_own_device(stand_in):
    before = set(threading.enumerate())
    with feedline.DataLoader(rows(2), device="cuda") as loader:
        batches = list(loader)
        list(copy.deepcopy(loader))
    eventually(lambda: set(threading.enumerate()) <= before)
    assert (len(stand_in.opened), [batch[0, 0] for batch in batches]) == (2, [0, 1])


def test_a_fork_is_told_that_it_cannot_use_the_device(stand_in, monkeypatch):
    batches = iter(feedline.DataLoader(rows(2), device="cuda"))
    with monkeypatch.context() as in_child, pytest.raises(DeviceError, match="a fork cannot use it"):
        in_child.setattr("os.getpid", lambda: -1)
        next(batches)


def test_any_other_device_of_torchs_is_left_to_torch():
    [batch] = feedline.torch.DataLoader([{"x": 1.0, "name": "a"}], device=torch.device("meta"))
    assert (batch["x"].is_meta, batch["name"]) == (True, ["a"])
    with pytest.raises(ValueError, match="not one of torch's devices"):
        feedline.torch.DataLoader([1], device="gpu")


def test_a_subclass_may_keep_a_device_of_its_own():
    class Loader(feedline.torch.DataLoader):
        def __init__(self, dataset):
            self.device = self._device = "meta"
            super().__init__(dataset)

    loader = Loader([1])
    assert (loader.device, next(iter(loader)).is_cpu) == ("meta", True)
