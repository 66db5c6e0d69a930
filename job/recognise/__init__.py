"""Finds the datasets and transforms that Feedline can run faster than they are written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...transforms.backend import describe_backend
from ..fused import FusedDataset
from . import folders
from .provenance import Unfusable, class_path

# Keyed by a class's module and name, so that no framework is imported and no subclass matches.
_DATASETS: dict[str, Callable[[Any], tuple[FusedDataset, list[str]]]] = {**folders.DATASETS}


@dataclass(frozen=True)
class Recognition:
    dataset: FusedDataset | None  # None: run the user's dataset as written.
    notes: tuple[str, ...]  # What was fused, and why the rest was not.


def recognise(dataset: object) -> Recognition:
    """Look at `dataset` as it is now, without changing it."""
    cls = type(dataset)
    try:
        if class_path(cls) not in _DATASETS:
            raise Unfusable(_why_unknown(cls))
        fused, notes = _DATASETS[class_path(cls)](dataset)
    except Unfusable as reason:
        return Recognition(None, (f"as written: the dataset {cls.__name__}, because {reason}",))
    return Recognition(fused, (f"recognised {class_path(cls)}, for the {describe_backend()}", *notes))


def _why_unknown(cls: type) -> str:
    for base in cls.__mro__[1:]:
        if class_path(base) in _DATASETS:
            return f"it is a subclass of {base.__name__}, and may load its samples differently"
    return "Feedline does not know its class"
