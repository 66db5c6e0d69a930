import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from storage_servers import web_server

from feedline import DataLoader
from feedline.job.read_ahead import ReadAhead
from feedline.job.reader import RowSelection
from feedline.job.spec import BatchRequest
from feedline.sources import ImageFolder


@pytest.mark.parametrize("cache", [None, "encoded"])
def test_the_next_batch_is_asked_for_before_this_one_has_arrived(cache, tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(4):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / "a" / f"{number}.png")
    next_was_asked_for, overlapped = threading.Event(), []

    def hold_the_first(request):
        if request.headers["Range"]:  # A cache is looking the file up.
            return
        if request.path.endswith("0.png"):
            overlapped.append(next_was_asked_for.wait(20))
        elif request.path.endswith("3.png"):
            next_was_asked_for.set()

    with web_server(tmp_path) as server:
        loader = DataLoader(ImageFolder(server.url), batch_size=2, num_workers=1, cache=cache)
        server.interfere = hold_the_first
        for _ in range(2 if cache else 1):
            images = np.concatenate([images for images, _ in loader])
            assert images[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
        reads = [path for _, path, span in server.requests if not span and path.endswith(".png")]
    assert overlapped == [True]
    assert len(reads) == 4
    assert loader.stats()["cache_hits"] == (4 if cache else 0)


def test_a_task_that_a_free_worker_can_start_is_not_read_ahead_by_a_busy_one(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(2):
        Image.new("RGB", (8, 8)).save(tmp_path / "a" / f"{number}.png")
    with web_server(tmp_path) as server:
        dataset = ImageFolder(server.url)
        server.requests.clear()
        loader = DataLoader(dataset, num_workers=2)
        assert len(list(loader)) == 2
        assert len(server.requests) <= 2 + loader.stats()["hedged"]


def test_a_hint_that_comes_after_its_batch_was_read_starts_no_reads():
    started, hints = queue.Queue(), queue.Queue()
    reader = SimpleNamespace(started=lambda selection: started.put(list(selection.indices)))
    socket = SimpleNamespace(recv=lambda size: hints.get())
    read_ahead = ReadAhead(reader, socket, lambda request: request)
    read_ahead.take(RowSelection.whole([0, 1], 7, [0, 1]))
    hints.put(BatchRequest(0, 0, key=7, position=0, indices=[0, 1]))
    hints.put(BatchRequest(0, 0, key=7, position=2, indices=[2, 3]))
    assert started.get(timeout=60) == [2, 3]
