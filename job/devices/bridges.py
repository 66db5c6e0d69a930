"""A batch's arrays between the host and a GPU, in each loader's own array type."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...transforms.cuda.device import DeviceArray, DeviceError
from ...transforms.cuda.renderer import Renderer
from ...transforms.deferred import Deferred
from ...transforms.dtypes import BFLOAT16
from ...transforms.pictures import array_of
from ...transforms.program import Array
from ..frameworks.mxnet_compat import import_mxnet
from .containers import map_leaves

# For each leaf of a batch, what Feedline itself is to put on the device, if anything.
Cargo = list[Array | Deferred | DeviceArray | None]


class Bridge:
    """Takes a batch to a GPU in three stages: `cargo` picks its arrays, `carry` sends them, then `rebuild`.

    This class is for the loader that yields NumPy arrays, which become CuPy's.
    """

    def __init__(self, index: int) -> None:
        self.index = index

    def cargo(self, batch: Any) -> Cargo:
        found: Cargo = []

        def note(leaf: Any) -> Any:
            found.append(leaf if isinstance(leaf, Deferred | DeviceArray) else self._content(leaf))
            return leaf

        map_leaves(batch, note, self._is_leaf)
        return found

    def carry(
        self, cargo: Cargo, renderer: Renderer, lend: Callable[[DeviceArray], DeviceArray]
    ) -> list[Any]:
        """On any thread. The arrays that it returns are complete, so any stream may read them."""
        device = renderer.device
        arrays = [None if content is None else _on_device(content, renderer) for content in cargo]
        device.synchronize()
        with device.current():
            carried = [one and self._adopt(device.view(lend(one)), one.dtype) for one in arrays]
        device.synchronize()
        return carried

    def rebuild(self, batch: Any, carried: Sequence[Any] = ()) -> Any:
        """On the thread that will use the batch. The framework moves what was not carried."""
        arrays = iter(carried)

        def replace(leaf: Any) -> Any:
            array = next(arrays, None)
            return self._move(leaf) if array is None else array

        return map_leaves(batch, replace, self._is_leaf)

    def seed(self, seed: int) -> None:
        """For a generator on this device that only the framework knows."""

    def _is_leaf(self, value: Any) -> bool:
        return isinstance(value, Deferred | DeviceArray)

    def _content(self, leaf: Any) -> Array | None:
        if type(leaf) not in (np.ndarray, np.memmap):
            return None
        if leaf.dtype == BFLOAT16:
            return np.asarray(leaf)
        # A GPU has no strings, objects or long doubles.
        if leaf.dtype.kind not in "biufc" or leaf.dtype.char in "gG":
            return None
        return np.asarray(leaf, leaf.dtype.newbyteorder("="))

    def _adopt(self, view: Any, dtype: np.dtype[Any]) -> Any:
        return view

    def _move(self, leaf: Any) -> Any:
        return leaf


class TorchBridge(Bridge):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._torch = importlib.import_module("torch")
        self._device = torch_gpu(index)

    def _is_leaf(self, value: Any) -> bool:
        return super()._is_leaf(value) or moves_itself(value)

    def _content(self, leaf: Any) -> Array | None:
        if type(leaf) is not self._torch.Tensor or vars(leaf) or not leaf.numel():
            return None
        try:
            return array_of(leaf)
        except (TypeError, RuntimeError):  # Sparse, quantised, with gradients, or on a device.
            return None

    def _adopt(self, view: Any, dtype: np.dtype[Any]) -> Any:
        if dtype == BFLOAT16:
            return self._torch.from_dlpack(view.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_dlpack(view)

    def _move(self, leaf: Any) -> Any:
        return leaf.to(self._device) if moves_itself(leaf) else leaf


class MXNetBridge(Bridge):
    """MXNet's engine orders all that touches an NDArray, so those are left for it to copy."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._mx = import_mxnet()
        self._context = mxnet_gpu(index)

    def seed(self, seed: int) -> None:
        self._mx.random.seed(seed % (2**31 - 1), self._context)

    def _content(self, leaf: Any) -> Array | None:
        return None

    def _adopt(self, view: Any, dtype: np.dtype[Any]) -> Any:
        from ..frameworks.mxnet_memory import lend

        if dtype == BFLOAT16:
            raise TypeError("MXNet has no arrays of dtype bfloat16")
        view = view if view.flags.c_contiguous else view.copy(order="C")
        address = (getattr(view, "__cuda_array_interface__", None) or view.__array_interface__)["data"][0]
        kind = self._mx.np.ndarray if self._mx.is_np_array() else self._mx.nd.NDArray
        return kind(lend(view, address, view.__dlpack_device__()))

    def _move(self, leaf: Any) -> Any:
        return leaf.as_in_context(self._context) if isinstance(leaf, self._mx.nd.NDArray) else leaf


BRIDGES: dict[str, type[Bridge]] = {"numpy": Bridge, "torch": TorchBridge, "mxnet": MXNetBridge}


def _on_device(content: Array | Deferred | DeviceArray, renderer: Renderer) -> DeviceArray:
    if isinstance(content, Deferred):
        return renderer.finish(content)
    return content if isinstance(content, DeviceArray) else renderer.upload(content)


def moves_itself(value: Any) -> bool:
    """Tensors, and what knows best which of its parts belong on a device, such as a PackedSequence."""
    return callable(getattr(type(value), "to", None))


def torch_gpu(index: int) -> Any:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        cause = "does not fit the driver" if torch.version.cuda else "was built without it"
        raise DeviceError(f"tensors on cuda:{index} need CUDA, but torch {torch.__version__} {cause}")
    return torch.device("cuda", index)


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
