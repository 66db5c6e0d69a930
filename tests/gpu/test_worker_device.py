"""Jobs on GPU pools, private and shared."""

import logging
import os
import subprocess

import numpy as np
import psutil
import pytest
from cluster import FEEDLINE
from device_fixtures import assert_same_batches, on_host, pictures
from stand_in_gpu import HAS_DECODER

from feedline import DataLoader, get_worker_info

pytestmark = pytest.mark.skipif(not HAS_DECODER, reason="nvImageCodec is not installed")

OPTIONS = {"batch_size": 5, "shuffle": True, "seed": 3}
DECODERS = 6  # Levels of 255 by which two JPEG decoders may differ on these pictures, after a resize.


class Pids:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return os.getpid(), get_worker_info().num_workers


class Stream:
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("transport", ["", "tcp"])
def test_a_gpu_job_gives_the_cpus_batches(gpu, folder, monkeypatch, transport):
    monkeypatch.setenv("FEEDLINE_TRANSPORT", transport)
    with DataLoader(pictures(folder), **OPTIONS, num_workers=2, worker_device="cuda") as loader:
        assert "on cuda:0, within 4 GiB" in loader.explain()
        assert_same_batches(loader, DataLoader(pictures(folder), **OPTIONS), DECODERS)


def test_the_kernels_make_the_batches_and_feed_a_collate_function_too(stand_in, folder):
    def count_launches(samples):
        import stand_in_gpu

        return stand_in_gpu.opened[0].launches

    launches = list(
        DataLoader(pictures(folder), 4, collate_fn=count_launches, worker_device="auto", num_workers=1)
    )
    assert np.diff(launches).tolist() == [1, 1]


def test_a_job_has_one_context_in_a_process_that_is_no_fork(stand_in):
    with DataLoader(Pids(), num_workers=2, worker_device="cuda:1", persistent_workers=True) as loader:
        seen = {(int(pid[0]), int(count[0])) for _ in range(2) for pid, count in loader}
        _probe, worker = stand_in.openings()
        assert (seen, worker["index"]) == ({(worker["pid"], 1)}, 1)
        assert "feedline.server.private" in " ".join(psutil.Process(worker["parent"]).cmdline())
    assert not stand_in.opened, "the trainer opened the device"


def test_batch_transform_gets_arrays_on_the_device_and_returns_them_to_the_host(gpu, folder):
    def darken(batch):
        images, labels = batch
        return {"pair": (images * np.float32(0.5), labels + 1), "library": type(labels).__module__}

    on_gpu = list(DataLoader(pictures(folder), **OPTIONS, batch_transform=darken, worker_device="cuda"))
    on_cpu = DataLoader(pictures(folder), **OPTIONS, batch_transform=darken)
    assert {batch["library"] for batch in on_gpu} == {"cupy" if gpu else "numpy"}
    assert {type(field) for batch in on_gpu for field in batch["pair"]} == {np.ndarray}
    assert_same_batches((one["pair"] for one in on_gpu), (one["pair"] for one in on_cpu), DECODERS)


def test_a_torch_batch_transform_runs_on_the_device_and_follows_the_seed(gpu, folder):
    torch = pytest.importorskip("torch")
    from feedline.torch import DataLoader

    def noise(batch):
        return torch.rand_like(batch[0]), batch[0].is_cuda and batch[1].is_cuda

    options = {**OPTIONS, "num_workers": 1, "persistent_workers": True, "worker_device": "cuda"}
    with DataLoader(pictures(folder), **options, batch_transform=noise) as loader:
        first = list(loader)
        loader.set_epoch(0)
        again = list(loader)
    assert [(values.device.type, was_on_gpu) for values, was_on_gpu in first] == [("cpu", gpu)] * 3
    assert all(torch.equal(one[0], other[0]) for one, other in zip(first, again, strict=True))
    assert not torch.equal(first[0][0], first[1][0])


@pytest.mark.gpu
def test_cupys_generator_follows_the_seed_in_a_batch_transform(folder):
    def noise(batch):
        import cupy

        return cupy.random.rand(4)

    first, again = (
        np.stack(list(DataLoader(pictures(folder), **OPTIONS, batch_transform=noise, worker_device="cuda")))
        for _ in range(2)
    )
    assert (first == again).all() and len(np.unique(first)) == first.size


