"""Collates samples of unequal lengths, such as waveforms, their features and tokens."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import reduce
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ...transforms.core.batches import is_array
from ...transforms.core.pictures import is_tensor
from . import OPTIONAL, get
from .numpy import default_convert, like


class Padded(NamedTuple):
    """One field of a batch: its samples, padded at their ends and stacked, and the length that each had."""

    values: Any
    lengths: Any


def pad_collate(
    batch: Sequence[Any],
    *,
    value: float | Mapping[Any, float] = 0,
    axis: int = -1,
    framework: str | None = None,
) -> Any:
    """Collate as the default does, but make each array or list of numbers a pair, `(values, lengths)`.

    A field is a pair even if its lengths happen to be equal, so that all batches have the same form.

    Args:
        batch: The samples. They may be tuples and dicts, to any depth.
        value: What to pad with. A dict gives it for some fields, by key or position, and the others get 0.
        axis: The axis of a sample along which lengths vary.
        framework: "numpy", "torch" or "mxnet", whose arrays to give. The default is that of the arrays
            in the first sample.
    """
    if framework not in (None, "numpy", *OPTIONAL):
        raise ValueError(f"framework must be 'numpy', 'torch' or 'mxnet', but got {framework!r}")
    if not len(batch):
        raise ValueError("pad_collate needs at least one sample")
    if isinstance(value, Mapping) and (unknown := value.keys() - _keys_within(batch[0])):
        raise ValueError(f"pad_collate has a value for {unknown.pop()!r}, but the samples have no such field")
    framework = framework or _framework_in(batch[0]) or "numpy"
    return _Collator(value, axis, framework).collate(list(batch), ())


class _Collator(NamedTuple):
    """The settings of one call of `pad_collate`, which it applies to each field."""

    value: float | Mapping[Any, float]
    axis: int
    framework: str

    def collate(self, items: list[Any], keys: tuple[Any, ...]) -> Any:
        """Collate one field. `keys` lead to it from the top of a sample."""
        first = items[0]
        if all(map(_has_length, items)):
            return self._pad(items, keys)
        if all(map(_is_text, items)):
            return items
        if not isinstance(first, Mapping | list | tuple):
            return get(self.framework).collate(items, None)
        for at, item in enumerate(items):
            if _keys_of(item) != _keys_of(first):
                raise ValueError(
                    f"pad_collate: {_name(keys)} has other fields in sample {at} than in sample 0"
                )
        fields = {key: self.collate([item[key] for item in items], (*keys, key)) for key in _keys_of(first)}
        return like(first, fields if isinstance(first, Mapping) else list(fields.values()))

    def _pad(self, items: list[Any], keys: tuple[Any, ...]) -> Padded:
        # Tensors stay tensors, as NumPy lacks some of their types.
        as_tensors = self.framework == "torch" and all(map(is_tensor, items))
        library: Any = sys.modules["torch"] if as_tensors else np
        if not as_tensors:
            items = list(map(_as_array, items))
        shape, lengths = self._shape(items, keys)
        # An empty sample has no say in the type, which for an empty list is only a guess.
        dtypes = {item.dtype for item, length in zip(items, lengths, strict=True) if length}
        dtype = reduce(library.promote_types, dtypes or [items[0].dtype])
        values = items[0].new_empty(shape, dtype=dtype) if as_tensors else np.empty(shape, dtype)
        filler, before = self._filler(library, dtype, keys), (slice(None),) * (self.axis % items[0].ndim)
        for at, (item, length) in enumerate(zip(items, lengths, strict=True)):
            values[(at, *before, slice(length))] = item
            values[(at, *before, slice(length, None))] = filler
        adopt = get(self.framework).adopt
        return Padded(values if as_tensors else adopt(values), adopt(np.array(lengths, np.int64)))

    def _shape(self, items: list[Any], keys: tuple[Any, ...]) -> tuple[tuple[int, ...], list[int]]:
        """The shape of the padded field, and each sample's length."""
        first, lengths = list(items[0].shape), []
        if not -len(first) <= self.axis < len(first):
            raise ValueError(f"pad_collate: {_name(keys)} has the shape {first}, and so no axis {self.axis}")
        for at, item in enumerate(items):
            shape = list(item.shape)
            if len(shape) == len(first):
                lengths.append(shape[self.axis])
                shape[self.axis] = first[self.axis]
            if shape != first:
                raise ValueError(
                    f"pad_collate pads only axis {self.axis}, but {_name(keys)} has the shape {first} in "
                    f"sample 0 and {list(item.shape)} in sample {at}: pass the one that varies as axis="
                )
        first[self.axis] = max(lengths)
        return (len(items), *first), lengths

    def _filler(self, library: Any, dtype: Any, keys: tuple[Any, ...]) -> float:
        value = self.value
        if isinstance(value, Mapping):
            value = next((value[key] for key in reversed(keys) if key in value), 0)
        if "int" in str(dtype):
            limits = library.iinfo(dtype)
            fits = limits.min <= value <= limits.max and not value % 1
        else:
            fits = "bool" not in str(dtype) or value in (0, 1)
        if not fits:
            raise ValueError(
                f"pad_collate: {_name(keys)} is {dtype}, which cannot hold {value}: convert it, or give "
                "each field its own value in a dict"
            )
        return value


def _has_length(item: Any) -> bool:
    if isinstance(item, list):
        return all(issubclass(kind, Number) for kind in set(map(type, item)))
    return (is_array(item) or _is_mxnets(item)) and item.ndim > 0 and not _is_text(item)


def _as_array(item: Any) -> Any:
    if isinstance(item, list):
        return np.array(item, None if item else np.int64)
    return item.asnumpy() if _is_mxnets(item) else default_convert(item)


def _is_mxnets(item: Any) -> bool:
    mxnet = sys.modules.get("mxnet")
    return mxnet is not None and isinstance(item, mxnet.nd.NDArray)


def _is_text(item: Any) -> bool:
    """Whether it is a string, or several. Those are kept as they are."""
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "SUO"
    return all(isinstance(each, str | bytes) for each in (item if isinstance(item, list) else [item]))


def _keys_of(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item.keys()
    return range(len(item)) if isinstance(item, list | tuple) else ()


def _keys_within(item: Any) -> set[Any]:
    """The keys and positions of a sample's fields, at any depth."""
    keys = () if _has_length(item) else _keys_of(item)
    return set(keys).union(*(_keys_within(item[key]) for key in keys))


def _framework_in(item: Any) -> str | None:
    if is_tensor(item) or _is_mxnets(item):
        return "torch" if is_tensor(item) else "mxnet"
    return next(filter(None, (_framework_in(item[key]) for key in _keys_of(item))), None)


def _name(keys: tuple[Any, ...]) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in keys)
