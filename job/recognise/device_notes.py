"""Says which of a job's steps a CUDA worker runs on its device, and why the rest run on its CPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...transforms.cuda.device_plan import DevicePlan
from ...transforms.step import Step
from ..fused import FusedDataset
from ..members import ImageFiles, ImageMember


def device_notes(dataset: object) -> tuple[str, ...]:
    members = dataset.members if isinstance(dataset, FusedDataset) else ()
    images = [member for member in members if isinstance(member, ImageMember)]
    if not images:
        return ("on the CPU: the whole dataset, because it has no fused images",)
    # A thousand folders in one ConcatDataset usually share one pipeline.
    distinct = {(id(member.pipeline), type(member.images)): member for member in images}
    return tuple(dict.fromkeys(note for member in distinct.values() for note in _notes(member)))


def runs_on_device(dataset: object) -> bool:
    """Whether a device would do all the work on files. A GPU job has one process, so little else gains."""
    return isinstance(dataset, FusedDataset) and all(
        isinstance(member, ImageMember) and member.stacks and _has_all_kernels(member)
        for member in dataset.members
    )


def _has_all_kernels(member: ImageMember) -> bool:
    plan, images = DevicePlan(member.pipeline.plan.steps), member.images
    is_decoded_there = isinstance(images, ImageFiles) and images.channels == 3
    return is_decoded_there and plan.why_not_in_one_launch(images.size, images.channels) is None


def _notes(member: ImageMember) -> Iterator[str]:
    plan, images = DevicePlan(member.pipeline.plan.steps), member.images
    is_files = isinstance(images, ImageFiles)
    decoding = ["decoding"] * is_files
    why = plan.why_not_in_one_launch(images.size, images.channels)
    if member.hands_on_file_info:
        yield f"on the CPU: {_names(decoding, plan.steps)}, because the result is a Pillow image"
        return
    if why and not (member.has_one_shape and plan.can_launch_head(images.size, images.channels)):
        yield f"on the CPU: {_names(decoding, plan.steps) or 'gathering'}, because {why}"
        return

    if is_files and images.channels != 3:
        yield "on the CPU: decoding, because the images are read as grey"
        decoding = []
    steps = plan.pixel_steps if why else plan.steps
    if on_device := _names(decoding, steps):
        yield f"on the GPU: {on_device}"
    if decoding:
        yield "on the CPU: decoding any file that is not a plain JPEG, or that the GPU refuses"
    if why:
        yield f"on the CPU: {_names([], plan.value_steps + plan.later_steps)}, because {why}"
    if member.pipeline.rest:
        yield "on the CPU: the first step that runs as written, and all after it"


def _names(first: list[str], steps: Iterable[Step]) -> str:
    return ", ".join([*first, *(type(step).__name__ for step in steps)])