@pytest.mark.gpu
def test_a_batch_transform_has_cupy_on_the_default_stream_as_torch_is(folder):
    def stream(batch):
        import cupy

        return cupy.cuda.get_current_stream().ptr

    assert set(DataLoader(pictures(folder), **OPTIONS, batch_transform=stream, worker_device="cuda")) == {0}


def test_running_out_of_memory_fails_that_batch_and_leaves_the_pool_serving(gpu, folder, cluster):
    cluster.serve("--device", "cuda:0", "--gpu-memory", "8MiB", workers=2)
    sampler = [list(range(12)) * 2, [0]]  # 24 images of 0.6 MB, and then one.
    dataset = pictures(folder, size=224)
    with DataLoader(dataset, batch_sampler=sampler, worker_device="cuda", **cluster.arguments) as loader:
        batches = iter(loader)
        with pytest.raises(MemoryError, match=r"CUDA is out of memory on cuda:0.* 8 MiB.*--gpu-memory"):
            next(batches)
        assert next(batches)[0].shape == (1, 3, 224, 224)


def test_only_matching_pools_serve_a_job(stand_in, folder, cluster, caplog):
    cluster.serve(workers=1)

    def batches_by_device():
        return {pool.device: pool.batches for pool in cluster.status().pools}

    def loader(worker_device):
        return DataLoader(pictures(folder), **OPTIONS, **cluster.arguments, worker_device=worker_device)

    with pytest.raises(RuntimeError, match=r"^[^\n]*the service has no CUDA pool[^\n]*$"):
        iter(loader("cuda"))
    early = loader("auto")
    with caplog.at_level(logging.WARNING, "feedline"):
        expected = list(early)
    assert "the service has no CUDA pool" in caplog.text

    cluster.add_pool("--device", "cuda:1")
    list(early)  # It keeps the back end that it began with.
    list(loader("cpu"))
    assert batches_by_device() == {"cpu": 9, "cuda:1": 0}
    assert_same_batches(loader("auto"), expected, DECODERS)
    assert batches_by_device() == {"cpu": 9, "cuda:1": 3}


def test_a_worker_whose_gpu_has_gone_wrong_serves_nothing(stand_in, folder, cluster):
    cluster.serve("--device", "cuda", workers=1)
    stand_in.make_faulty()
    batches = iter(DataLoader(pictures(folder), 6, worker_device="cuda", **cluster.arguments))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="CUDA gives wrong results"):
            next(batches)


def test_a_gpu_that_fails_its_check_is_never_chosen(stand_in, folder, tmp_path, caplog):
    stand_in.make_faulty()
    command = [*FEEDLINE, "serve", "--bind", "tcp://127.0.0.1:0", "--key-file", tmp_path / "key"]
    served = subprocess.run([*command, "--device", "cuda:0"], capture_output=True, text=True, timeout=150)
    assert served.returncode == 1
    assert "CUDA gives wrong results" in served.stderr and served.stderr.count("\n") == 1

    loader = DataLoader(pictures(folder), **OPTIONS, num_workers=1, worker_device="auto")
    assert_same_batches(loader, DataLoader(pictures(folder), **OPTIONS))
    assert "CUDA gives wrong results" in caplog.text


def test_a_stream_may_have_one_worker_on_a_gpu_and_no_more(stand_in):
    assert [on_host(one).tolist() for one in DataLoader(Stream(), 2, worker_device="cuda")] == [
        [0, 1],
        [2, 3],
    ]
    with pytest.raises(RuntimeError, match="CUDA, but a stream"):
        iter(DataLoader(Stream(), num_workers=2, worker_device="cuda"))


@pytest.mark.parametrize(("workers", "reason"), [(0, "no worker processes"), (1, "a GPU gains only where")])
def test_auto_leaves_on_the_cpu_what_a_gpu_would_slow_down(stand_in, workers, reason):
    assert reason in DataLoader(Pids(), num_workers=workers, worker_device="auto").explain()
    assert not stand_in.openings()


def test_doctor_checks_each_gpu_and_fails_if_one_is_wrong(stand_in):
    def doctor():
        return subprocess.run([*FEEDLINE, "doctor"], capture_output=True, text=True, timeout=150)

    healthy = doctor()
    assert (healthy.returncode, healthy.stdout.count("matches the CPU")) == (0, 2)
    assert "cuda:1         Stand-in, 16 GiB, capability 9.0" in healthy.stdout
    stand_in.make_faulty()
    faulty = doctor()
    assert (faulty.returncode, faulty.stdout.count("FAILED: CUDA gives wrong results")) == (1, 2)
