"""Builds a plan whose steps draw as written, from as many of a chain's transforms as it can.

Feedline's own steps draw as they do under torch's loader: each call takes one key from `random`.
"""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from typing import Any

import numpy as np
from PIL import Image

from ... import transforms
from ...compat.known_names import COMPOSES
from ...compat.torchvision import choices, draws
from ...compat.torchvision.v2 import is_v2
from ...state.libraries import class_path, is_own_class
from ...transforms.backends.choice import Images
from ...transforms.compose import Compose, Transform, is_fusable, leaves_of, stages_of
from ...transforms.core.drawn import Drawn, Generators, undrawn
from ...transforms.core.plan import Plan, with_info
from ...transforms.core.program import Program, Size
from ...transforms.core.randomness import Draws, SeparateDraws
from ...transforms.core.step import Step, ValueStep, lower_steps
from ...transforms.decode.pillow_source import OneImage
from ...transforms.decode.postponed import placeholder_of
from ...transforms.steps.auto_augment import Augment
from ...transforms.steps.geometry import TORCH_BILINEAR
from ..provenance import Unfusable
from ..readers.pipeline import WRAPS, Kind
from .builder import PositionDraws, SegmentBuilder, is_known, members_of, options_checked, why_unknown
from .translation import BYTES, TENSORS, Container, Translation
from .wrappers import chain_behind

_DRAWN = {**draws.DRAWN, **choices.DRAWN}
_FIXED = (
    *(transforms.Resize, transforms.CenterCrop, transforms.Pad, transforms.Grayscale),
    *(transforms.PILToTensor, ValueStep),
)
_RESIZES = (transforms.Resize, transforms.RandomResizedCrop)
_CLOSE_ON_TENSORS = (
    *(transforms.ColorJitter, transforms.Grayscale, transforms.RandomGrayscale),
    *(transforms.RandomRotation, transforms.RandomAffine, transforms.GaussianBlur, Augment),
)
_MOVES = (
    *(transforms.CenterCrop, transforms.Pad, transforms.RandomCrop, transforms.PILToTensor),
    *(transforms.RandomHorizontalFlip, transforms.RandomVerticalFlip, transforms.RandomErasing),
)
_LARGE_SIDE = 1 << 14  # The side of an image that any crop fits.


def may_compile(transform: Transform) -> bool:
    """Whether its class is one that may be compiled. Its options may still prevent that."""
    path = class_path(type(transform))
    return path.startswith(("torchvision.", "timm.")) and is_known(transform)


@dataclass(frozen=True)
class LibraryDraws(PositionDraws):
    """The source of draws that gives what the transforms draw as written, from the global generators."""

    def add(self, segment: SegmentBuilder, original: Any) -> None:
        if type(original) is OwnCall:
            self._add_own(segment, original)
        elif may_compile(original):
            segment.append(original)
        else:
            raise Unfusable(self._why_foreign(original))

    def _add_own(self, segment: SegmentBuilder, call: OwnCall) -> None:
        """Add Feedline's own steps, with their draws."""
        own = SegmentBuilder(segment.kind, segment.size, segment.channels, segment.steps)
        trial = _trial(segment)
        for member in call.transforms:
            own.add(member)
        added = own.steps[len(segment.steps) :]
        if self.exact:
            added = list(keyed(added, trial))
        elif Plan(added).output_size((_LARGE_SIDE, _LARGE_SIDE)) is None:
            raise Unfusable("the size of its result depends on a draw")
        segment.kind, segment.steps, segment.interleaved = own.kind, [*segment.steps, *added], False
        segment.originals.append(call.as_written)

    def _why_foreign(self, original: Transform) -> str:
        path = class_path(type(original))
        if path.endswith(".Lambda"):
            return "it calls a function of yours"
        if is_own_class(type(original)):
            return "it runs in native code by itself"
        if is_known(original):
            return "it is fused only under Gluon's loader, or with a seed"
        try:
            if not self.one_image:
                members_of(original)  # A chain that could not be opened says why.
        except Unfusable as reason:
            return str(reason)
        return why_unknown(original)

    def translate(self, segment: SegmentBuilder, original: Transform) -> Translation:
        translation = super().translate(segment, original)
        if segment.kind in translation.passes or segment.kind not in translation.kinds:
            return translation
        return replace(
            translation, steps=tuple(self._redrawn(segment, original, step) for step in translation.steps)
        )

    def _redrawn(self, segment: SegmentBuilder, original: Any, step: Step) -> Step:
        """`step`, which is Feedline's form of `original`, with the draws and the bits of `original`."""
        on_tensors = segment.kind in TENSORS
        is_bilinear = on_tensors and isinstance(step, _RESIZES) and step.interpolation == "bilinear"
        if self.exact and is_v2(original) and is_bilinear:
            step = copy.copy(step)
            step._set_fields(interpolation=TORCH_BILINEAR)
        elif is_bilinear or isinstance(step, _CLOSE_ON_TENSORS if on_tensors else transforms.GaussianBlur):
            if self.exact:
                raise Unfusable("its pixels come from torch's arithmetic, and Feedline's are only close")
            segment.is_close = True
        self._follow_memory_order(segment, step)
        if isinstance(step, _FIXED):
            return step
        _require_plain_torch()
        drawn = _DRAWN[type(step)](original, step, Plan(segment.steps).output_layout())
        may_reorder = self.exact and self.one_image and on_tensors and is_v2(original)
        if may_reorder and isinstance(step, transforms.RandomResizedCrop) and not _crops_a_tensor(segment):
            return _Reordering(drawn.like, drawn)
        return drawn

    def _follow_memory_order(self, segment: SegmentBuilder, step: Step) -> None:
        """The noise of `torch.randn_like`, and the order of sums, depend on how a tensor lies in memory."""
        if isinstance(step, transforms.PILToTensor):
            segment.interleaved = segment.kind is Kind.PILLOW
        elif isinstance(step, transforms.Pad | transforms.RandomCrop) and step.padding:
            segment.interleaved = False

    def contained(self, original: Transform, container: Container, branches: list[list[Step]]) -> Step:
        # A change to a transform of any other class would go unseen.
        if self.one_image and not _holds_only_libraries(original):
            raise Unfusable("it is not made of torchvision's and timm's classes alone")
        _require_plain_torch()
        like = container.build(list(map(undrawn, branches)))
        return choices.DrawnContainer.of(original, like, branches)

    def leaves_of(self, transform: Transform) -> Iterator[Any]:
        return super().leaves_of(transform) if self.one_image else calls_of(transform)


