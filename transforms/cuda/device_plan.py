"""Says how much of a plan a device can run, and lowers that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..dtypes import UINT8
from ..inputs import Inputs
from ..plan import Plan, channels_diverge, finish_patch
from ..program import Array, Layout, Op, Program, Size
from ..randomness import Draws
from ..step import ValueStep, lower_steps


@dataclass(slots=True)
class SizedProgram(Program):
    sizes_before: list[Array] = field(default_factory=list)  # Each op's.

    @property
    def sizes(self) -> Array:
        return np.column_stack([self.heights, self.widths])

    def emit(self, *arguments: Any, **options: Any) -> None:
        self.sizes_before.append(self.sizes)
        Program.emit(self, *arguments, **options)


class DevicePlan(Plan):
    def why_not_in_one_launch(self, size: Size | None, channels: int) -> str | None:
        if self.output_size(size) is None:
            return "the results differ in size"
        if channels not in (1, 3) or channels_diverge(self.steps, channels):
            return "the images do not all have 1 channel, or all 3"
        if not self._in_place:
            return "CUDA kernels take only uint8 pixels, and these steps get other values"
        return None

    def can_launch_head(self, size: Size | None, channels: int) -> bool:
        """Whether a device can do the steps on pixels, so that only the rest is left to the host."""
        head = DevicePlan(self.pixel_steps)
        return bool(self.value_steps) and head.why_not_in_one_launch(size, channels) is None

    def result_form(self, size: Size | None, channels: int) -> tuple[tuple[int, ...], Array, bool]:
        """An image's shape in memory, what becomes of each channel's levels, and whether it is in planes."""
        self._require(Layout.HWC)
        final_size, final_channels = self.output_size(size), self.output_channels(channels)
        assert final_size is not None and final_channels is not None
        planar = self._is_planar(self.output_layout())
        table = self._table(final_channels, planar)
        if table is None:
            table = np.tile(np.arange(256, dtype=UINT8), (final_channels, 1))
        return (final_channels, *final_size) if planar else (*final_size, final_channels), table, planar

    def lower_pixels(self, inputs: Inputs, sizes: Array, draws: Draws) -> SizedProgram:
        program = SizedProgram(sizes[:, 0], sizes[:, 1], draws, channels=inputs.channels)
        if report := inputs.on_error:
            program.on_error = lambda error, row: report(error, inputs.first_row + row)
        lower_steps(self.pixel_steps, program)
        return program

    def lower_patches(self, program: Program) -> Iterator[tuple[Op, Callable[[Array], Array]]]:
        """The ops that erase parts of the result, each with what later steps would make of its values."""
        steps = self.value_steps + self.later_steps if self.later_steps else ()
        for number, step in enumerate(steps):
            lower_steps([step], program)
            ops = program.take_ops()
            for op in () if isinstance(step, ValueStep) else ops:
                yield op, partial(finish_patch, program.dtype, steps[number:])
