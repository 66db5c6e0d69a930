"""A batch that travels as uint8 pixels and takes its last steps on arrival."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .inputs import Inputs
from .plan import Allocate, Plan
from .program import Array, Layout, Size
from .randomness import Draws
from .steps.values import ChannelsLast, PILToTensor


@dataclass(frozen=True, eq=False)
class Deferred:
    pixels: Array  # (images, height, width, channels), uint8.
    tail: Plan
    draws: Draws

    def finish(self, allocate: Allocate) -> Array:
        """The batch, bit for bit as if it had been finished where it was made."""
        _, height, width, channels = self.pixels.shape
        inputs = Inputs(self.pixels, channels)
        return self.tail.stack(inputs, self.draws.fork(), allocate, (height, width))


def stack_deferred(
    plan: Plan,
    inputs: Inputs,
    draws: Draws,
    allocate: Allocate,
    size: Size | None = None,
    stack: Callable[[Plan, Inputs, Draws, Allocate, Size | None], Array] = Plan.stack,
) -> Deferred | Array:
    """Like `plan.stack`, but stopping at uint8 pixels if the plan goes further and they share a size."""
    head = Plan(plan.pixel_steps)
    if (
        not plan.value_steps
        or head.output_size(size) is None
        or head.output_channels(inputs.channels) is None
    ):
        return stack(plan, inputs, draws, allocate, size)
    rest = plan.value_steps + plan.later_steps + (ChannelsLast(),) * plan.interleaves
    if head.output_layout() is Layout.HWC:
        return Deferred(stack(head, inputs, draws, allocate, size), Plan(rest), draws)
    pixels = stack(Plan((*head.steps, ChannelsLast())), inputs, draws, allocate, size)
    return Deferred(np.moveaxis(pixels, 1, 3), Plan((PILToTensor(), *rest)), draws)
