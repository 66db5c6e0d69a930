"""Puts the host's stand-in where Feedline looks for GPUs. All that lies above the device runs for real."""

import contextlib
import functools
import importlib.util
import json
import os
import sys
from pathlib import Path

from host_device import HostDevice

from feedline.job.devices import bridges, driver, station
from feedline.transforms.cuda import check, cupy_device

HERE = Path(__file__).parent
HAS_DECODER = bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec"))
opened = []  # In this process.


def _folder():
    return Path(os.environ["STAND_IN_FOLDER"])


def _open(index, memory_limit=None):
    device = HostDevice(memory_limit)
    if (_folder() / "faulty").exists():
        device.launch = lambda *arguments: None
    with (_folder() / "opened").open("a") as log:
        print(json.dumps({"pid": os.getpid(), "parent": os.getppid(), "index": index}), file=log)
    opened.append(device)
    return device


def install(assign):
    assign(driver, "list_gpus", lambda: [driver.Gpu("Stand-in", 16 << 30, "9.0")] * 2)
    assign(cupy_device, "CupyDevice", _open)
    assign(bridges, "torch_gpu", lambda index: sys.modules["torch"].device("cpu"))
    assign(bridges, "mxnet_gpu", lambda index: sys.modules["mxnet"].cpu())
    if not HAS_DECODER:  # As in MXNet's environment, whose tests read no files.
        assign(station, "self_check", functools.partial(check.self_check, decoding=False))


@contextlib.contextmanager
def standing_in(patch, folder):
    """In this process and in those that it starts. No pool or verdict outlives it."""
    from feedline.client import targets, worker_device

    install(patch.setattr)
    patch.setenv("STAND_IN_FOLDER", str(folder))
    patch.setenv("PYTHONPATH", os.pathsep.join([str(HERE / "stand_in"), str(HERE)]))
    patch.setattr(targets, "_private", {})
    worker_device._probe_once.cache_clear()
    try:
        yield
    finally:
        worker_device._probe_once.cache_clear()
        opened.clear()
        for service in targets._private.values():
            service.retire()


def openings():
    """Each time that any process has opened a device."""
    log = _folder() / "opened"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def make_faulty():
    """From now on, a device that is opened runs no kernels."""
    (_folder() / "faulty").touch()
