"""One loader's trouble stays its own."""

import numpy as np
import psutil
import pytest
from cluster import eventually, run_script
from service_datasets import Blocks, Endless, ReadsWhenLoaded, labels_of

from feedline import DataLoader

linux_only = pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="sets another process's limit")


def test_a_dataset_that_reads_a_file_when_loaded_is_loaded_for_each_epoch(on_workers, tmp_path):
    path, on_workers = tmp_path / "text", {**on_workers, "multiprocessing_context": "spawn"}
    loader = DataLoader(ReadsWhenLoaded(path), batch_size=None, **on_workers)
    for text in ("first", "second"):
        path.write_text(text)
        assert set(loader) == {text}
    path.write_text("third")
    assert set(DataLoader(ReadsWhenLoaded(path), batch_size=None, **on_workers)) == {"third"}


def test_a_dataset_that_is_slow_to_load_holds_up_no_other(cluster, tmp_path):
    cluster.serve(workers=1)
    slow = iter(DataLoader(ReadsWhenLoaded(tmp_path / "text"), batch_size=None, **cluster.arguments))
    eventually((tmp_path / "text.asked").exists)
    assert labels_of(DataLoader(Blocks(9), **cluster.arguments)) == list(range(9))
    (tmp_path / "draft").write_text("late")
    (tmp_path / "draft").rename(tmp_path / "text")
    assert set(slow) == {"late"}


def test_a_stuck_import_ends_with_its_loader(tmp_path):
    packages = tmp_path / "user" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "sticky.py").write_text(
        "import os, time\n"
        "if os.getpid() != int(os.environ['TRAINER']):\n"
        "    open('stuck', 'w').close()\n"
        "    time.sleep(1000)\n"
        "def collate(samples): return samples\n"
    )
    source = f"""
        import os, site, sys, time
        site.USER_SITE = {str(packages)!r}  # Which makes it an installed library.
        sys.path.append(site.USER_SITE)
        os.environ["TRAINER"] = str(os.getpid())
        import feedline, multiprocessing, sticky
        multiprocessing.set_start_method("spawn")  # A fork of the trainer imports nothing.
        other = feedline.DataLoader(range(2), batch_size=2, num_workers=1)
        print(*other)
        with feedline.DataLoader(range(4), num_workers=1, collate_fn=sticky.collate) as stuck:
            batches = iter(stuck)
            while not os.path.exists("stuck"):
                time.sleep(0.01)
            behind = iter(feedline.DataLoader(range(3), batch_size=3, num_workers=1))
        print(*behind, *other)
    """
    assert run_script(tmp_path, source) == "[0 1]\n[0 1 2] [0 1]\n"


@linux_only
def test_a_deep_prefetch_does_not_use_up_the_pools_descriptors(cluster):
    server = cluster.serve(workers=1)
    server.rlimit(psutil.RLIMIT_NOFILE, (200, 200))
    with DataLoader(Blocks(400, 20_000), prefetch_factor=400, **cluster.arguments) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: cluster.status().pools[0].batches == 400)
        assert labels_of(batches) == list(range(1, 400))


@linux_only
def test_a_pool_that_is_out_of_descriptors_says_so_and_recovers(cluster):
    server = cluster.serve(workers=1)
    with DataLoader(Blocks(4), **cluster.arguments) as loader:
        assert labels_of(loader) == [0, 1, 2, 3]
        limits = server.rlimit(psutil.RLIMIT_NOFILE)
        server.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(RuntimeError, match="Too many open files"):
            list(loader)
        server.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert labels_of(loader) == [0, 1, 2, 3]


def test_a_trainer_that_is_out_of_descriptors_is_told(tmp_path):
    source = """
        import contextlib, os, resource, numpy as np, feedline
        batches = iter(feedline.DataLoader([np.zeros(50_000)] * 50, num_workers=1))
        next(batches)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        hoard, kept = [], []
        try:
            for batch in batches:
                kept.append(batch)  # So the slots that the trainer has already mapped cannot suffice.
                with contextlib.suppress(OSError):
                    while True:
                        hoard.append(os.dup(1))
        except OSError as error:
            print(error)
        list(map(os.close, hoard))
    """
    assert "raise `ulimit -n`" in run_script(tmp_path, source)


def test_a_streams_workers_spread_over_the_pools(cluster, monkeypatch):
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "tcp")
    monkeypatch.setattr("feedline.client.transport.pool_links._GATHER_S", 60)
    pools = [cluster.serve(workers=1), cluster.add_pool()]
    for _ in range(3):
        with DataLoader(Endless(), batch_size=None, num_workers=4, **cluster.arguments) as loader:
            batches = iter(loader)
            workers = {next(batches) for _ in range(4)}
            assert [len(workers & {child.pid for child in pool.children(True)}) for pool in pools] == [2, 2]


def test_a_loader_that_is_closed_and_used_again_leaks_no_descriptors():
    loader = DataLoader(range(2), num_workers=np.int64(1))
    counts = []
    for _ in range(12):
        with loader:
            assert len(list(loader)) == 2
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[1] + 2
