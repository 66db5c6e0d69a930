"""Gluon's loader with the host's stand-in for a GPU, whose memory MXNet takes for the CPU's."""

import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

from feedline.client import gluon_loader
from feedline.gluon import DataLoader, transforms
from feedline.job.devices.pending import wait_for_devices

sys.path.append(str(Path(__file__).parents[1] / "gpu"))
from device_fixtures import stand_in  # noqa: F401

pytestmark = pytest.mark.usefixtures("stand_in")


def dataset():
    pixels = np.random.default_rng(0).integers(0, 256, (10, 12, 12, 3), np.uint8)
    recipe = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])
    return mx.gluon.data.ArrayDataset(pixels, np.arange(10)).transform_first(recipe)


def values(loader):
    return [[field.asnumpy().tolist() for field in batch] for batch in loader]


@pytest.mark.parametrize("workers", [0, 1])
def test_fused_images_are_finished_on_the_device_and_lent_to_mxnet(stand_in, monkeypatch, workers):  # noqa: F811
    monkeypatch.setattr(gluon_loader, "checked_context", lambda device: device)
    monkeypatch.setattr(gluon_loader, "moved", lambda batch, *where: batch)
    loader = DataLoader(dataset(), 4, num_workers=workers, device=mx.gpu(1))
    loader.explain()
    [device] = stand_in.opened
    launches = device.launches
    # Each batch is dropped while MXNet may still have to read it.
    doubled = [(images * 2, labels) for images, labels in loader]
    assert values(doubled) == values((images * 2, labels) for images, labels in DataLoader(dataset(), 4))
    assert (device.launches - launches, stand_in.openings()[0]["index"]) == (3, 1)


def test_batch_transform_gets_ndarrays_on_a_gpu_pool():
    def negate(batch):
        return [mx.nd.negative(field) for field in batch]

    on_gpu = DataLoader(dataset(), 4, batch_transform=negate, worker_device="cuda")
    assert values(on_gpu) == values(DataLoader(dataset(), 4, batch_transform=negate))


def test_a_timing_waits_for_mxnets_engine(monkeypatch):
    waits = []
    monkeypatch.setattr(mx.nd, "waitall", lambda: waits.append("all"))
    wait_for_devices()
    assert waits == ["all"]