@dataclass(frozen=True)
class _Reordering(Drawn):
    """v2's resized crop of one tensor. torch keeps channels last only if the crop has left no gaps."""

    crop: Drawn

    idle = draws.NOTHING

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        return self.crop.draw(generators, size)

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        [(_, _, height, width)] = values
        is_resized = bool(program.selected) and (height, width) != self.like.output_size(None)
        program.made_planar |= is_resized and width < program.widths.item()
        self.crop.emit(program, values)


def _crops_a_tensor(segment: SegmentBuilder) -> bool:
    """Whether a crop may have left gaps in the tensor by now."""
    parts = (part for step in segment.steps for part in step.parts())
    on_tensors = dropwhile(lambda part: not isinstance(part, transforms.PILToTensor), parts)
    return any(isinstance(part, transforms.CenterCrop | transforms.RandomCrop) for part in on_tensors)


def prefixes(segment: SegmentBuilder, leaves: Sequence[Any]) -> tuple[list[SegmentBuilder], str]:
    """`segment`, a longer one for each further leaf that it can take, and why it cannot take the next."""
    segments = [segment]
    for leaf in leaves:
        grown = replace(segments[-1], originals=list(segments[-1].originals))
        try:
            with options_checked():
                grown.add(leaf)
                _require_runnable(grown)
        except Unfusable as reason:
            return segments, str(reason)
        segments.append(grown)
    return segments, ""


def _require_runnable(segment: SegmentBuilder) -> None:
    plan = Plan(segment.steps)
    if segment.draws.one_image and plan.later_steps:
        raise Unfusable("the image is a float tensor by then")
    plan.output_dtype(segment.channels or 3)  # If this fails, the library will say so in its own words.


def _channels_by_now(segment: SegmentBuilder) -> int:
    channels = Plan(segment.steps).output_channels(segment.channels)
    if channels is None:
        raise Unfusable("the image's number of channels depends on a draw")
    return channels


def _trial(segment: SegmentBuilder) -> Program:
    plan, side = Plan(segment.steps), np.array([_LARGE_SIDE])
    trial = Program(side, side, Draws(0, (0,)), plan.output_layout(), channels=_channels_by_now(segment))
    trial.dtype = plan.output_dtype(segment.channels or 3)
    return trial


def compiled_from(segment: SegmentBuilder, *, keeps_memory_order: bool) -> CompiledSegment:
    """The callable for a segment. `keeps_memory_order` is for a result that goes on to users' code."""
    interleaves = keeps_memory_order and segment.draws.exact and segment.interleaved
    plan = Plan([*segment.steps, *[transforms.ChannelsLast()] * interleaves])
    only_moves = all(isinstance(part, _MOVES) for part in undrawn(segment.steps))
    return CompiledSegment(len(segment.originals), plan, segment.kind, only_moves)


