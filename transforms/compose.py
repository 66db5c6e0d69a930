"""Chains of steps and other callables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, TypeGuard, cast

from .decode import decode_image
from .plan import Plan
from .step import Step, check_order

Transform = Callable[[Any], Any]


def is_fusable(transform: object) -> TypeGuard[Step]:
    """Whether calling it does just what lowering it does. A user's subclass may do more."""
    return isinstance(transform, Step) and type(transform).__call__ is Step.__call__


class Compose:
    """Apply `transforms` in order. Runs of built-in steps are fused; other callables run as written."""

    def __init__(self, transforms: Iterable[Transform]) -> None:
        self.transforms = list(transforms)
        self._compile(list(self._leaves()))

    def __call__(self, image: Any) -> Any:
        leaves = list(self._leaves())  # Users edit `transforms` in place, as they do torchvision's.
        if len(leaves) != len(self._compiled) or not all(map(operator.is_, leaves, self._compiled)):
            self._compile(leaves)
        stages = self._stages
        if isinstance(image, bytes | bytearray | memoryview) and not (stages and isinstance(stages[0], Plan)):
            image = decode_image(bytes(image))
        for stage in stages:
            image = stage(image)
        return image

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.transforms!r})"

    def _leaves(self) -> Iterator[Transform]:
        for transform in self.transforms:
            if type(transform) is Compose:
                yield from transform._leaves()
            else:
                yield transform

    def _compile(self, leaves: list[Transform]) -> None:
        for number, leaf in enumerate(leaves, 1):
            if not callable(leaf):
                raise TypeError(f"step {number} of Compose is not callable: {leaf!r}")
        check_order([leaf if is_fusable(leaf) else None for leaf in leaves])
        stages: list[Transform] = []
        for fusable, run in groupby(leaves, is_fusable):
            members = list(run)
            stages += [Plan(cast("list[Step]", members))] if fusable else members
        self._stages, self._compiled = stages, leaves
