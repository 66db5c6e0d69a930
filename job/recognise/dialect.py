"""How another library's transforms are described to the recogniser."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...transforms.compose import Transform
from ...transforms.step import Step


class Kind(enum.Enum):
    """The type in which an image passes from one step to the next."""

    ARRAY = "an array"
    PILLOW = "a Pillow image"
    TENSOR = "a tensor"


@dataclass(frozen=True)
class Translation:
    steps: tuple[Step, ...]
    kinds: Mapping[Kind, Kind]  # For each type on which `steps` match the original, the type it returns.


@dataclass(frozen=True)
class Dialect:
    """Both tables are keyed by a class's module and name. Their functions may raise Unfusable."""

    steps: Mapping[str, Callable[[Any], Translation]]
    chains: Mapping[str, Callable[[Any], Sequence[Transform]]]