def starting_with(kind: Kind, channels: int, draws: LibraryDraws, **fields: Any) -> SegmentBuilder:
    """A segment that has no transforms yet. Plans take HWC pixels, so for a tensor it turns them back."""
    return SegmentBuilder(
        kind, channels=channels, steps=[transforms.PILToTensor()] * (kind in BYTES), draws=draws, **fields
    )


@dataclass(frozen=True)
class CompiledSegment:
    """A segment's plan, callable on one image in place of the transforms that it stands for."""

    length: int  # How many transforms it stands for.
    plan: Plan
    kind: Kind  # The type of its result.
    only_moves: bool  # If its steps only move pixels, it gains nothing unless it saves decoding.

    def __call__(self, image: Any) -> Any:
        is_pillow = isinstance(image, Image.Image)
        if is_pillow and self.kind is Kind.PILLOW and (placeholder := placeholder_of(image)):
            return self.plan.postpone(placeholder, image.info)
        is_tensor = not is_pillow and not isinstance(image, np.ndarray)
        source = OneImage(image.numpy().transpose(1, 2, 0) if is_tensor else image)
        return self.run(source, source.channels, image.info if is_pillow else {})

    def run(self, opened: Images, channels: int, info: dict[Any, Any]) -> Any:
        pixels, info = self.plan.run_one(opened, channels, info)
        result = WRAPS[self.kind](pixels)
        return with_info(result, info) if self.kind is Kind.PILLOW else result


def _require_plain_torch() -> None:
    torch = sys.modules["torch"]
    if torch.get_default_dtype() is not torch.float32 or not torch.empty(0).is_cpu:
        raise Unfusable("torch's default dtype or device has been changed, and with it the step's draws")


def _holds_only_libraries(transform: Any) -> bool:
    is_libraries = may_compile(transform) or class_path(type(transform)) in COMPOSES
    return is_libraries and all(map(_holds_only_libraries, getattr(transform, "transforms", ())))


@dataclass(frozen=True)
class OwnCall:
    """Consecutive steps of Feedline's Compose, which runs them in one call, or a step called alone."""

    transforms: tuple[Step, ...]
    as_written: Transform

    @property
    def __name__(self) -> str:
        return ", ".join(type(step).__name__ for step in self.transforms)


def calls_of(transform: Transform) -> Iterator[Any]:
    """The transforms that `transform` calls in turn, with an `OwnCall` for each call of Feedline's steps."""
    if (chain := chain_behind(transform)) is not None:
        transform = chain
    try:
        members = members_of(transform)
    except Unfusable:
        yield from joined([transform])
        return
    for member in joined(list(leaves_of(members))) if type(transform) is Compose else members:
        yield from [member] if type(member) is OwnCall else calls_of(member)


def joined(members: Sequence[Transform]) -> Iterator[Any]:
    """`members`, with each run of Feedline's own steps as one call."""
    for are_own, group in groupby(members, is_fusable):
        steps: tuple[Any, ...] = tuple(group)
        yield from [OwnCall(steps, stages_of(steps)[0])] if are_own else steps


@dataclass(frozen=True)
class _Keyed(Drawn):
    calls: dict[str, int]  # The draws of the steps before it in the same call. With none, it takes the key.
    form: dict[str, Any]  # The layout, channels and dtype of the images that it is given.

    def draw(self, generators: Generators, size: Size) -> tuple[Size, Any]:
        if not self.calls:
            generators.key = random.getrandbits(64)
        if type(self.like).output_size is Step.output_size:
            return size, generators.key
        return self.like.output_size(size) or self._drawn_size(size, generators.key), generators.key

    def _drawn_size(self, size: Size, key: int) -> Size:
        program = Program(np.array(size[:1]), np.array(size[1:]), Draws(0, ()), **self.form)
        self.emit(program, [key])
        return int(program.heights[0]), int(program.widths[0])

    def emit(self, program: Program, values: Sequence[Any]) -> None:
        outer, program.draws = program.draws, SeparateDraws(values, dict(self.calls))
        self.like.lower(program)
        program.draws = outer


def keyed(steps: Sequence[Step], trial: Program) -> Iterator[Step]:
    """The steps of one call. They are tried on `trial`, an image like theirs, to see which of them draw."""
    trial = replace(trial, draws=Draws(0, (0,)))
    for step in steps:
        calls = dict(trial.draws.calls)
        form = {"layout": trial.layout, "channels": trial.channels, "dtype": trial.dtype}
        lower_steps([step], trial)
        yield step if trial.draws.calls == calls else _Keyed(step, calls, form)
