"""Steps for one image at a time, whose parameters their own library draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from ....transforms.program import Program, Size
from ....transforms.step import Step, ValueStep


@dataclass(frozen=True, eq=False)
class Drawn(Step):
    draw: Callable[[Program], object]  # Emits the ops.
    like: Step | None = None  # Feedline's own form of it, if it has one.

    def lower(self, program: Program) -> None:
        self.draw(program)

    def output_size(self, size: Size | None) -> None:
        return None

    def output_channels(self, channels: int | None) -> int | None:
        return self.like.output_channels(channels) if self.like else channels

    def may_overtake(self, value_steps: Sequence[ValueStep]) -> bool:
        return self.like is not None and self.like.may_overtake(value_steps)


class StandIn(Image.Image):
    """Shows a library the size and mode that the program's image has by now. It has no pixels."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @property
    def size(self) -> tuple[int, int]:
        return int(self.program.widths[0]), int(self.program.heights[0])

    @property
    def mode(self) -> str:
        return "L" if self.program.channels == 1 else "RGB"
