"""Makes an image dataset's part of a batch on a device."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..transforms.deferred import stack_deferred
from ..transforms.inputs import Inputs
from ..transforms.plan import Allocate, Plan
from ..transforms.program import Array, Size
from ..transforms.randomness import Draws
from .members import ImageMember, Picks

if TYPE_CHECKING:
    from ..transforms.cuda.renderer import Renderer


class _Rendered(Plan):
    def __init__(self, plan: Plan, renderer: Renderer) -> None:
        super().__init__(plan.steps)
        self._renderer = renderer

    def stack(self, inputs: Inputs, draws: Draws, allocate: Allocate, size: Size | None = None) -> Array:
        return self._renderer.stack_on_host(self, inputs, draws, allocate, size)


def rendered_by(renderer: Renderer, member: ImageMember) -> ImageMember:
    """The same dataset, with the device at work wherever images are stacked."""
    return replace(member, pipeline=replace(member.pipeline, plan=_Rendered(member.pipeline.plan, renderer)))


def rendered_batch(
    renderer: Renderer, member: ImageMember, picks: Picks, allocate: Allocate, defer: bool, keep: bool
) -> list[Any]:
    """Like `member.batch`. With `keep`, the images stay on the device."""
    plan, inputs, size = member.pipeline.plan, member.images.inputs(picks), member.images.size
    images: object
    if keep:
        images = renderer.stack(plan, inputs, picks.draws(), size)
    elif defer:
        images = stack_deferred(plan, inputs, picks.draws(), allocate, size, renderer.stack_on_host)
    else:
        images = renderer.stack_on_host(plan, inputs, picks.draws(), allocate, size)
    return [images, *(column.stack(picks.rows, allocate) for column in member.columns)]
