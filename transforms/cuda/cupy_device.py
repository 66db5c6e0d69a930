"""A GPU, through CuPy. This is the only part of the back end that cannot run without one."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import BFLOAT16
from ..program import Array
from .device import DeviceArray, DeviceError, DeviceMemoryError, Event, Memory, WindowDecoder
from .nvimgcodec import NvImageCodec
from .source import ENTRY, OPTIONS, kernel_source

_MOST_KEPT_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class _Memory:
    address: int
    pointer: Any  # Gives the bytes back to the pool when it is dropped.


@dataclass(frozen=True, slots=True)
class _Event:
    event: Any

    def done(self) -> bool:
        return bool(self.event.done)

    def wait(self) -> None:
        self.event.synchronize()


class CupyDevice:
    """A `Device` with a stream and a memory pool of its own.

    It stays the current device of a thread that uses it. Going back to a new thread's device, which is
    the first, would make a context on that GPU too.
    """

    def __init__(self, index: int, memory_limit: int | None = None) -> None:
        self._index, self._limit = index, memory_limit
        self._kept = 0  # What the decoder may hold between batches.
        try:
            cupy = self._cupy = importlib.import_module("cupy")
        except ImportError as error:
            raise DeviceError(
                f"CUDA needs CuPy, which cannot be imported ({_one_line(error)}): "
                "install feedline[cuda12] or feedline[cuda13]"
            ) from error
        try:
            model = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            cupy.cuda.runtime.setDevice(index)
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._pool = cupy.cuda.MemoryPool()
            self._leave_room_for(0)
            self._kernel = cupy.RawKernel(kernel_source(), ENTRY, options=OPTIONS)
            self._kernel.compile()
        except Exception as error:  # The runtime, the driver and the compiler each have their own.
            raise DeviceError(f"CUDA device {index} cannot be used: {_one_line(error)}") from error
        self.name = f"cuda:{index} ({model})"
        self.stream: int = self._stream.ptr

    @contextmanager
    def current(self) -> Iterator[None]:
        with self.for_user_code(), self._stream:
            yield

    @contextmanager
    def for_user_code(self) -> Iterator[None]:
        self._cupy.cuda.runtime.setDevice(self._index)
        with self._cupy.cuda.using_allocator(self._pool.malloc):
            yield

    def allocate(self, nbytes: int) -> Memory:
        try:
            with self.current():  # The pool keeps each stream's free memory apart.
                pointer = self._pool.malloc(nbytes)
        except self._cupy.cuda.memory.OutOfMemoryError:
            raise DeviceMemoryError.of(self.name, nbytes, self._limit) from None
        return _Memory(pointer.ptr, pointer)

    @contextmanager
    def set_aside(self, nbytes: int) -> Iterator[None]:
        with self.current():
            if self._limit:
                if self._pool.total_bytes() + nbytes >= self._limit:
                    self._pool.free_all_blocks()
                if self._pool.total_bytes() + nbytes >= self._limit:
                    raise DeviceMemoryError.of(self.name, nbytes, self._limit)
            self._leave_room_for(nbytes)
            try:
                yield
            finally:
                self._leave_room_for(0)

    def _leave_room_for(self, nbytes: int) -> None:
        self._pool.set_limit(size=self._limit - max(nbytes, self._kept) if self._limit else 0)

    def pinned(self, nbytes: int) -> Array:
        with self.current():
            # Not from CuPy's pool, which would keep for ever the buffers that are outgrown.
            memory = self._cupy.cuda.PinnedMemoryPointer(self._cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

    def copy_in(self, address: int, source: Array) -> None:
        runtime = self._cupy.cuda.runtime
        with self.current():
            runtime.memcpyAsync(
                address, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, self.stream
            )

    def copy_out(self, address: int, out: Array) -> None:
        runtime = self._cupy.cuda.runtime
        with self.current():
            runtime.memcpyAsync(out.ctypes.data, address, out.nbytes, runtime.memcpyDeviceToHost, self.stream)
        self.synchronize()

    def launch(self, blocks: int, threads: int, passes: int, count: int) -> None:
        with self.current():
            self._kernel((blocks,), (threads,), (np.uint64(passes), np.int64(count)))

    def record(self) -> Event:
        with self.current():
            event = self._cupy.cuda.Event(block=True, disable_timing=True)  # Waiting leaves the core free.
            event.record(self._stream)
        return _Event(event)

    def synchronize(self) -> None:
        self.record().wait()

    def synchronize_all(self) -> None:
        with self.current():
            self._cupy.cuda.runtime.deviceSynchronize()

    def view(self, array: DeviceArray) -> Any:
        cuda = self._cupy.cuda
        dtype = np.uint16 if array.dtype == BFLOAT16 else array.dtype
        with self.current():
            memory = cuda.UnownedMemory(array.address, array.nbytes, array.memory, self._index)
            stored = self._cupy.ndarray(array.stored_shape, dtype, cuda.MemoryPointer(memory, 0))
            return self._cupy.moveaxis(stored, -1, -3) if array.channels_last else stored

    def open_decoder(self, threads: int) -> WindowDecoder:
        runtime = self._cupy.cuda.runtime
        with self.current():
            # The decoder's images come from the driver's pool, which would give them back at every wait.
            kept = min(self._limit // 16, _MOST_KEPT_BYTES) if self._limit else _MOST_KEPT_BYTES
            with suppress(runtime.CUDARuntimeError):  # Not every device has such a pool.
                pool = runtime.deviceGetDefaultMemPool(self._index)
                runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, kept)
                self._kept = kept
                self._leave_room_for(0)
            return NvImageCodec(self._index, self.stream, threads)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
