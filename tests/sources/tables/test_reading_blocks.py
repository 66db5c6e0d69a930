"""A machine reads each block about once, into memory that is bounded and that no process can spoil."""

import collections
import gc
import os
import pickle
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from storage_servers import web_server
from stored_images import IMAGES, RECIPE, batches, contents, tar_bytes, write_records
from table_files import ROWS, lines_of, write_arrow, write_parquet

from feedline import DataLoader
from feedline.sources import RecordIO, Table, TarShards
from feedline.sources.storage import block_memory, blocks
from feedline.sources.storage.base import FileChangedError, LocalStorage

pytest.importorskip("aiohttp")

ROWS_A_BLOCK = 32


def sample(row):
    """Its size depends on its block, so that a block seldom fits where another was."""
    return b"%08d" % row * (100 + row // ROWS_A_BLOCK % 7 * 50)


class Counted(blocks.PackedBlocks):
    def __init__(self, count, name=None):
        bounds = np.arange(count + 1) * ROWS_A_BLOCK
        super().__init__(LocalStorage(), name or secrets.token_hex(8), bounds, [__file__] * count, self._make)
        self.loads, self.on_load = [], lambda: None

    def _make(self, rows):
        self.on_load()
        self.loads.append(rows[0] // ROWS_A_BLOCK)
        return list(map(sample, rows.tolist()))

    def check(self, rows):
        assert [read() for read in self.read(np.array(rows))] == list(map(sample, rows))

    def bytes_held(self):
        return os.fstat(self._access.memory._handle.descriptor).st_blocks * 512


@pytest.fixture
def no_slack(monkeypatch):
    """Blocks are kept only by their count, as large ones are."""
    for name in ("_KEPT_IF_USED_UP", "_KEPT_IF_IN_USE"):
        monkeypatch.setattr(block_memory, name, (getattr(block_memory, name)[0], 0))


def read_by_windows(source, share=1):
    generator, size = np.random.default_rng(0), 8 * ROWS_A_BLOCK
    for start in range(0, source.bounds[-1], size):
        for batch in np.split(start + generator.permutation(size), 8)[::share]:
            source.check(batch.tolist())


@pytest.mark.parametrize("machines", [1, 4])
def test_memory_holds_only_the_latest_windows(no_slack, machines):
    source = Counted(160)
    read_by_windows(source, machines)
    assert sorted(source.loads) == list(range(160))
    assert source.bytes_held() < 40 * ROWS_A_BLOCK * len(sample(3 * ROWS_A_BLOCK))


def test_random_access_keeps_more_blocks(no_slack):
    source = Counted(60)
    for row in range(4):
        source.check(list(range(row, 60 * ROWS_A_BLOCK, ROWS_A_BLOCK)))
    assert len(source.loads) == 60


def shrink_memory(monkeypatch, room):
    monkeypatch.setattr(block_memory, "usable_memory", lambda: 4 * room)


def test_blocks_that_are_too_large_for_the_memory_are_shared_on_disk(monkeypatch, tmp_path, no_slack):
    shrink_memory(monkeypatch, 100_000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first = Counted(80)
    second = Counted(80, first.name)
    first.check([0])
    second.check([1])
    assert not second.loads
    read_by_windows(first)
    assert sorted(first.loads) == list(range(80))
    on_disk = os.fstat(first._access.disk._handle.descriptor)
    assert first.bytes_held() <= 8192 and not first._access.own and not list(tmp_path.iterdir())
    assert (on_disk.st_dev, on_disk.st_mode & 0o077) == (tmp_path.stat().st_dev, 0)
    assert on_disk.st_blocks * 512 < 40 * ROWS_A_BLOCK * len(sample(3 * ROWS_A_BLOCK))


def test_random_access_to_more_than_the_memory_holds_does_not_read_a_block_for_each_row(
    monkeypatch, no_slack
):
    shrink_memory(monkeypatch, 1_300_000)
    source = Counted(60)
    for row in np.random.default_rng(0).permutation(60 * ROWS_A_BLOCK)[:900].tolist():
        source.check([row])
    assert len(source.loads) <= 3 * 60


@pytest.mark.parametrize("room", [10_000, 300_000])
def test_readers_get_the_right_bytes_while_others_evict(monkeypatch, room, caplog):
    shrink_memory(monkeypatch, room)
    monkeypatch.setattr(block_memory, "room_on_disk", lambda: room)
    block_memory._warn_of_large_blocks.cache_clear()
    first = Counted(20)
    sources = [first, first, Counted(20, first.name), Counted(20, first.name)]
    rows = np.random.default_rng(0).integers(20 * ROWS_A_BLOCK, size=(4, 150)).tolist()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda source, rows: [source.check([row, row ^ 1]) for row in rows], sources, rows))
    assert first.bytes_held() <= room + 8192
    assert len(first._access.own) <= 16
    assert "smaller row_group_size" in caplog.text


def test_a_block_is_not_overwritten_while_it_is_being_copied(monkeypatch):
    monkeypatch.setattr(block_memory, "room_for_blocks", lambda: 45_000)
    monkeypatch.setattr(block_memory, "_COPY_PATIENCE_S", 0)
    reader = Counted(2)
    writer, pick = Counted(2, reader.name), reader._pick
    reader._pick = lambda *arguments: writer.check([ROWS_A_BLOCK]) or pick(*arguments)
    reader.check([0, 1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_process_that_is_killed_or_frozen_as_it_reads_a_block_stops_no_other(monkeypatch, fate):
    if fate == signal.SIGSTOP:
        monkeypatch.setattr(block_memory, "_LOAD_PATIENCE_S", 0.01)
    source = Counted(2)
    source.check([ROWS_A_BLOCK])
    if not (pid := os.fork()):
        try:
            source.on_load = lambda: os.kill(os.getpid(), fate)
            source.check([0])
        finally:
            os._exit(1)
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        source.check([0, 1])
        assert bool(source._access.own) == (fate == signal.SIGSTOP)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_a_slow_read_is_waited_for_as_long_as_its_process_is_alive(monkeypatch):
    slow = Counted(1)
    waiter, now, begun, tries = Counted(1, slow.name), [0], threading.Event(), threading.Semaphore(0)
    clock = {"monotonic_ns": lambda: now[0] + 1, "monotonic": time.monotonic, "sleep": time.sleep}
    monkeypatch.setattr(block_memory, "time", SimpleNamespace(**clock))
    monkeypatch.setattr(block_memory, "_BEAT_S", 0.001)
    hold = block_memory.Locks.hold
    monkeypatch.setattr(block_memory.Locks, "hold", lambda *given: hold(*given) or tries.release())

    def take_a_minute():
        begun.set()
        for _ in range(15):
            assert tries.acquire(timeout=30)
            now[0] += 4 * 10**9
            while slow._access.memory._beat_ns[0] <= now[0]:
                time.sleep(0.001)

    slow.on_load = take_a_minute
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(slow.check, [0])
        assert begun.wait(30)
        waiter.check([1])
        reading.result()
    assert not waiter.loads


def test_a_block_that_a_frozen_process_has_pinned_holds_up_no_other(no_slack):
    frozen = Counted(40)
    frozen.check([0])
    assert frozen._access.memory.pinned(0, 1)
    source = Counted(40, frozen.name)
    read_by_windows(source)
    assert not source._access.own


def test_the_memory_is_anonymous_and_goes_with_the_dataset():
    source = Counted(1)
    source.check([0])
    name = source.name

    def holds():
        with open("/proc/self/maps") as maps:
            return [line for line in maps if name in line]

    assert holds() and all("/memfd:" in line for line in holds())
    del source
    gc.collect()
    assert not holds()


def test_without_shared_memory_a_process_keeps_its_own_window(monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(block_memory.caches, "find_or_create", refuse)
    source = Counted(40)
    read_by_windows(source)
    assert sorted(source.loads) == list(range(40))
    assert len(source._access.own) == 16


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl"])
def test_a_shuffled_epoch_reads_each_block_once_over_workers_and_ranks(
    tmp_path, name, small_blocks, no_slack
):
    write_parquet(tmp_path / "a.parquet", ROWS * 2)
    write_arrow(tmp_path / "a.arrow", ROWS * 2)
    (tmp_path / "a.jsonl").write_text(lines_of(ROWS * 2), "utf-8")
    options = {"batch_size": 10, "shuffle": True, "seed": 1, "world_size": 2, "collate_fn": list}
    with web_server(tmp_path) as server:
        tables = [Table(f"{server.url}/{name}") for _ in range(2)]
        server.requests.clear()
        # One rank loads in this process, and the other on workers.
        with (
            DataLoader(tables[0], rank=0, num_workers=2, prefetch_factor=1, **options) as first,
            DataLoader(tables[1], rank=1, **options) as second,
        ):
            rows = [row for one, other in zip(first, second, strict=True) for row in one + other]
    assert sorted(rows, key=lambda row: row["id"]) == sorted(ROWS * 2, key=lambda row: row["id"])
    # Parquet's footer and Arrow's schema are not blocks.
    size = (tmp_path / name).stat().st_size
    spans = [wanted for _, _, wanted in server.requests if not wanted.endswith(f"-{size - 1}")]
    starts = collections.Counter(span for span in spans if not span.startswith("bytes=0-"))
    assert len(starts) >= 46 and max(starts.values()) == 1


def write_packed(root, count):
    images = [IMAGES[n % len(IMAGES)] for n in range(count)]
    write_records(root / "a.rec", list(range(count)), images)
    members = (
        (f"{n}.{field}", data)
        for n in range(count)
        for field, data in [("cls", b"%d" % n), ("jpg", images[n])]
    )
    (root / "a.tar").write_bytes(tar_bytes(members))
    return images


PACKED = pytest.mark.parametrize(("kind", "name"), [(RecordIO, "a.rec"), (TarShards, "a.tar")])


@PACKED
def test_blocks_of_packed_samples_take_a_hundredth_of_the_requests(tmp_path, kind, name, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1)
    write_packed(tmp_path, 600)
    with web_server(tmp_path) as server:
        dataset = kind(f"{server.url}/{name}", RECIPE, shuffle_blocks=True)
        server.requests.clear()
        labels = [label for _, _, some in batches(dataset, num_workers=2) for label in some]
    assert sorted(labels) == list(range(600)) != labels
    assert 2 <= len(server.requests) <= 6


@PACKED
def test_blocks_hold_the_same_samples_and_notice_a_change(tmp_path, kind, name, small_blocks):
    images = write_packed(tmp_path, 45)
    plain, dataset = kind(tmp_path / name, RECIPE), kind(tmp_path / name, RECIPE, shuffle_blocks=True)
    assert plain._blocks() is None
    assert dataset._blocks().tolist() == [0, 11, 22, 33, 45]
    copy = pickle.loads(pickle.dumps(dataset))
    assert contents(copy) == images and copy._blocks() is not None
    assert batches(dataset, shuffle=False) == batches(plain, shuffle=False)
    (tmp_path / name).write_bytes(b"")
    with pytest.raises(FileChangedError):
        dataset[0]


def test_records_that_an_index_reorders_or_omits(tmp_path, small_blocks):
    images = write_packed(tmp_path, 60)
    lines = (tmp_path / "a.idx").read_text().splitlines(keepends=True)
    chosen = np.random.default_rng(0).permutation(60)[:40].tolist()
    (tmp_path / "a.idx").write_text("".join(lines[n] for n in chosen))
    assert contents(RecordIO(tmp_path / "a.rec", shuffle_blocks=True)) == [images[n] for n in chosen]


def test_blocks_of_shards_hold_the_fields_wherever_those_lie(tmp_path, small_blocks):
    members = [(f"{n}.jpg", IMAGES[n]) for n in range(30)] + [
        (f"{n}.txt", b"caption %d" % n) for n in range(29)
    ]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    with web_server(tmp_path) as server:
        dataset = pickle.loads(
            pickle.dumps(TarShards(f"{server.url}/a.tar", fields=["txt"], shuffle_blocks=True))
        )
        server.requests.clear()
        assert [dataset[n]["txt"] for n in range(29)] == [f"caption {n}" for n in range(29)]
        assert contents(dataset) == IMAGES[:30]
        assert len(server.requests) <= 6
        with pytest.raises(ValueError, match="no field 'txt'"):
            dataset[29]
