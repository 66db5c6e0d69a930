"""Finds a dataset's layout, by going down through Feedline's views and torch's."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...compat.torch.datasets import DATASETS
from ..dataset import Dataset, Mapped, Selection
from ..description import Concatenation, SubsetOf
from ..storage.byte_source import Rows
from .layouts import Blocks, Layout, Plain, joined, picked


def layout_of(dataset: Any) -> Layout | None:
    """The dataset's layout, or None if an ordinary shuffle suits it."""
    layout = _found(dataset)
    return None if isinstance(layout, Plain | None) or not 0 < layout.length == len(dataset) else layout


def blocks_of(dataset: Any) -> Rows | None:
    """What `Dataset._blocks` gives, for a view or a Mix too. It is for a dataset that reads one in order."""
    layout = layout_of(dataset)
    return layout and layout.bounds()


def layout_or_plain(dataset: Any, length: int) -> Layout:
    """The layout of a dataset that had this length when a view of it was made."""
    layout = layout_of(dataset)
    return layout if layout and layout.length == length else Plain(length)


def _found(dataset: Any) -> Layout | None:
    if isinstance(dataset, Mapped):
        return layout_of(dataset.base)
    if isinstance(dataset, Selection):
        return _of_subset(dataset.base, dataset.indices)
    if isinstance(dataset, Dataset):
        bounds = None if (own := dataset._layout()) else dataset._blocks()
        return own if bounds is None else Blocks(bounds)
    match _described(dataset):
        case SubsetOf(base, indices):
            return _of_subset(base, indices)
        case Concatenation(pieces, ends):
            return joined(list(map(layout_or_plain, pieces, np.diff([0, *ends]).tolist())))
    return None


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
