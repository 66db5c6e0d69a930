"""Runs a transform on a clip of video, with one draw for all its frames.

The first steps become a plan, as they do for images. torchvision's steps take the clip as a (T, 3, H, W)
tensor. But if those before a ToTensor or a ToImage can all be fused, they treat each frame as a Pillow image.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

import numpy as np

from ..compiler.option_watch import OptionWatch
from ..compiler.readers.pipeline import WRAPS, Kind
from ..compiler.segments.builder import PositionDraws, name_of
from ..compiler.segments.check import longest_checked
from ..compiler.segments.library_draws import LibraryDraws, OwnCall, compiled_from, joined, starting_with
from ..job.report import Note, Outcome, as_written
from ..job.seeding import globals_seeded
from ..state.libraries import class_path
from ..transforms.backends.choice import Images, open_images
from ..transforms.compose import Transform
from ..transforms.core.pictures import is_clip, is_tensor, tensor_of
from ..transforms.core.plan import Plan
from ..transforms.core.program import Array, Layout
from ..transforms.core.randomness import current_draws
from ..transforms.core.step import Step
from ..transforms.decode.inputs import Inputs
from .known_names import V1
from .torchvision.array_steps import ArrayConversion, yielded

_CONVERSIONS = ("ToTensor", "ToImage", "PILToTensor", "ToPILImage")  # These take only single images.
_START = "seeking, decoding"


@dataclass(frozen=True)
class ClipPipeline:
    """What happens to a clip: `plan` runs as its frames become RGB, and each of `rest` on the result."""

    plan: Plan = field(default_factory=lambda: Plan(()))
    kind: Kind = Kind.ARRAY  # The type that the plan's result is given.
    rest: tuple[Transform, ...] = ()
    uses_torchvision: bool = False
    notes: tuple[Note, ...] = ()

    @property
    def stacks(self) -> bool:
        """Whether the plan does everything, and gives every clip one shape."""
        return not self.rest and None not in (self.plan.output_size(None), self.plan.output_channels(3))

    def __call__(self, frames: Images, out: Array | None = None) -> Any:
        """Transform a clip. `out` is memory to write it to, if the pipeline `stacks`."""
        with self._seeded():
            clip = self.plan.run_clip(frames, 3, out)
            return clip if out is not None else self._finish(WRAPS[self.kind](clip))

    def _seeded(self) -> Any:
        """Where draws follow the sample's position, the generators that torchvision draws from do too."""
        draws = current_draws()
        if draws.key is None or not self.uses_torchvision:
            return nullcontext()
        return globals_seeded(int(draws.uniform("torchvision", 1)[0, 0] * 2**53))

    def _finish(self, clip: Any) -> Any:
        with ArrayConversion() if self.rest else nullcontext():
            for step in self.rest:
                clip = _run(step, clip)
        return yielded(clip)


def compile_for_clips(transform: Transform | None) -> ClipPipeline:
    leaves = _leaves_of(transform)
    uses_torchvision = any(map(_is_torchvisions, leaves))
    plan, kind, count, why = Plan(()), Kind.ARRAY, 0, ""
    if leaves and type(leaves[0]) is OwnCall and leaves[0].transforms[0].library == Step.library:
        plan, count = Plan(leaves[0].transforms), 1
    if uses_torchvision:
        for given in (Kind.PILLOW, Kind.BYTE_TENSOR):
            start = starting_with(given, 3, LibraryDraws(exact=True))
            segment, why = longest_checked(start, leaves, keeps_memory_order=False)
            if segment.kind is not Kind.PILLOW and len(segment.originals) > count:
                plan = compiled_from(segment, keeps_memory_order=False).plan
                kind, count = segment.kind, len(segment.originals)
                break
    notes = [Note(Outcome.FUSED, ", ".join([_START, *map(name_of, leaves[:count])]))]
    why = why or "Feedline has no fused form of it"
    for leaf in leaves[count:]:
        is_own = type(leaf) is OwnCall
        notes.append(
            Note(Outcome.FUSED_PER_IMAGE, name_of(leaf)) if is_own else as_written(name_of(leaf), why)
        )
        why = "it follows a step that runs as written"
    return ClipPipeline(plan, kind, _callables(leaves[count:]), uses_torchvision, tuple(notes))


class PipelineMemo:
    """Keeps the pipeline of a transform until the transform, or one of its options, changes."""

    def __init__(self) -> None:
        self._known: tuple[Transform | None, OptionWatch, ClipPipeline] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PipelineMemo, ()

    def of(self, transform: Transform | None) -> ClipPipeline:
        known = self._known
        if known is None or known[0] is not transform or known[1].changed():
            watch = OptionWatch()
            watch.value_of(transform)
            known = self._known = transform, watch, compile_for_clips(transform)
        return known[2]


class ClipTransform:
    """A transform for clips that have been decoded already."""

    def __init__(self, transform: Transform) -> None:
        self.transform, self._pipelines = transform, PipelineMemo()

    def __call__(self, clip: Any) -> Any:
        if is_clip(clip) and clip.shape[-1] == 3:
            return self._pipelines.of(self.transform)(open_images(Inputs(clip)))
        for step in _callables(_leaves_of(self.transform)):
            clip = _run(step, clip)
        return clip

    def __repr__(self) -> str:
        return repr(self.transform)


def _leaves_of(transform: Transform | None) -> list[Any]:
    """The steps of the transform and of any Compose in it, with each run of Feedline's as one `OwnCall`."""
    leaves = () if transform is None else PositionDraws().leaves_of(transform)
    return list(joined(list(dropwhile(lambda leaf: _conversion(leaf) == "ToPILImage", leaves))))


def _callables(leaves: Sequence[Any]) -> tuple[Transform, ...]:
    return tuple(leaf.as_written if type(leaf) is OwnCall else leaf for leaf in leaves)


def _is_torchvisions(step: object) -> bool:
    """A Lambda does not count, as it calls the user's function, which gets the clip as it is."""
    paths = (class_path(kind) for kind in type(step).__mro__)
    return any(path.startswith(f"{V1}.") for path in paths) and type(step).__name__ != "Lambda"


def _conversion(step: object) -> str | None:
    return type(step).__name__ if _is_torchvisions(step) and type(step).__name__ in _CONVERSIONS else None


def _run(step: Transform, clip: Any) -> Any:
    """Run one step as written, on the clip in the type that the step takes."""
    if not _is_torchvisions(step):
        if isinstance(step, Step | Plan) and step.needs is Layout.HWC and is_tensor(clip):
            clip = clip.movedim(-3, -1).numpy()
        return step(clip)
    if isinstance(clip, np.ndarray) and clip.ndim == 4:
        clip = tensor_of(np.require(clip, requirements=["C", "W"]))
        clip = clip.movedim(-1, -3) if clip.shape[-1] in (1, 3) else clip
    conversion, torch = _conversion(step), sys.modules["torch"]
    if conversion is None or not is_tensor(clip):
        return step(clip)
    if conversion == "ToTensor" and clip.dtype is torch.uint8:
        return clip.contiguous().to(torch.get_default_dtype()).div(255)
    return WRAPS[Kind.BYTE_IMAGE](clip.numpy()) if conversion == "ToImage" else clip
