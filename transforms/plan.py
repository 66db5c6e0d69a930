"""A chain of steps, arranged for a back end.

A plan has three parts, any of which may be empty: steps on uint8 pixels, which become kernel calls;
value steps, which become one look-up table applied as the result is written; and steps after those,
which run on the reference kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from .backend import open_images
from .inputs import Files, Inputs
from .pictures import Picture
from .program import Array, Layout, Program, Size
from .randomness import Draws, current_draws
from .reference import apply_ops
from .step import Step, ValueStep, check_order

Allocate = Callable[[int], Array]

# Files are read this many at a time: enough to spread the cost of drawing, few enough to stay in cache.
_FILES_AT_ONCE = 32


class Plan:
    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = tuple(steps)
        check_order(self.steps)
        self.pixel_steps = tuple(takewhile(lambda step: not isinstance(step, ValueStep), self.steps))
        rest = self.steps[len(self.pixel_steps) :]
        self.value_steps = tuple(takewhile(lambda step: isinstance(step, ValueStep), rest))
        self.later_steps = rest[len(self.value_steps) :]
        self._needy = next((step for step in self.steps if step.needs), None)
        self._tables: dict[int, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.steps,)

    def __repr__(self) -> str:
        return f"Plan({list(self.steps)})"

    @property
    def needs(self) -> Layout | None:
        return self._needy.needs if self._needy else None

    def output_size(self, size: Size | None = None) -> Size | None:
        """The size of every result, or None if it depends on the image."""
        for step in self.steps:
            size = step.output_size(size)
        return size

    def __call__(self, image: Any) -> Any:
        """Transform one image of any supported type, drawing for the current sample."""
        draws = current_draws()
        if isinstance(image, bytes | bytearray | memoryview):
            return self.run(Inputs([bytes(image)]), draws)[0]
        picture = Picture.of(image, self.needs)
        self._require(picture.layout)
        pixels, layout = picture.pixels, picture.layout
        if pixels.dtype == np.uint8 and layout is Layout.HWC and picture.mode in (None, "L", "RGB"):
            result = self.run(Inputs([pixels], pixels.shape[2]), draws)[0]
        else:
            heights, widths = np.array(pixels.shape[:2], np.int64)[:, None]
            program = Program(heights, widths, draws, layout, picture.mode)
            _lower(self.steps, program)
            result = np.array(_laid_out(apply_ops(program.ops, pixels, 0), program.layout), order="C")
        return picture.restore(result, _layout_after(self.steps, layout))

    def run(self, inputs: Inputs, draws: Draws) -> list[Array]:
        """One new array for each image."""
        return self._run_in_parts(inputs, draws, None)

    def stack(self, inputs: Inputs, draws: Draws, allocate: Allocate, size: Size | None = None) -> Array:
        """All the results as one array in `allocate`'s memory. `size` is the inputs', if they share one."""
        size = self.output_size(size)
        if size is None:
            raise ValueError(f"the results of {self!r} differ in size, so they cannot be stacked")
        self._require(Layout.HWC)
        dtype = _map_values(self.steps, inputs.channels).dtype
        shape = (len(inputs), *_shape(size, inputs.channels, _layout_after(self.steps, Layout.HWC)))
        nbytes = len(inputs) * size[0] * size[1] * inputs.channels * dtype.itemsize
        batch = allocate(nbytes)[:nbytes].view(dtype).reshape(shape)
        self._run_in_parts(inputs, draws, list(batch))
        return batch

    def _run_in_parts(self, inputs: Inputs, draws: Draws, outs: list[Array] | None) -> list[Array]:
        self._require(Layout.HWC)
        if not isinstance(inputs.items, Files) or len(inputs) <= _FILES_AT_ONCE:
            return self._run(inputs, draws, outs) if len(inputs) else []
        results = []
        for start in range(0, len(inputs), _FILES_AT_ONCE):
            rows = slice(start, start + _FILES_AT_ONCE)
            forked = draws.fork(rows)
            results += self._run(inputs.part(rows), forked, outs[rows] if outs else None)
        draws.calls = forked.calls
        return results

    def _run(self, inputs: Inputs, draws: Draws, outs: list[Array] | None) -> list[Array]:
        images = open_images(inputs)
        program = Program(images.sizes[:, 0], images.sizes[:, 1], draws)
        _lower(self.pixel_steps, program)
        table = self._table(inputs.channels)
        layout = program.layout = _layout_after(self.value_steps, Layout.HWC)

        rendered = outs
        if rendered is None or self.later_steps:
            dtype = np.uint8 if table is None else table.dtype
            sizes = zip(program.heights.tolist(), program.widths.tolist(), strict=True)
            rendered = [np.empty(_shape(size, inputs.channels, layout), dtype) for size in sizes]
        images.render(program.take_ops(), table, layout, rendered)
        if not self.later_steps:
            return rendered

        _lower(self.later_steps, program)
        for row, image in enumerate(rendered):
            image = apply_ops(program.ops, image.transpose(1, 2, 0) if layout is Layout.CHW else image, row)
            if outs is None:
                rendered[row] = np.array(_laid_out(image, program.layout), order="C")
            else:
                outs[row][...] = _laid_out(image, program.layout)
        return outs or rendered

    def _table(self, channels: int) -> Array | None:
        if self.value_steps and channels not in self._tables:
            self._tables[channels] = _map_values(self.value_steps, channels)
        return self._tables.get(channels)

    def _require(self, layout: Layout) -> None:
        if self.needs not in (None, layout):
            fix = "put ToTensor before it" if layout is Layout.HWC else "it is a tensor already"
            raise TypeError(
                f"{type(self._needy).__name__} cannot take an image in {layout.value} layout: {fix}"
            )


def _lower(steps: Sequence[Step], program: Program) -> None:
    for step in steps:
        step.lower(program)


def _map_values(steps: Sequence[Step], channels: int) -> Array:
    """What the value steps among `steps` make of each uint8 level: shape (channels, 256)."""
    levels: Array = np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 256, channels)
    for step in steps:
        if isinstance(step, ValueStep):
            levels = step.map_values(levels)
    return np.ascontiguousarray(levels[0].T)


def _layout_after(steps: Sequence[Step], layout: Layout) -> Layout:
    for step in steps:
        layout = step.makes or layout
    return layout


def _shape(size: Size, channels: int, layout: Layout) -> tuple[int, int, int]:
    return (channels, *size) if layout is Layout.CHW else (*size, channels)


def _laid_out(image: Array, layout: Layout) -> Array:
    return np.moveaxis(image, (0, 1), (-2, -1)) if layout is Layout.CHW else image
