"""Finds a dataset's layout, by going down through Feedline's views, torch's and users' own."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np

from ...compat.torch.datasets import DATASETS
from ..dataset import Dataset, Mapped, Selection
from ..description import Concatenation, SubsetOf
from ..storage.byte_source import Rows
from .layouts import Blocks, Layout, Plain, joined, picked

_LONGEST_REORDERED = 1 << 20  # A longer epoch of a Mix would be slow to put in order.

_wrappers_above: ContextVar[tuple[int, ...]] = ContextVar("wrappers_above", default=())


def layout_of(dataset: Any) -> Layout | None:
    """The dataset's layout, or None if an ordinary shuffle suits it."""
    layout = _found(dataset)
    return None if isinstance(layout, Plain | None) or not 0 < layout.length == len(dataset) else layout


def blocks_of(dataset: Any) -> Rows | None:
    """What `Dataset._blocks` gives, for a view or a Mix too. It is for a dataset that reads one in order."""
    layout = layout_of(dataset)
    return None if layout is None else layout.bounds()


def layout_or_plain(dataset: Any, length: int) -> Layout:
    """The layout of a dataset that had this length when a view of it was made."""
    layout = layout_of(dataset)
    return layout if layout and layout.length == length else Plain(length)


def within_epochs(layout: Layout) -> Layout:
    """A like layout whose shuffle yields only the indices from 0 to its length."""
    if not layout.has_mix:
        return layout
    if layout.length <= _LONGEST_REORDERED:
        return picked(layout, range(layout.length))
    return Plain(layout.length) if (bounds := layout.bounds()) is None else Blocks(bounds, layout.run)


def _found(dataset: Any) -> Layout | None:
    if isinstance(dataset, Mapped):
        return layout_of(dataset.base)
    if isinstance(dataset, Selection):
        return _of_subset(dataset.base, dataset.indices)
    if isinstance(dataset, Dataset):
        if own := dataset._layout():
            return own
        if (bounds := dataset._blocks()) is not None:
            return Blocks(bounds)
    match _described(dataset):
        case SubsetOf(base, indices):
            return _of_subset(base, indices)
        case Concatenation(pieces, ends):
            return joined(list(map(layout_or_plain, pieces, np.diff([0, *ends]).tolist())))
    return _of_wrapper(dataset)


def _of_wrapper(wrapper: Any) -> Layout | None:
    """A user's class that holds a dataset of its own length most likely passes its indices on.

    If it does not, the order is still a shuffle of all its samples.
    """
    if id(wrapper) in (above := _wrappers_above.get()) or not hasattr(type(wrapper), "__len__"):
        return None
    token = _wrappers_above.set((*above, id(wrapper)))  # It may hold a view of itself.
    try:
        for value in list(getattr(wrapper, "__dict__", {}).values()):
            is_known = issubclass(type(value), Dataset) or _described(value)
            if is_known and (layout := layout_of(value)) and layout.length == len(wrapper):
                return within_epochs(layout)
        return None
    finally:
        _wrappers_above.reset(token)


def _described(view: Any) -> object:
    """A subclass counts as its base. If it reads other rows than that would, the order is only slower."""
    for kind in type(view).__mro__:
        if describe := DATASETS.get(f"{kind.__module__}.{kind.__qualname__}"):
            try:
                return describe(view)
            except AttributeError:
                break
    return None


def _of_subset(dataset: Any, indices: Any) -> Layout | None:
    base = layout_of(dataset)
    if base is None or not len(indices):
        return None
    if isinstance(indices, range) and indices.step > 0 and indices[0] >= 0 and indices[-1] < base.length:
        return picked(base, indices)
    rows = np.asarray(indices)
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        return None
    rows = rows.astype(np.int64, copy=False)
    is_inside = rows.min() >= 0 and rows.max() < base.length  # Loading a row that is not will say so.
    return picked(base, rows if is_inside else rows % base.length)
