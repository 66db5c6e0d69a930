"""A batch's arrays between the host and a GPU, in each loader's own array type."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ...transforms.dtypes import BFLOAT16
from ...transforms.pictures import array_of
from ...transforms.program import Array
from ..frameworks.mxnet_compat import import_mxnet
from . import libraries
from .arrays import DeviceArray
from .containers import map_leaves
from .errors import DeviceError

_MXNET_SEEDS = 2**31 - 1


class Bridge:
    """What a GPU stage needs to know of an array type. This class is for NumPy's, which become CuPy's."""

    def __init__(self, index: int) -> None:
        self.index = index

    def is_leaf(self, value: Any) -> bool:
        """Whether a value that may look like a container is to be moved whole."""
        return False

    def content(self, leaf: Any) -> Array | None:
        """What the stage is to upload for a leaf, if anything."""
        if type(leaf) not in (np.ndarray, np.memmap):
            return None
        if leaf.dtype == BFLOAT16:
            return np.asarray(leaf)
        # A GPU has no strings, objects or long doubles.
        if leaf.dtype.kind not in "biufc" or leaf.dtype.char in "gG":
            return None
        return np.asarray(leaf, leaf.dtype.newbyteorder("="))

    def resident(self, leaf: Any) -> DeviceArray | None:
        """A leaf that is a plain array on this GPU already."""
        cupy = sys.modules.get("cupy")
        if cupy is None or type(leaf) is not cupy.ndarray or leaf.device.id != self.index:
            return None
        return DeviceArray(libraries.Memory(leaf.data.ptr, leaf), leaf.shape, leaf.strides, leaf.dtype)

    def adopt(self, array: DeviceArray) -> Any:
        return libraries.cupy_array(array)

    def move(self, leaf: Any) -> Any:
        """Have the framework move a leaf that the stage did not."""
        return leaf

    def move_all(self, batch: Any) -> Any:
        return map_leaves(batch, self.move, self.is_leaf)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """For a generator on this GPU that only the framework knows."""
        yield


class TorchBridge(Bridge):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._torch = importlib.import_module("torch")
        self._device = libraries.torch_gpu(index)

    def is_leaf(self, value: Any) -> bool:
        return moves_itself(value)

    def content(self, leaf: Any) -> Array | None:
        if not self._is_plain(leaf):
            return None
        try:
            return array_of(leaf)
        except (TypeError, RuntimeError):  # Sparse, quantised, with gradients, or on a device.
            return None

    def resident(self, leaf: Any) -> DeviceArray | None:
        if not self._is_plain(leaf) or leaf.device != self._device or leaf.layout != self._torch.strided:
            return None
        if leaf.requires_grad or leaf.is_quantized or leaf.is_nested or leaf.is_conj() or leaf.is_neg():
            return None
        sample = self.content(self._torch.empty(1, dtype=leaf.dtype, device="cpu"))
        if sample is None:
            return None
        strides = tuple(stride * sample.itemsize for stride in leaf.stride())
        return DeviceArray(libraries.Memory(leaf.data_ptr(), leaf), tuple(leaf.shape), strides, sample.dtype)

    def _is_plain(self, leaf: Any) -> bool:
        return type(leaf) is self._torch.Tensor and not vars(leaf) and leaf.numel() > 0

    def adopt(self, array: DeviceArray) -> Any:
        if array.dtype == BFLOAT16:
            return self.adopt(replace(array, dtype=np.dtype(np.int16))).view(self._torch.bfloat16)
        return libraries.torch_tensor(array, self._device)

    def move(self, leaf: Any) -> Any:
        return leaf.to(self._device) if moves_itself(leaf) else leaf


class MXNetBridge(Bridge):
    """MXNet's engine orders all that touches an NDArray, so those are left for it to copy."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._mx = import_mxnet()
        self._context = mxnet_gpu(index)

    def content(self, leaf: Any) -> Array | None:
        return None

    def resident(self, leaf: Any) -> DeviceArray | None:
        return None

    def adopt(self, array: DeviceArray) -> Any:
        from ..frameworks.mxnet_memory import lend

        if array.dtype == BFLOAT16:
            raise TypeError("MXNet has no arrays of dtype bfloat16")
        # An NDArray has no strides, so MXNet is given the axes in memory's order and transposes them.
        order = sorted(range(len(array.shape)), key=lambda axis: -array.strides[axis])
        view = libraries.cupy_array(array).transpose(order)
        kind = self._mx.np.ndarray if self._mx.is_np_array() else self._mx.nd.NDArray
        stored = kind(lend(view, array.memory.address, view.__dlpack_device__()))
        return stored if order == sorted(order) else stored.transpose(np.argsort(order).tolist())

    def move(self, leaf: Any) -> Any:
        return leaf.as_in_context(self._context) if isinstance(leaf, self._mx.nd.NDArray) else leaf

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """MXNet cannot save a generator. The next best is to go on from a seed that it draws."""
        later = int(self._mx.nd.random.randint(0, _MXNET_SEEDS, shape=1, ctx=self._context).asnumpy()[0])
        self._mx.random.seed(seed % _MXNET_SEEDS, self._context)
        try:
            yield
        finally:
            self._mx.random.seed(later, self._context)


BRIDGES: dict[str, type[Bridge]] = {"numpy": Bridge, "torch": TorchBridge, "mxnet": MXNetBridge}


def moves_itself(value: Any) -> bool:
    """Tensors, and what knows best which of its parts belong on a device, such as a PackedSequence."""
    return callable(getattr(type(value), "to", None))


def mxnet_gpu(index: int) -> Any:
    mx = import_mxnet()
    if not mx.runtime.Features().is_enabled("CUDA"):
        raise DeviceError(f"NDArrays on gpu({index}) need CUDA, but this MXNet was built without it")
    return mx.gpu(index)


def to_host(batch: Any) -> Any:
    """Each array in its own library's type for the host, whichever loader it is for."""
    cupy, torch, mx = map(sys.modules.get, ("cupy", "torch", "mxnet"))

    def fetch(leaf: Any) -> Any:
        if cupy and isinstance(leaf, cupy.ndarray):
            return leaf.get(order="A")
        if mx and isinstance(leaf, mx.nd.NDArray):
            return leaf.as_in_context(mx.cpu())
        return leaf.to("cpu") if torch and moves_itself(leaf) else leaf

    return map_leaves(batch, fetch, moves_itself if torch else None)
