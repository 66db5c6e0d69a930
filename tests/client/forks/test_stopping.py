"""Users' code may write files, so it is neither run twice at once nor killed in the middle of a sample."""

import logging
import multiprocessing.util
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from cluster import eventually, is_gone, script_command

from feedline import DataLoader
from feedline.client import service_iterator
from feedline.client.transport import stragglers


class Journal:
    """Notes when each sample begins and ends. Those from `slow` on take `seconds`."""

    def __init__(self, folder, *, length=40, slow=range(4, 40), seconds=0.5):
        self.path, self.length, self.slow, self.seconds = folder / "journal", length, slow, seconds
        self.path.touch()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.note(f"begin {index}")
        time.sleep(self.seconds * (index in self.slow))
        self.note(f"end {index}")
        return index

    def note(self, line):
        with self.path.open("a") as file:
            print(line, file=file)

    def noted(self, word):
        lines = map(str.split, self.path.read_text().splitlines())
        return sorted(int(index) for first, index in lines if first == word)


@pytest.fixture(params=["forks", "spawn", "service"])
def where(request):
    if request.param == "service":
        return {"num_workers": 1, **request.getfixturevalue("service")}
    return {"num_workers": 1, "multiprocessing_context": None if request.param == "forks" else "spawn"}


@pytest.mark.parametrize("way_out", ["break", "close"])
def test_a_worker_finishes_its_sample_and_begins_no_other(tmp_path, where, way_out):
    dataset = Journal(tmp_path, length=24, slow=range(12, 24))
    loader = DataLoader(dataset, batch_size=12, **where)
    batches = iter(loader)
    next(batches)
    eventually(lambda: 12 in dataset.noted("begin"))
    if way_out == "close":
        loader.close()
    else:
        del batches
    assert dataset.noted("end") == dataset.noted("begin")
    assert 23 not in dataset.noted("begin")


class Logs:
    def __init__(self, folder):
        self.folder = folder

    def finalize(self):
        time.sleep(0.2)
        (self.folder / f"finalized-{os.getpid()}").touch()

    def __iter__(self):
        with open(self.folder / f"stream-{os.getpid()}", "w") as log:
            multiprocessing.util.Finalize(None, self.finalize, exitpriority=1)
            log.write("buffered")
            while True:
                yield os.getpid()


def test_a_streams_generator_is_closed_and_finalizers_run(tmp_path, where):
    batches = iter(DataLoader(Logs(tmp_path), **where))
    worker = next(batches).item()
    del batches
    assert (tmp_path / f"stream-{worker}").read_text() == "buffered"
    assert (tmp_path / f"finalized-{worker}").exists()


def test_a_worker_that_is_stuck_is_killed_after_the_grace_period(tmp_path):
    dataset = Journal(tmp_path, slow={1}, seconds=3600)
    batches = iter(DataLoader(dataset, num_workers=1, collate_fn=lambda _: os.getpid()))
    worker = psutil.Process(next(batches))
    eventually(lambda: 1 in dataset.noted("begin"))
    del batches
    eventually(lambda: is_gone(worker))


TRAINER = """
    import sys
    sys.path[:0] = {path!r}
    from pathlib import Path
    from test_stopping import DataLoader, Journal

    batches = iter(DataLoader(Journal(Path("."), seconds=1), batch_size=4, num_workers=2))
    next(batches)
    print("ready", flush=True)
    input()
"""


@pytest.mark.parametrize("ending", ["exit", signal.SIGINT, signal.SIGKILL])
def test_samples_are_finished_and_nothing_is_left_however_the_trainer_ends(cluster, ending):
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[2])]
    command = script_command(cluster.folder, TRAINER.format(path=folders))
    trainer = cluster.start(command, stdin=-1, start_new_session=True)
    cluster.await_line(trainer, "ready")
    journal = Journal(cluster.folder)
    eventually(lambda: {4, 8} <= set(journal.noted("begin")))
    family = trainer.children(recursive=True)  # The first batch may come before the second worker exists.
    if ending == "exit":
        trainer.stdin.write(b"\n")
    else:
        os.killpg(trainer.pid, ending)
    trainer.stdin.close()
    trainer.wait(60)
    if ending == signal.SIGKILL:
        eventually(lambda: all(map(is_gone, family)))
    assert len(family) == 4 and all(map(is_gone, family))
    assert journal.noted("end") == journal.noted("begin")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stragglers, "_LEAST_PATIENCE_S", 0.1)


@pytest.mark.parametrize("seed", [None, 1])
def test_a_slow_sample_is_loaded_once(tmp_path, impatient, seed):
    dataset = Journal(tmp_path, length=8, slow={4}, seconds=2.5)
    loader = DataLoader(dataset, num_workers=2, seed=seed)
    assert [batch.item() for batch in loader] == list(range(8))
    assert dataset.noted("begin") == list(range(8))


def test_a_long_wait_names_the_worker_and_the_sample_once(tmp_path, monkeypatch, caplog):
    class Waits(Journal):
        def __getitem__(self, index):
            while index == 7 and not (tmp_path / "told").exists():
                time.sleep(0.01)
            return os.getpid()

    def release(record):
        (tmp_path / "told").touch()
        return True

    batches = iter(DataLoader(Waits(tmp_path, length=8), batch_size=4, num_workers=2))
    next(batches)
    eventually(lambda: any(late.sample == 7 for late, _ in batches._run.overdue.copy().values()))
    monkeypatch.setattr(service_iterator, "_LONG_WAIT_S", 0.5)
    monkeypatch.setattr(logging.getLogger("feedline"), "filters", [release])
    [(worker, *_)] = batches
    (told,) = caplog.messages
    assert f"for worker 1 (pid {worker} on " in told and told.endswith("which is loading sample 7")
