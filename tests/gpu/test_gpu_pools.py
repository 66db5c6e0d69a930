"""A service's GPU pools, where each job has CPU workers and one process for its GPU stage."""

import logging
import os
import subprocess
import time

import numpy as np
import psutil
import pytest
from cluster import FEEDLINE, eventually
from device_fixtures import OPTIONS, assert_same_batches, cut_short, picture, pictures, write_folder

from feedline import DataLoader, sources, transforms


def on_gpu_pool(cluster, dataset, **options):
    return DataLoader(dataset, **options, worker_device="cuda", **cluster.arguments)


def test_a_gpu_pool_gives_the_cpus_batches_however_they_travel(gpu, folder, cluster, monkeypatch):
    cluster.serve("--device", "cuda:0", workers=2)
    dataset = pictures(folder, transforms.RandomErasing(), transforms.ChannelsLast(), size=96)
    expected = list(DataLoader(dataset, **OPTIONS))
    for transport, device in (("", None), ("tcp", None), ("", "cuda")):
        monkeypatch.setenv("FEEDLINE_TRANSPORT", transport)
        with on_gpu_pool(cluster, dataset, **OPTIONS, device=device) as loader:
            batches = list(loader)
            assert_same_batches(batches, expected)
            assert batches[0][0].strides == expected[0][0].strides
            assert (loader.stats()["gpu_decoded"], loader.stats()["cpu_decoded"]) == (9, 3)


def test_damage_and_memory_fail_one_batch_and_leave_the_pool_serving(gpu, cluster, tmp_path):
    cluster.serve("--device", "cuda:0", "--gpu-memory", "8MiB", workers=2)
    root = write_folder(tmp_path / "files", [picture(0), cut_short(picture(1))])
    dataset = sources.ImageFolder(
        root, transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    )
    # Each image takes 0.6 MB, so these fit one at a time, and the last without scratch memory.
    fitting = [[0] * count for count in range(7, 14)]
    batches = iter(on_gpu_pool(cluster, dataset, batch_sampler=[[0] * 24, [0, 1], *fitting]))
    with pytest.raises(MemoryError, match=r"CUDA is out of memory on cuda:0.* 8 MiB.*--gpu-memory"):
        next(batches)
    with pytest.raises(OSError, match=r"001\.jpg"):
        next(batches)
    assert_same_batches(batches, DataLoader(dataset, batch_sampler=fitting))


def test_the_stage_is_one_fresh_process_with_several_batches_in_flight(stand_in, folder, cluster):
    def in_flight(batch):
        import stand_in_gpu

        time.sleep(0.3)  # The workers get ahead.
        return os.getpid(), max(len(stream.queue) for stream in stand_in_gpu.cuda.streams.values()) > 0

    server = cluster.serve("--device", "cuda:1", workers=3)
    options = {"batch_transform": in_flight, "num_workers": 3, "persistent_workers": True}
    with on_gpu_pool(cluster, pictures(folder), batch_size=2, **options) as loader:
        pids, had_more_queued = zip(*loader, strict=True)
        _probe, stage = stand_in.openings()
        assert (set(pids), stage["index"], stage["parent"]) == ({stage["pid"]}, 1, server.pid)
    assert any(had_more_queued)


def test_batch_transform_runs_on_the_pools_gpu_and_returns_to_the_host(gpu, folder, cluster):
    def darken(batch):
        return (
            batch[0] * np.float32(np.random.rand()),
            batch[1],
            np.array(type(batch[1]).__module__ == "cupy"),
        )

    cluster.serve("--device", "cuda:0", workers=2)
    on_gpu = list(on_gpu_pool(cluster, pictures(folder), **OPTIONS, batch_transform=darken))
    on_cpu = DataLoader(pictures(folder), **OPTIONS, batch_transform=darken)
    assert {(type(batch[0]), bool(batch[2])) for batch in on_gpu} == {(np.ndarray, gpu)}
    assert_same_batches((one[:2] for one in on_gpu), (one[:2] for one in on_cpu))


def test_a_stage_that_dies_is_replaced_and_no_batch_changes(stand_in, folder, cluster):
    cluster.serve("--device", "cuda:0", workers=1)
    options = {"batch_size": 1, "seed": 2, "num_workers": 1}
    batches = iter(on_gpu_pool(cluster, pictures(folder), **options))
    first = next(batches)
    psutil.Process(stand_in.openings()[-1]["pid"]).kill()
    assert_same_batches([first, *batches], DataLoader(pictures(folder), **options))
    assert len(stand_in.openings()) == 3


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
    # The trainer may have a batch before the dispatcher has heard of it.
    eventually(lambda: batches_by_device() == {"cpu": 9, "cuda:1": 0})
    assert_same_batches(loader("auto"), expected)
    eventually(lambda: batches_by_device() == {"cpu": 9, "cuda:1": 3})


def test_a_gpu_that_has_gone_wrong_makes_no_batch_and_starts_no_pool(stand_in, folder, cluster, tmp_path):
    cluster.serve("--device", "cuda", workers=1)
    stand_in.make_faulty()
    batches = iter(on_gpu_pool(cluster, pictures(folder), batch_size=6))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="CUDA gives wrong results"):
            next(batches)

    command = [*FEEDLINE, "serve", "--bind", "tcp://127.0.0.1:0", "--key-file", tmp_path / "key"]
    served = subprocess.run([*command, "--device", "cuda:0"], capture_output=True, text=True, timeout=150)
    assert served.returncode == 1
    assert "CUDA gives wrong results" in served.stderr and served.stderr.count("\n") == 1
