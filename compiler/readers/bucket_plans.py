"""Lets a plan with `ResizeToBucket` write whole batches, although the size of its results varies.

The first image of a batch decides the size. With that fixed, the plan runs as any other does, on a GPU too.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...transforms.backends.choice import open_images
from ...transforms.core.plan import Plan
from ...transforms.core.program import Program, Size
from ...transforms.core.step import Step
from ...transforms.decode.inputs import Inputs
from ...transforms.steps.buckets import ResizeToBucket

_ANY_SIZE = (4096, 4096)


@dataclass(frozen=True)
class _OfSize(Step):
    """Refuses an image of another size."""

    size: Size

    def lower(self, program: Program) -> None:
        heights, widths = program.heights, program.widths
        program.refuse(
            (heights != self.size[0]) | (widths != self.size[1]),
            lambda row: (
                f"images of the sizes {self.size} and ({heights[row]}, {widths[row]}) cannot share a batch: "
                "pass batch_sampler=BucketSampler(dataset.image_sizes, ...), with ResizeToBucket's buckets"
            ),
        )

    def output_size(self, size: Size | None) -> Size:
        return self.size


class BucketPlans:
    """The forms of one plan that each serve one bucket."""

    def __init__(self, head: Plan, tail: tuple[Step, ...]) -> None:
        self._head, self._tail = head, tail  # The head ends with ResizeToBucket.
        self._plans: dict[Size, Plan] = {}

    @classmethod
    def of(cls, plan: Plan) -> BucketPlans | None:
        """None unless the size of the plan's results depends on the bucket, and on nothing else."""
        end = next((at for at, step in enumerate(plan.steps, 1) if type(step) is ResizeToBucket), 0)
        head = Plan(plan.steps[:end])
        if end and plan.output_size() is None and head.output_size(_ANY_SIZE) and plan.output_size(_ANY_SIZE):
            return cls(head, plan.steps[end:])
        return None

    def for_batch(self, inputs: Inputs | None) -> Plan:
        height, width = open_images(inputs.part(slice(0, 1))).sizes[0].tolist() if inputs else _ANY_SIZE
        size = self._head.output_size((height, width))
        assert size is not None
        if size not in self._plans:
            self._plans[size] = Plan([*self._head.steps, _OfSize(size), *self._tail])
        return self._plans[size]
