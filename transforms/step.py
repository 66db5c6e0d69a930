"""The base classes of steps, and the check on their order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from .program import Array, Layout, Program, Size

if TYPE_CHECKING:
    from .plan import Plan


class TransformOrderError(ValueError):
    """A step cannot take what the steps before it make."""


class Step(ABC):
    """A small immutable value that says which kernels to run on an image, with which parameters."""

    needs: ClassVar[Layout | None] = None  # None: either.
    makes: ClassVar[Layout | None] = None  # None: what it was given.

    @abstractmethod
    def lower(self, program: Program) -> None:
        """Draw parameters for all of the program's images at once, and emit ops."""

    def output_size(self, size: Size | None) -> Size | None:
        """The size of every result, given that of every input. None stands for sizes that vary."""
        return size

    def __call__(self, image: Any) -> Any:
        return self._alone(image)

    @cached_property
    def _alone(self) -> Plan:
        from .plan import Plan  # Plans are made of steps.

        return Plan([self])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_alone"}

    def _settle(self, **fields: object) -> None:
        """Store checked arguments from a frozen dataclass's constructor."""
        vars(self).update(fields)


class ValueStep(Step):
    """A step whose result depends only on each value and its channel.

    On uint8 pixels a run of these becomes one look-up table, so they need no kernel on any back end.
    """

    @abstractmethod
    def map_values(self, image: Array) -> Array:
        """Map an array whose last axis is the channel."""

    def lower(self, program: Program) -> None:
        program.emit(self.map_values)
        program.layout = self.makes or program.layout


def check_order(chain: Sequence[object]) -> None:
    """Raise if a step is sure to get the wrong layout. Anything may come out of other callables."""
    layout: Layout | None = None
    cause = ""
    for number, step in enumerate(chain, 1):
        if not isinstance(step, Step):
            layout = None
            continue
        name = f"{type(step).__name__} (step {number})"
        if layout and step.needs and step.needs is not layout:
            raise TransformOrderError(
                f"{name} needs a{'n' * (step.needs is Layout.HWC)} {step.needs.value} image, but {cause}: "
                "swap them, or remove one"
            )
        if step.makes:
            layout, cause = step.makes, f"{name} made it {step.makes.value}"
        elif step.needs and not layout:
            layout, cause = step.needs, f"{name} before it needs {step.needs.value}"
