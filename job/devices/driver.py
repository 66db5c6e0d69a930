"""Asks NVIDIA's driver which GPUs there are. nvidia-smi proves nothing: images ship it without a device.

Asking initialises CUDA, after which a process's forks cannot use it. `probe` asks from another process.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import NamedTuple

from ...transforms.cuda.device import DeviceError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: str


def list_gpus() -> list[Gpu]:
    """Those that this process may use, by index. Raises DeviceError if there is none."""
    driver = _Driver()
    driver.call("cuInit", 0)
    count = ctypes.c_int()
    driver.call("cuDeviceGetCount", ctypes.byref(count))
    if not count.value:
        raise _no_device()
    return [driver.describe(index) for index in range(count.value)]


def find_gpu(index: int) -> Gpu:
    gpus = list_gpus()
    if index >= len(gpus):
        found = ", ".join(f"cuda:{number}" for number in range(len(gpus)))
        raise DeviceError(f"there is no cuda:{index}: the CUDA driver shows only {found}{_visibility()}")
    return gpus[index]


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise DeviceError(
                f"the CUDA driver cannot be loaded ({error}): install NVIDIA's driver, "
                "or give this container a GPU"
            ) from None

    def call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status == _NO_DEVICE:
            raise _no_device()
        if status:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            cause = (text.value or b"unknown error").decode(errors="replace")
            raise DeviceError(f"the CUDA driver's {function} failed with status {status}: {cause}")

    def describe(self, index: int) -> Gpu:
        handle, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        self.call("cuDeviceGet", ctypes.byref(handle), index)
        self.call("cuDeviceGetName", name, len(name), handle)
        self.call("cuDeviceTotalMem_v2", ctypes.byref(memory), handle)
        self.call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, handle)
        self.call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, handle)
        return Gpu(name.value.decode(errors="replace"), memory.value, f"{major.value}.{minor.value}")


def _no_device() -> DeviceError:
    return DeviceError(f"the CUDA driver finds no device{_visibility()}")


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
