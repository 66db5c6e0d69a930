"""With no seed, the batches are torch's whatever is lost on the way."""

import contextlib
import errno
import itertools
import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from torchvision import datasets, transforms

from feedline.client.transport import stragglers
from feedline.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Draws:
    """`upset` runs in the middle of the first load of each sample in `at`, in the given epoch."""

    def __init__(self, folder=None, upset=None, at=()):
        self.folder, self.upset, self.at = folder, upset, at

    def __len__(self):
        return 24

    def __getitem__(self, index):
        drawn = [index, random.random(), np.random.random()]
        if index in self.at and not (self.folder / str(index)).exists():
            (self.folder / str(index)).touch()
            self.upset()
        return torch.tensor([*drawn, torch.rand(()).item()], dtype=torch.float64)


def train(make, dataset, limits=(None, None), **options):
    torch.manual_seed(3)
    loader = make(dataset, batch_size=2, num_workers=2, **options)
    return [[batch.tolist() for batch in itertools.islice(loader, limit)] for limit in limits]


def kill_the_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_the_template():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


def kill_the_pool():
    trainer = psutil.Process().parent().parent()
    for child in trainer.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "_run('private-pool')" in " ".join(child.cmdline()):
                child.kill()


def fail_to_read():
    raise OSError(errno.EIO, "the disk stumbled")


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("upset", [kill_the_worker, kill_the_template, kill_the_pool, fail_to_read])
def test_the_batches_are_torchs_after_a_loss(tmp_path, upset, persistent):
    options = {"persistent_workers": persistent, "shuffle": True}
    expected = train(torch.utils.data.DataLoader, Draws(), **options)
    assert train(DataLoader, Draws(tmp_path, upset, {5, 17}), **options) == expected
    assert sorted(os.listdir(tmp_path)) == ["17", "5"]


@pytest.mark.parametrize("upset", [kill_the_worker, kill_the_pool])
def test_batches_that_a_break_left_over_still_move_persistent_workers_generators(tmp_path, upset):
    options = {"limits": (3, None), "persistent_workers": True}
    expected = train(torch.utils.data.DataLoader, Draws(), **options)
    assert train(DataLoader, Draws(tmp_path, upset, {12}), **options) == expected


def test_a_lost_worker_leaves_the_others_running(tmp_path):
    def collate(samples):
        return torch.utils.data.get_worker_info().id, os.getpid()

    workers = set(DataLoader(Draws(tmp_path, kill_the_worker, {9}), num_workers=2, collate_fn=collate))
    assert sorted(number for number, _ in workers) == [0, 1, 1]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stragglers, "_LEAST_PATIENCE_S", 0.1)


def test_a_hedged_batch_and_those_after_it_are_torchs(tmp_path, impatient):
    def wait_for_the_end():
        while not (tmp_path / "over").exists():
            time.sleep(0.01)

    ((*expected,),) = train(torch.utils.data.DataLoader, Draws(), limits=[None])
    torch.manual_seed(3)
    loader = DataLoader(Draws(tmp_path, wait_for_the_end, {9}), batch_size=2, num_workers=2, hedge=True)
    batches = iter(loader)
    assert [next(batches).tolist() for _ in expected] == expected
    (tmp_path / "over").touch()
    assert loader.stats()["hedged"] >= 1


def test_fully_fused_work_is_hedged_unasked(tmp_path, request):
    (tmp_path / "a").mkdir()
    for index in range(60):
        pixels = np.random.default_rng(index).integers(0, 255, (20, 20, 3), np.uint8)
        transforms.functional.to_pil_image(pixels).save(tmp_path / "a" / f"{index:02}.jpg")
    recipe = transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()])
    dataset = datasets.ImageFolder(tmp_path, recipe)
    torch.manual_seed(3)
    expected = [images.tolist() for images, _ in torch.utils.data.DataLoader(dataset, 2, num_workers=1)]

    torch.manual_seed(3)
    earlier, loader = set(psutil.Process().children(recursive=True)), DataLoader(dataset, 2, num_workers=1)
    batches = iter(loader)
    found = [next(batches)[0].tolist() for _ in range(4)]
    (worker,) = (each for each in new_processes(earlier) if each.ppid() != os.getpid())
    worker.suspend()
    request.getfixturevalue("impatient")  # Any sooner, and a slow batch could have got a second worker.
    found += [images.tolist() for images, _ in batches]
    assert found == expected
    assert loader.stats()["hedged"] >= 1 and loader.stats()["retried"] == 0


def new_processes(earlier):
    return set(psutil.Process().children(recursive=True)) - earlier


def test_a_replaced_worker_is_named_once_with_the_loss_of_its_state(tmp_path, caplog):
    class Counting:
        count = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.count += 1
            if index == 2 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return self.count

    with DataLoader(Counting(), num_workers=1) as loader:
        assert [batch.item() for batch in loader] == [1, 2, 1, 2]
    [warning] = caplog.messages
    assert warning.startswith("worker 0 ")
    assert "starts afresh" in warning
