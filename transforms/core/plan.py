"""Arranges a chain of steps for a back end, and runs it.

A plan has three parts, any of which may be empty: steps on uint8 pixels, which become kernel calls;
value steps, which become one look-up table applied as the result is written; and steps after those.
If these last only erase patches and map values, the table takes in their value steps too and the
patches are written over the result. Otherwise they run on the reference kernels. A crop or a flip that
comes after value steps joins the first part, where that changes no bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, cast

import numpy as np
from PIL import Image

from ..backends.choice import Images, open_images
from ..backends.reference import apply_ops
from ..decode.inputs import AnyBytes, Gathered, Inputs
from ..decode.pillow_source import OneImage
from ..decode.postponed import Placeholder, placeholder_of
from ..joint import run_jointly
from ..targets import is_boxes, is_mask
from .drawn import Recorder, Rewind
from .dtypes import UINT8, bits, convert
from .pictures import Picture
from .program import Array, Layout, Program, Size
from .randomness import Draws, current_draws
from .step import Step, ValueStep, channels_diverge, check_order, lower_steps

Allocate = Callable[[int], Array]
Outs = Sequence[Array]  # An array for each image, with its axes in memory's order. It may be a whole batch.

_SAMPLES = (tuple, list, Mapping)


class Plan:
    """A chain of steps that runs as one pass, on one image or on a whole batch."""

    def __init__(self, steps: Iterable[Step], draws_for: Sequence[Step] | None = None) -> None:
        """`draws_for` is the whole chain, if `steps` are its first part and another plan has the rest."""
        self.steps = tuple(steps)
        self._draws_for = self.steps if draws_for is None else draws_for
        check_order(self.steps)
        work = tuple(step for step in self.steps if not step.interleaves)
        self.interleaves = len(work) < len(self.steps)
        self.pixel_steps, self.value_steps, self.later_steps = _in_three_parts(work)
        rest = self.value_steps + self.later_steps
        # Whether all that follows the pixel steps can be done as the result is written, or over it.
        self.works_in_place = all(isinstance(part, ValueStep) or part.overwrites for part in _parts(rest))
        self._layout_step = next((part for part in _parts(self.steps) if part.needs), None)
        self._tables: dict[tuple[int, bool], Array | None] = {}
        self._dtypes: dict[int, np.dtype[Any]] = {}
        self._runner = ChunkedRunner()

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.steps,)

    def __repr__(self) -> str:
        return f"Plan({list(self.steps)})"

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self._draws_for)

    @property
    def draws_in_turn(self) -> bool:
        """Whether the plan draws from the global generators, so that the order of its images matters."""
        return bool(self.recorder.drawn)

    @property
    def needs(self) -> Layout | None:
        return self._layout_step.needs if self._layout_step else None

    def output_size(self, size: Size | None = None) -> Size | None:
        """The size of every result, or None if it depends on the image."""
        for step in self.steps:
            size = step.output_size(size)
        return size

    def output_channels(self, channels: int | None) -> int | None:
        """The number of channels of every result, or None if it depends on a draw."""
        for step in self.steps:
            channels = step.output_channels(channels)
        return channels

    def output_layout(self, layout: Layout = Layout.HWC) -> Layout:
        for step in self.steps:
            layout = step.makes or layout
        return layout

    def __call__(self, image: Any, *others: Any) -> Any:
        """Transform one image of any supported type, or one with its targets, drawing for the sample."""
        if others or isinstance(image, _SAMPLES) or is_mask(image) or is_boxes(image):
            return run_jointly(self, (image, *others) if others else image)
        draws = current_draws()
        if isinstance(image, AnyBytes):
            return self.run(Inputs([bytes(image)]), draws)[0]
        if isinstance(image, Image.Image) and image.mode == "RGB" and (placeholder := placeholder_of(image)):
            self._require(Layout.HWC)
            if self.value_steps or self.output_layout() is Layout.CHW:
                return self.run_one(OneImage(image), 3, image.info)[0]
            return self.postpone(placeholder, image.info)
        picture = Picture.of(image, self.needs)
        self._require(picture.layout)
        pixels, layout = picture.pixels, self.output_layout(picture.layout)
        if pixels.ndim == 4 and picture.layout is Layout.HWC:
            return self.run_clip(open_images(Inputs(image, image.shape[3])), image.shape[3])
        heights, widths = np.array(pixels.shape[:2], np.int64)[:, None]
        program = Program(heights, widths, draws, picture.layout, None, [], pixels.shape[-1], pixels.dtype)
        program.info = image.info if isinstance(image, Image.Image) else {}
        if pixels.dtype == np.uint8 and pixels.ndim == 3 and picture.mode in (None, "L", "RGB"):
            result = self._render(open_images(Inputs([pixels], pixels.shape[2])), program, None)[0]
        else:
            program.mode = picture.mode
            lower_steps(self.steps, program)
            result = np.array(self._in_memory_order(apply_ops(program.ops, pixels, 0), layout), order="C")
        made = picture.restore(self._logical_view(result), layout, still_pixels=not self.value_steps)
        return with_info(made, {}) if isinstance(made, Image.Image) and not program.info else made

    def run_one(self, image: Images, channels: int, info: dict[Any, Any]) -> tuple[Array, dict[Any, Any]]:
        """Transform one opened image. Returns a new array, and what Pillow would keep of `info`."""
        draws = current_draws()
        draws.recorded = []  # A call that failed may have left some.
        program = Program(image.sizes[:, 0], image.sizes[:, 1], draws, channels=channels, info=info)
        [made] = self._render(image, program, None)
        return made if program.made_planar else self._logical_view(made), program.info

    def run_clip(self, frames: Images, channels: int, out: Array | None = None) -> Array:
        """Transform frames of one size with the draws of one image. `out` has its axes in memory's order."""
        self._require(Layout.HWC)
        draws, (heights, widths) = current_draws(), frames.sizes.T
        draws.recorded = []
        self.recorder.record(Program(heights[:1], widths[:1], draws, channels=channels))
        shared = draws.take([0] * len(heights))
        shared.calls, draws.recorded = draws.calls, []
        size = int(heights[0]), int(widths[0])
        if out is None and self.output_size(size) and self.output_channels(channels):
            shape, dtype = self.stored_form(size, channels)
            out = np.empty((len(heights), *shape), dtype)
        made = self._render(frames, Program(heights, widths, shared, channels=channels), cast("Outs", out))
        return self._logical_view(np.stack(made) if out is None else out)

    def postpone(self, placeholder: Placeholder, info: dict[Any, Any]) -> Image.Image:
        """Draw for a postponed image, and return another. The plan must leave HWC pixels."""
        given, draws = placeholder.postponed, current_draws()
        draws.recorded = []
        heights, widths = np.array(given.size, np.int64)[:, None]
        program = Program(heights, widths, draws, channels=given.channels, info=info)
        self.recorder.record(program)
        lower_steps(self.steps, program)
        ops = (op for op in program.ops if op.active[0])
        size = program.heights.item(), program.widths.item()
        made = given.then(*ops, size=size, channels=program.channels)
        return placeholder.image_of(made, program.info.copy())

    def run(self, inputs: Inputs, draws: Draws) -> list[Array]:
        """Transform the images, and return a new array for each."""
        self._require(Layout.HWC)
        return list(map(self._logical_view, self._runner.run(self, inputs, draws, None)))

    def stack(self, inputs: Inputs, draws: Draws, allocate: Allocate, size: Size | None = None) -> Array:
        """All the results as one array in `allocate`'s memory. `size` is the inputs', if they share one."""
        shape, dtype = self.stored_form(size, inputs.channels)
        nbytes = len(inputs) * math.prod(shape) * dtype.itemsize
        batch = allocate(nbytes)[:nbytes].view(dtype).reshape(len(inputs), *shape)
        self._runner.run(self, inputs, draws, cast("Outs", batch))
        return self._logical_view(batch)

    def stored_form(self, size: Size | None, channels: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape in memory, and the type, that all results have."""
        final_size, final_channels = self.output_size(size), self.output_channels(channels)
        if final_size is None or final_channels is None:
            varies = "size" if final_size is None else "their number of channels"
            raise ValueError(f"the results of {self!r} differ in {varies}, so they cannot be stacked")
        self._require(Layout.HWC)
        planar = self._is_planar(self.output_layout())
        return _shape(final_size, final_channels, planar), self.output_dtype(channels)

    def record(self, sizes: Array, inputs: Inputs, draws: Draws) -> None:
        """Make the draws that come from the global generators, ahead of `render`."""
        self.recorder.record(_program(sizes, inputs, draws))

    def render(self, images: Images, inputs: Inputs, draws: Draws, outs: Any) -> list[Array]:
        """Run the steps on `inputs`, which a back end has opened as `images`."""
        return self._render(images, _program(images.sizes, inputs, draws), outs)

    def _render(self, images: Images, program: Program, outs: Outs | None) -> list[Array]:
        self.recorder.record(program)
        layout = self.output_layout(program.layout)
        lower_steps(self.pixel_steps, program)
        planar = program.made_planar or self._is_planar(layout)
        table = self._table(program.channels, planar)

        made: list[Array] = []
        if outs is None or not self.works_in_place:
            sizes = zip(program.heights.tolist(), program.widths.tolist(), strict=True)
            dtype = UINT8 if table is None else table.dtype
            made = [np.empty(_shape(size, program.channels, planar), dtype) for size in sizes]
        rendered = _bits(made or outs)
        written = Layout.CHW if planar else Layout.HWC
        images.render(program.take_ops(), None if table is None else bits(table), written, rendered)
        if not self.later_steps:
            return made
        if self.works_in_place:
            self._erase(images, program, rendered, planar)
            return made

        lower_steps(self.value_steps, program)
        program.take_ops()  # The table has done these.
        lower_steps(self.later_steps, program)
        for row, image in enumerate(made):
            image = apply_ops(program.ops, image.transpose(1, 2, 0) if planar else image, row)
            if outs is None:
                made[row] = np.array(self._in_memory_order(image, layout), order="C")
            else:
                outs[row][...] = self._in_memory_order(image, layout)
        return made if outs is None else []

    def _erase(self, images: Images, program: Program, outs: Outs, planar: bool) -> None:
        steps = self.value_steps + self.later_steps
        for number, step in enumerate(steps):
            lower_steps([step], program)
            ops = program.take_ops()
            for op in () if isinstance(step, ValueStep) else ops:
                images.erase(op, outs, planar, partial(finish_patch, program.dtype, steps[number:]))

    def _table(self, channels: int, planar: bool) -> Array | None:
        """The look-up table of the value steps, of shape (channels, 256). Planar output always needs one."""
        if (channels, planar) not in self._tables:
            steps = self.value_steps + self.later_steps if self.works_in_place else self.value_steps
            levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 256, channels)
            table = np.ascontiguousarray(_map_values(steps, levels)[0].T)
            self._tables[channels, planar] = table if steps or planar else None
        return self._tables[channels, planar]

    def output_dtype(self, channels: int) -> np.dtype[Any]:
        if channels not in self._dtypes:
            dtype, count = UINT8, channels
            for step in self.steps:
                if isinstance(step, ValueStep):
                    dtype = step.output_dtype(dtype, count)
                count = step.output_channels(count) or count
            self._dtypes[channels] = dtype
        return self._dtypes[channels]

    def _is_planar(self, layout: Layout) -> bool:
        return layout is Layout.CHW and not self.interleaves

    def _in_memory_order(self, image: Array, layout: Layout) -> Array:
        """A kernel's result, with its axes in the order that they are to have in memory."""
        if self._is_planar(layout):
            return np.moveaxis(image, (0, 1), (-2, -1))
        return np.moveaxis(image, (0, 1), (-3, -2)) if image.ndim > 3 else image

    def _logical_view(self, stored: Array) -> Array:
        return np.moveaxis(stored, -1, -3) if self.interleaves else stored

    def _require(self, layout: Layout) -> None:
        if self.needs not in (None, layout):
            fix = "put ToTensor before it" if layout is Layout.HWC else "it is a tensor already"
            raise TypeError(
                f"{type(self._layout_step).__name__} cannot take an image in {layout.value} layout: {fix}"
            )


Step.make_plan = Plan


def with_info(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    image.info = info.copy()
    return image


def _program(sizes: Array, inputs: Inputs, draws: Draws) -> Program:
    return Program(sizes[:, 0], sizes[:, 1], draws, channels=inputs.channels, on_error=inputs.report)


def _in_three_parts(steps: Sequence[Step]) -> tuple[tuple[Step, ...], tuple[Step, ...], tuple[Step, ...]]:
    pixel_steps: list[Step] = []
    value_steps: list[ValueStep] = []
    later_steps: list[Step] = []
    for step in steps:
        if later_steps:
            later_steps.append(step)
        elif isinstance(step, ValueStep):
            value_steps.append(step)
        elif not value_steps or step.may_overtake(value_steps):
            pixel_steps.append(step)
        else:
            later_steps.append(step)
    return tuple(pixel_steps), tuple(value_steps), tuple(later_steps)


def _parts(steps: Sequence[Step]) -> list[Step]:
    return [part for step in steps for part in step.parts()]


def _map_values(steps: Sequence[Step], values: Array) -> Array:
    for step in steps:
        if isinstance(step, ValueStep):
            values = step.map_values(values)
    return values


def finish_patch(dtype: np.dtype[Any], steps: Sequence[Step], values: Array) -> Array:
    return bits(_map_values(steps, convert(values, dtype)))


def _bits(outs: Any) -> Outs:
    return cast("Outs", bits(outs)) if isinstance(outs, np.ndarray) else list(map(bits, outs))


def _shape(size: Size, channels: int, planar: bool) -> tuple[int, int, int]:
    return (channels, *size) if planar else (*size, channels)


# Files are read this many at a time: enough to spread the cost of drawing, few enough to stay in cache.
_FILES_AT_ONCE = 32
_PIXELS_AT_ONCE = 24_000_000  # Fewer of large photographs, whose files would fill a worker's memory.


class ChunkedRunner:
    """Runs a plan on a batch's images, a few at a time."""

    def __init__(self) -> None:
        self._files_at_once = 1  # This adapts to the size of the latest images, and changes no result.

    def run(self, plan: Plan, inputs: Inputs, draws: Draws, outs: Outs | None) -> list[Array]:
        """Fill `outs`, or return new arrays if it is None."""
        if len(inputs) <= self._chunk_size(plan, inputs):
            return self._run_chunk(plan, inputs, draws, outs) if len(inputs) else []
        return self._run_in_chunks(partial(self._chunk_size, plan, inputs), plan, inputs, draws, outs)

    def _chunk_size(self, plan: Plan, inputs: Inputs) -> int:
        if channels_diverge(plan.steps, inputs.channels):
            return 1
        return len(inputs) if isinstance(inputs.items, list | np.ndarray | Gathered) else self._files_at_once

    def _run_in_chunks(
        self, count: Callable[[], int], plan: Plan, inputs: Inputs, draws: Draws, outs: Outs | None
    ) -> list[Array]:
        """Run the images in chunks. `count` says how many to take next."""
        results, forks, start = [], [], 0
        while start < len(inputs):
            rows = slice(start, start + count())
            forks.append(draws.fork(rows))
            own_outs = None if outs is None else outs[rows]
            results += self._run_chunk(plan, inputs.part(rows), forks[-1], own_outs)
            start = rows.stop
        left_over = zip(*(fork.recorded for fork in forks), strict=True)
        draws.calls, draws.recorded = forks[-1].calls, [list(chain(*parts)) for parts in left_over]
        return results

    def _run_chunk(self, plan: Plan, inputs: Inputs, draws: Draws, outs: Outs | None) -> list[Array]:
        """On an error, the generators are left as if the images had been loaded one at a time."""
        if len(inputs) == 1 or not plan.draws_in_turn or draws.recorded:
            return self._open_and_render(plan, inputs, draws, outs)
        rewind = Rewind()
        try:
            return self._open_and_render(plan, inputs, draws, outs)
        except Exception:
            rewind()
            draws.recorded = []
        return self._run_in_chunks(lambda: 1, plan, inputs, draws, outs)

    def _open_and_render(self, plan: Plan, inputs: Inputs, draws: Draws, outs: Outs | None) -> list[Array]:
        images = open_images(inputs)
        pixels = int(images.sizes[:, 0] @ images.sizes[:, 1])
        self._files_at_once = min(_PIXELS_AT_ONCE * len(inputs) // (pixels + 1) + 1, _FILES_AT_ONCE)
        if len(inputs) > 1 or not plan.draws_in_turn or isinstance(inputs.items, np.ndarray | Gathered):
            return plan.render(images, inputs, draws, outs)
        rewind = Rewind()
        plan.record(images.sizes, inputs, draws)
        try:
            return plan.render(images, inputs, draws, outs)
        except Exception:  # In unfused code, a damaged file fails before any step draws.
            rewind()
            raise
