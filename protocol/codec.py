"""Batches as pickles whose large buffers stay outside, where nothing needs to copy them again."""

from __future__ import annotations

import contextvars
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import numpy.typing as npt

from .limits import LimitError, check_batch
from .memory import Arena, Bytes, align, aligned_empty
from .messages import Encoded

# Anything smaller is copied, so that a kept label never pins the slot that its images came in.
SMALL_BYTES = 1 << 16

Reducer = Callable[[Any], Any]  # As `Pickler.reducer_override`: NotImplemented passes.

_shared_code: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("shared_code")


class Codec:
    """Encodes the values that the two ends of one job exchange.

    `shared_code` lists the classes and functions that the job carried by value. They travel by their
    index in it, so that the trainer gets instances of its own classes, which stay untouched.
    `reduce_code` does the same between a trainer and its forks.
    """

    def __init__(self, shared_code: Sequence[Any] = (), reduce_code: Reducer | None = None) -> None:
        self._own_reducers = [reduce_code] if reduce_code else []
        self._shared_code = shared_code
        self._code_indices = {id(code): index for index, code in enumerate(shared_code)}

    def encode(self, value: Any, reducers: Sequence[Reducer] = (), arena: Arena | None = None) -> Encoded:
        """Pickle `value`, with its large buffers in `arena`. With no arena, all goes into the pickle."""
        buffers: list[Bytes] = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if arena is None or raw.nbytes < SMALL_BYTES:
                return True
            buffers.append(np.frombuffer(raw, np.uint8))
            return False

        stream = io.BytesIO()
        try:
            _Pickler(stream, keep_inside, self._code_indices, [*reducers, *self._own_reducers]).dump(value)
        except (RecursionError, pickle.PicklingError) as error:
            if not isinstance(error.__cause__ or error, RecursionError):
                raise
            raise LimitError(
                "the value is nested too deeply to send. The limit is Python's recursion limit "
                f"({sys.getrecursionlimit():,}), of which each level takes two to four"
            ) from None
        pickled = stream.getvalue()
        if arena is None or (not buffers and len(pickled) < SMALL_BYTES):
            return Encoded(pickled, (), ())
        if len(pickled) >= SMALL_BYTES:
            buffers.append(np.frombuffer(pickled, np.uint8))
            pickled = b""
        return Encoded(pickled, _lay_out(buffers, arena), tuple(map(len, buffers)))

    def decode(self, encoded: Encoded, memory: Bytes | None = None) -> Any:
        """Unpickle a value. Its large arrays are views of `memory`."""
        buffers = []
        if memory is not None:
            buffers = [
                memory[at : at + size] for at, size in zip(encoded.offsets, encoded.sizes, strict=True)
            ]
        pickled = encoded.pickle or buffers.pop().data
        token = _shared_code.set(self._shared_code)
        try:
            return pickle.loads(pickled, buffers=buffers)
        finally:
            _shared_code.reset(token)


def _lay_out(buffers: list[Bytes], arena: Arena) -> tuple[int, ...]:
    """Copy in the buffers that were not built in the arena, and return where all lie."""
    found = [arena.offset_of(buffer) for buffer in buffers]
    outside = sum(align(len(buffer)) for buffer, offset in zip(buffers, found, strict=True) if offset is None)
    start, room = arena.reserve(outside)
    offsets, used = [], 0
    for buffer, offset in zip(buffers, found, strict=True):
        if offset is None:
            room[used : used + len(buffer)] = buffer
            offset = start + used
            used += align(len(buffer))
        offsets.append(offset)
    return tuple(offsets)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps an array's layout, and sends the job's own classes and functions by index."""

    def __init__(
        self,
        stream: io.BytesIO,
        keep_inside: Callable[[pickle.PickleBuffer], bool],
        code_indices: dict[int, int],
        reducers: Sequence[Reducer],
    ) -> None:
        super().__init__(stream, protocol=5, buffer_callback=keep_inside)
        self._code_indices = code_indices
        self._reducers = reducers

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject and value.itemsize:
            return _reduce_array(value)
        if id(value) in self._code_indices:
            return _shared_code_at, (self._code_indices[id(value)],)
        for reducer in self._reducers:
            if (reduced := reducer(value)) is not NotImplemented:
                return reduced
        return super().reducer_override(value)


def _shared_code_at(index: int) -> Any:
    return _shared_code.get()[index]


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from outermost in memory to innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _reduce_array(array: npt.NDArray[Any]) -> Any:
    check_batch(array.nbytes)
    if not array.flags.c_contiguous:
        # A layout such as channels-last is kept. Gaps and repeats are not.
        dense = array.transpose(memory_order(array.strides))
        if not dense.flags.c_contiguous:
            array = dense = array.copy()
    else:
        dense = array
    buffer = pickle.PickleBuffer(dense.reshape(-1).view(np.uint8))  # type: ignore[arg-type]
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    return _rebuild_array, (buffer, dtype, array.shape, array.strides)


def writable_bytes(buffer: Any) -> Bytes:
    """A pickle buffer's content, aligned and writable whatever it was when sent."""
    if isinstance(buffer, memoryview):  # Pickle's read-only wrapper around one of `decode`'s buffers.
        buffer = buffer.obj
    if isinstance(buffer, np.ndarray):
        return buffer
    copy = aligned_empty(len(buffer))
    copy.data[:] = buffer
    return copy


def _rebuild_array(buffer: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    memory = writable_bytes(buffer)
    return np.ndarray(shape, dtype, memory, strides=strides) if len(memory) else np.empty(shape, dtype)
