"""A stand-in for a GPU, which runs the kernel's own source on the host.

Like a stream, it runs nothing until something waits, and it hands dropped memory out again at once. So
reusing a buffer too early, or dropping one too early, shows as wrong data.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np

from feedline.transforms.cuda.device import DeviceMemoryError
from feedline.transforms.cuda.nvimgcodec import CPU_ONLY, NvImageCodec
from feedline.transforms.cuda.source import kernel_source
from feedline.transforms.dtypes import bits

HARNESS = Path(__file__).with_name("host_launch.cpp")
BUILDS = Path(__file__).parents[2] / "build" / "host-kernels"
SANITIZED = ("-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
_one_launch_at_a_time = threading.Lock()


def built(flags=()):
    command = ["c++", "-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", *flags]
    source = kernel_source()
    library = (
        BUILDS / f"{hashlib.sha256(repr((command, source, HARNESS.read_text())).encode()).hexdigest()}.so"
    )
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            Path(folder, "kernel_source.h").write_text(source)
            subprocess.run([*command, "-I", folder, HARNESS, "-o", f"{folder}/kernel.so"], check=True)
            os.replace(f"{folder}/kernel.so", library)
    return library


@functools.cache
def loaded(flags=()):
    library = ctypes.CDLL(str(built(flags)))
    library.launch.argtypes = [ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_longlong]
    return library


class HostMemory:
    def __init__(self, block):
        self.address = block.ctypes.data


class HostBytes:
    def __init__(self, array):
        self._owner = array.memory
        self.__array_interface__ = {
            "shape": (array.nbytes,),
            "typestr": "|u1",
            "data": (array.address, False),
        }


class HostEvent:
    def __init__(self, device, place):
        self._device, self._place = device, place

    def done(self):
        return self._device.finished >= self._place

    def wait(self):
        self._device.run_until(self._place)


class HostDevice:
    """`threads` stands in for a block's, which are slow to emulate. None takes the launch's own number."""

    name = "the host's stand-in for CUDA"
    stream = 0

    def __init__(self, memory_limit=None, threads=3, flags=()):
        self.library = loaded(flags)
        self.used = self.finished = self.launches = self.pinned_buffers = self.bytes_in = 0
        self._limit, self._threads = memory_limit, threads
        self._queue, self._free, self._lock = deque(), [], threading.RLock()

    def current(self):
        return contextlib.nullcontext()

    for_user_code = current

    def allocate(self, nbytes):
        self._claim(nbytes)
        with self._lock:
            fitting = [number for number, block in enumerate(self._free) if block.nbytes == nbytes]
            block = self._free.pop(fitting[-1]) if fitting else np.full(nbytes, 0xA5, np.uint8)
        memory = HostMemory(block)
        weakref.finalize(memory, self._release, block)
        return memory

    @contextlib.contextmanager
    def set_aside(self, nbytes):
        self._claim(nbytes)
        try:
            yield
        finally:
            self.used -= nbytes

    def pinned(self, nbytes):
        self.pinned_buffers += 1
        return np.empty(nbytes, np.uint8)

    def copy_in(self, address, source):
        assert source.flags.c_contiguous
        self.bytes_in += source.nbytes
        self._queue.append(lambda: ctypes.memmove(address, source.ctypes.data, source.nbytes))

    def copy_out(self, address, out):
        assert out.flags.c_contiguous
        self.synchronize()
        ctypes.memmove(out.ctypes.data, address, out.nbytes)

    def launch(self, blocks, threads, passes, count):
        assert blocks > 0 and 0 < threads <= 1024

        def run():
            with _one_launch_at_a_time:
                self.library.launch(blocks, self._threads or threads, passes, count)

        self.launches += 1
        self._queue.append(run)

    def record(self):
        with self._lock:
            return HostEvent(self, self.finished + len(self._queue))

    def synchronize(self):
        self.record().wait()

    def synchronize_all(self):
        self.synchronize()

    def run_until(self, place):
        with self._lock:
            while self.finished < place:
                self._queue.popleft()()
                self.finished += 1

    def view(self, array):
        self.synchronize()
        stored = bits(np.asarray(HostBytes(array)).view(array.dtype).reshape(array.stored_shape))
        return np.moveaxis(stored, -1, -3) if array.channels_last else stored

    def open_decoder(self, threads):
        return NvImageCodec(CPU_ONLY, self.stream, threads)

    def _claim(self, nbytes):
        if self._limit is not None and self.used + nbytes > self._limit:
            raise DeviceMemoryError.of(self.name, nbytes, self._limit)
        self.used += nbytes

    def _release(self, block):
        self.used -= block.nbytes
        self._free.append(block)
