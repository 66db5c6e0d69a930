"""A new kind of data plugs in as a reader, with no edit to the core."""

import threading
from dataclasses import dataclass, replace

import numpy as np
import pytest
from storage_servers import web_server

from feedline import DataLoader
from feedline.job.blame import blame
from feedline.job.reader import Reader
from feedline.sources.paths import PathTable
from feedline.sources.storage.byte_source import ByteSource, WholeFiles
from feedline.sources.storage.locations import locate_together


@dataclass(frozen=True)
class SignalReader(Reader):
    source: ByteSource
    stacks = True

    @property
    def sources(self):
        return [self.source]

    def with_sources(self, wrap):
        return replace(self, source=wrap(self.source, None))

    def started(self, selection):
        return replace(selection, reads=self.source.read(selection.rows))

    def samples(self, selection):
        samples = []
        for at, read in enumerate(selection.reads):
            try:
                samples.append((np.frombuffer(read(), np.float32).reshape(4).copy(),))
            except Exception as error:
                blame(error, selection.index(at))
                raise
        return samples

    def batch(self, selection, output):
        batch = output.allocate(len(selection) * 16).view(np.float32).reshape(-1, 4)
        for row, (signal,) in zip(batch, self.samples(selection), strict=True):
            row[:] = signal
        return [batch]


class Signals:
    """Files of four float32 values each."""

    def __init__(self, locations):
        storage, names = locate_together(locations, None)
        self.files = WholeFiles(PathTable(names), storage)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        raise AssertionError("the loader must use the reader")

    def __feedline__(self):
        return SignalReader(self.files)


@pytest.fixture
def files(tmp_path):
    for number in range(8):
        np.full(4, number, np.float32).tofile(tmp_path / f"{number}.f32")
    return sorted(tmp_path.glob("*.f32"))


def numbers(batches):
    return [int(number) for (signals,) in batches for number in signals[:, 0]]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_shuffled_and_resumed_as_any_dataset_is(files, workers):
    def make(dataset):
        return DataLoader(dataset, 2, shuffle=True, seed=5, num_workers=workers)

    expected = np.concatenate(list(make(range(8)))).tolist()
    first, second = make(Signals(files)), make(Signals(files))
    head = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert numbers([head, *second]) == expected
    assert "fused: SignalReader" in first.explain()


def test_a_bad_sample_is_named_or_passed_over(files):
    files[5].write_bytes(b"four")
    with pytest.raises(ValueError, match="sample 5"):
        list(DataLoader(Signals(files), 4, num_workers=1))
    assert numbers(DataLoader(Signals(files), 4, num_workers=1, on_error="skip")) == [0, 1, 2, 3, 4, 6, 7]


def test_it_runs_on_a_service(files, cluster):
    cluster.serve(workers=1)
    with DataLoader(Signals(files), 4, **cluster.arguments) as loader:
        assert numbers(loader) == list(range(8))


def test_its_remote_bytes_are_read_ahead_and_cached(files):
    next_was_asked_for, overlapped = threading.Event(), []

    def hold_the_first(request):
        if request.headers["Range"]:  # The cache is looking the file up.
            return
        if request.path.endswith("0.f32"):
            overlapped.append(next_was_asked_for.wait(20))
        elif request.path.endswith("7.f32"):
            next_was_asked_for.set()

    with web_server(files[0].parent) as server:
        dataset = Signals([f"{server.url}/{file.name}" for file in files])
        server.interfere = hold_the_first
        loader = DataLoader(dataset, 4, num_workers=1, cache="encoded")
        assert numbers(loader) == numbers(loader) == list(range(8))
        assert len([path for _, path, span in server.requests if not span]) == 8
    assert overlapped == [True]
    assert loader.stats()["cache_hits"] == 8
