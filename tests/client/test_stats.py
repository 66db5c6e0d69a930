import hashlib
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from PIL import Image

from feedline import DataLoader, transforms
from feedline.client import stats
from feedline.job.stopwatch import Stopwatch
from feedline.protocol.messages import Report
from feedline.sources import ImageFolder

SAMPLE_S = 0.2  # Long beside the time that a worker's other threads wait for a core on a busy machine.


class Sleeping:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(SAMPLE_S)
        return index


class Computing(Sleeping):
    def __getitem__(self, index):
        until = time.thread_time() + SAMPLE_S
        while time.thread_time() < until:
            pass
        return index


def stats_of_an_epoch(dataset, **options):
    loader = DataLoader(dataset, **options)
    list(loader)
    return loader.stats()


def check_stage(figures, stage):
    assert (figures["epoch"], figures["batches"], figures["samples"]) == (0, 4, 4)
    assert figures["stage_s"][stage] >= 2 * SAMPLE_S  # Half of the least that the four samples take.


EACH_STAGE = pytest.mark.parametrize(("dataset", "stage"), [(Sleeping(), "storage"), (Computing(), "load")])


@EACH_STAGE
def test_waiting_for_reads_is_told_from_computing(dataset, stage, on_workers):
    check_stage(stats_of_an_epoch(dataset, **on_workers), stage)


@EACH_STAGE
def test_waiting_for_reads_is_told_from_computing_without_workers(dataset, stage):
    """This needs a new process. Sleep counts as work while a child is busy, and other tests leave some."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        check_stage(trainer.submit(stats_of_an_epoch, dataset).result(), stage)


class OnAThread:
    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            for _ in range(8):
                yield pool.submit(hashlib.pbkdf2_hmac, "sha256", b"", b"", 50_000).result()[0]


class InAChild:
    def __iter__(self):
        command = [sys.executable, "-uSc", "for _ in open(0): print(sum(range(1_000_000)))"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
            for _ in range(8):
                child.stdin.write(b"\n")
                yield int(child.stdout.readline())


class ReadingOnAThread:
    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            for _ in range(8):
                yield pool.submit(time.sleep, 0.05).result() or 0


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a running child's time seen")
@pytest.mark.parametrize(
    ("stream", "verdict"),
    [(OnAThread(), "workers"), (InAChild(), "workers"), (ReadingOnAThread(), "storage")],
)
def test_work_that_is_handed_to_a_thread_or_a_child_is_not_taken_for_storage(stream, verdict):
    figures = stats_of_an_epoch(stream, batch_size=2, num_workers=1)
    assert (figures["stage_s"]["storage"] > figures["stage_s"]["load"]) == (verdict == "storage")
    assert "cache" not in figures["advice"] and "fused" not in figures["advice"]


@pytest.mark.skipif(sys.platform != "linux", reason="the cache needs Linux")
def test_a_cache_is_advised_only_for_a_dataset_that_can_use_one(tmp_path, monkeypatch):
    monkeypatch.setattr(Stopwatch, "loading_lap", lambda self: (100.0, 0.0))
    monkeypatch.setattr(stats, "_NEGLIGIBLE_WAIT", 0)
    (tmp_path / "class").mkdir()
    for number in range(2):
        Image.new("RGB", (8, 8)).save(tmp_path / "class" / f"{number}.jpg")

    def advises_cache(dataset, **options):
        loader = DataLoader(dataset, **options)
        list(loader)
        assert loader.stats()["verdict"] == "storage"
        return "cache=" in loader.stats()["advice"]

    images = ImageFolder(tmp_path, transforms.ToTensor())
    assert advises_cache(images)
    assert not advises_cache(images, cache="encoded")
    assert not advises_cache(images, fuse=False)
    assert not advises_cache(range(4))


def test_stats_are_of_the_latest_epoch():
    loader = DataLoader(range(6), batch_size=2)
    assert (loader.stats()["batches"], loader.stats()["verdict"]) == (0, None)
    list(loader)
    next(iter(loader))
    assert (loader.stats()["epoch"], loader.stats()["batches"]) == (1, 1)


@pytest.mark.parametrize(
    ("wait_s", "report", "trip", "verdict", "advice"),
    [
        (0.01, Report(load_s=3), {}, "trainer", "gain nothing"),
        (2, Report(load_s=0.1), {"finish_s": 2}, "trainer", "unpacking"),
        (
            1,
            Report(load_s=3, storage_s=1),
            {},
            "workers",
            "Add workers. Most of their time goes on loading samples",
        ),
        (1, Report(load_s=1, collate_s=2), {}, "workers", "collate function"),
        (1, Report(load_s=3), None, "workers", "set num_workers"),
        (1, Report(load_s=1, storage_s=3, cacheable=True), {}, "storage", "cache='encoded'"),
        (1, Report(storage_s=3, cacheable=True, cache="c", cache_hits=1), {}, "storage", "raise cache_bytes"),
        (1, Report(load_s=3), {"gpu_s": 0.9}, "gpu", "more workers would not help"),
        (1, Report(load_s=1), {"transfer_s": 3}, "network", "trainer's machine"),
    ],
)
def test_the_verdict_names_the_limit(monkeypatch, wait_s, report, trip, verdict, advice):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stats, "time", clock)
    if trip is not None:
        trip = SimpleNamespace(
            **{"pool": "p", "transfer_s": 0, "finish_s": 0, "gpu_s": 0, "retried": 0, "hedged": 0} | trip
        )
    meter = stats.Meter(0)
    for waited_s in (100, wait_s, wait_s):
        asked_at = clock.now
        clock.now += waited_s
        meter.count(asked_at, report, trip)
        clock.now += 1
    figures = meter.stats()
    assert (figures["first_batch_s"], figures["trainer_s"]) == pytest.approx((100, 2))
    assert figures["waited_s"] == pytest.approx(100 + 2 * wait_s)
    assert figures["verdict"] == verdict
    assert advice in figures["advice"]
    assert f"The limit: {verdict}." in str(figures)
