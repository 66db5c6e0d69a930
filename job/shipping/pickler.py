"""The pickler for jobs. It notes which modules a job needs and which code it carries by value."""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from ...protocol.codec import SMALL_BYTES
from .. import frameworks


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.buffers: list[memoryview] = []
        self.modules: set[str] = set()
        self.code_by_value: list[Any] = []
        self._reducers = [framework.reduce_in_job for framework in frameworks.loaded()]
        buffers = self.buffers

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= SMALL_BYTES:
                buffers.append(raw)
            return raw.nbytes < SMALL_BYTES

        super().__init__(types.SimpleNamespace(write=write), protocol=5, buffer_callback=keep_inside)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (type, types.FunctionType)):
            reduced = super().reducer_override(value)
            if reduced is NotImplemented:
                self.modules.add(str(value.__module__))
            else:
                self.code_by_value.append(value)
            return reduced
        if issubclass(kind, types.ModuleType):
            self.modules.add(value.__name__)
        elif kind is types.BuiltinFunctionType:
            self.modules.add(str(value.__module__))
        for reducer in self._reducers:
            if (reduced := reducer(value)) is not NotImplemented:
                return reduced
        return NotImplemented
