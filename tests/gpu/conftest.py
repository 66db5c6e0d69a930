"""Fixtures that run a test on the host's stand-in for a GPU, and on a real one where there is one."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from device_fixtures import folder, gpu, stand_in  # noqa: F401
from host_device import HostDevice

from feedline.transforms.cuda.cupy_device import CupyDevice

sys.path.append(str(Path(__file__).parents[1] / "transforms"))  # For `sample_images`.

# Only a missing device or CuPy skips. If the kernel does not compile for a device, its tests must fail.
_PROBE = "import cupy; cupy.cuda.runtime.getDeviceProperties(0)"


@functools.cache
def why_no_gpu():
    """Asked in another process, so that this one loads nothing of CUDA unless it can use it."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    return probe.returncode and f"no usable CUDA device: {probe.stderr.strip().rpartition(chr(10))[2]}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture
def reference_back_end(monkeypatch):
    monkeypatch.setenv("FEEDLINE_BACKEND", "reference")


@pytest.fixture
def host_device():
    if not shutil.which("c++"):
        pytest.skip("the stand-in for a GPU needs a C++ compiler")
    return HostDevice()


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return CupyDevice(0) if request.param == "cuda" else request.getfixturevalue("host_device")
