"""NumPy batches, collated by torch's rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ...protocol.codec import SMALL_BYTES
from ...protocol.memory import Allocate
from ...transforms.core.batches import rebuilt
from ...transforms.core.pictures import is_tensor
from .base import Framework

_UNSUPPORTED = "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found {}"


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack a list of samples into NumPy arrays, field by field, as torch's function does into tensors."""
    return _collate(batch, None)


def default_convert(sample: Any) -> Any:
    """Turn the tensors and NumPy scalars in one sample into arrays."""
    if is_tensor(sample) or isinstance(sample, (np.number, np.bool_)):
        return _as_array(sample)
    if isinstance(sample, Mapping):
        return like(sample, {key: default_convert(sample[key]) for key in sample})
    if isinstance(sample, Sequence) and not isinstance(sample, (str, bytes)):
        return like(sample, [default_convert(field) for field in sample])
    return sample


def _collate(batch: Sequence[Any], allocate: Allocate | None) -> Any:
    first = batch[0]
    if isinstance(first, np.ndarray) or is_tensor(first):
        return _stack([_as_array(sample) for sample in batch], allocate)
    if isinstance(first, (np.number, np.bool_, int, float)):
        return _numbers(batch)
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, Mapping):
        return like(first, {key: _collate([s[key] for s in batch], allocate) for key in first})
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise RuntimeError("each element in list of batch should be of equal size")
        return like(first, [_collate(field, allocate) for field in zip(*batch, strict=True)])
    raise TypeError(_UNSUPPORTED.format(type(first)))


def _numbers(batch: Sequence[Any]) -> npt.NDArray[Any]:
    numbers = np.array(batch)  # With a dtype, NumPy would turn None into NaN and parse strings.
    if numbers.dtype.kind not in "bi" and all(isinstance(sample, int) for sample in batch):
        raise ValueError(f"Overflow: {max(batch, key=abs)} does not fit in an int64")
    if numbers.dtype.kind not in "biufc":
        raise TypeError(_UNSUPPORTED.format({type(sample).__name__ for sample in batch}))
    return numbers


def _as_array(value: Any) -> npt.NDArray[Any]:
    if is_tensor(value):
        try:
            value = value.numpy(force=True)
        except TypeError as error:
            raise TypeError(
                f"{error}: NumPy cannot hold this tensor, so use feedline.torch.DataLoader"
            ) from None
    return np.asarray(value)


def _stack(arrays: list[npt.NDArray[Any]], allocate: Allocate | None) -> npt.NDArray[Any]:
    shape = arrays[0].shape
    for at, array in enumerate(arrays):
        if array.dtype.kind in "SUO":
            raise TypeError(_UNSUPPORTED.format(array.dtype))
        if array.shape != shape:
            raise RuntimeError(
                f"stack expects each array to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(array.shape)} at entry {at}"
            )
    dtype = np.result_type(*{array.dtype for array in arrays})
    size = len(arrays) * arrays[0].size * dtype.itemsize
    memory = allocate(size) if allocate and size >= SMALL_BYTES else None
    return np.stack(arrays, out=np.ndarray((len(arrays), *shape), dtype, memory))


def like(model: Any, fields: dict[Any, Any] | list[Any]) -> Any:
    """`fields` in the type of container that `model` is. As under torch, a plain tuple becomes a list."""
    if isinstance(model, tuple) and not hasattr(model, "_fields"):
        return fields
    try:
        return rebuilt(model, fields if isinstance(fields, dict) else dict(enumerate(fields)))
    except TypeError:  # The container cannot be built from its items, as a range cannot.
        return fields


class NumPyFramework(Framework):
    """The framework of `feedline.DataLoader`, whose batches are NumPy arrays."""

    def collate(self, samples: Any, allocate: Allocate | None) -> Any:
        return _collate(samples, allocate)

    def convert(self, sample: Any) -> Any:
        return default_convert(sample)

    def adopt(self, array: npt.NDArray[Any]) -> Any:
        return array
