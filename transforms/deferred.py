"""A batch that travels as uint8 pixels and takes its last steps on arrival."""

from __future__ import annotations

from dataclasses import dataclass

from .inputs import Inputs
from .plan import Allocate, Plan
from .program import Array
from .randomness import Draws


@dataclass(frozen=True, eq=False)
class Deferred:
    pixels: Array  # (images, height, width, channels), uint8.
    tail: Plan
    draws: Draws

    def finish(self, allocate: Allocate) -> Array:
        """The batch, bit for bit as if it had been finished where it was made."""
        _, height, width, channels = self.pixels.shape
        inputs = Inputs(list(self.pixels), channels)
        return self.tail.stack(inputs, self.draws.fork(), allocate, (height, width))


def stack_deferred(plan: Plan, inputs: Inputs, draws: Draws, allocate: Allocate) -> Deferred | Array:
    """Like `plan.stack`, but stopping at uint8 pixels if the plan goes further and they share a size."""
    head, tail = Plan(plan.pixel_steps), Plan(plan.value_steps + plan.later_steps)
    if not tail.steps or head.output_size() is None:
        return plan.stack(inputs, draws, allocate)
    return Deferred(head.stack(inputs, draws, allocate), tail, draws)
