"""Splits a transform into fused stretches and the steps that run as written between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...transforms.compose import Compose, Transform, is_fusable
from ...transforms.plan import Plan
from ...transforms.program import Layout
from ...transforms.step import Step, TransformOrderError, check_order
from ..fused import Pipeline, Stretch, as_array, as_pillow_image, as_tensor
from . import torchvision_v1
from .dialect import Kind, Translation
from .provenance import Unfusable, class_path, require_own_methods, require_plain_call

_DIALECTS = (torchvision_v1.DIALECT,)
_STEPS = {path: translate for dialect in _DIALECTS for path, translate in dialect.steps.items()}
_CHAINS = {path: members for dialect in _DIALECTS for path, members in dialect.chains.items()}
_CHAINS[class_path(Compose)] = lambda compose: compose.transforms
_WRAPS = {Kind.ARRAY: as_array, Kind.PILLOW: as_pillow_image, Kind.TENSOR: as_tensor}


@dataclass
class _Run:
    """Consecutive transforms that fuse, and the type that the last returns."""

    kind: Kind
    steps: list[Step] = field(default_factory=list)
    originals: list[Transform] = field(default_factory=list)

    def add(self, original: Transform) -> None:
        translation = _translate(original)
        if self.kind not in translation.kinds:
            wanted = " or ".join(kind.value for kind in translation.kinds)
            raise Unfusable(f"it is fused only where it is sure to get {wanted}")
        steps = [*self.steps, *translation.steps]
        try:
            check_order(steps)
        except TransformOrderError as error:
            raise Unfusable(str(error)) from None
        if Plan(steps).needs is Layout.CHW:
            raise Unfusable("no fused ToTensor comes just before it")
        self.kind, self.steps = translation.kinds[self.kind], steps
        self.originals.append(original)

    def names(self) -> str:
        return ", ".join(map(_name, self.originals))


def compile_chain(transform: Transform | None, kind: Kind) -> tuple[Pipeline, list[str]]:
    """The pipeline for `transform` on decoded images of `kind`, and a line on each of its parts."""
    runs = [_Run(kind)]
    unfused: list[tuple[Transform, str]] = []  # Each comes between two runs, which may be empty.
    for leaf in () if transform is None else _leaves(transform):
        try:
            runs[-1].add(leaf)
        except Unfusable as reason:
            unfused.append((leaf, str(reason)))
            runs.append(_Run(Kind.PILLOW))  # A guess, which Stretch checks on each image.

    first = runs[0]
    notes = [f"fused: reading, decoding{', ' if first.originals else ''}{first.names()}"]
    rest: list[Transform] = []
    past_pixels = Plan(first.steps).needs is not None
    for (leaf, why), run in zip(unfused, runs[1:], strict=True):
        rest.append(leaf)
        notes.append(f"as written: {_name(leaf)}, because {why}")
        if run.originals and past_pixels:
            rest += run.originals
            notes.append(f"as written: {run.names()}, because the image is a tensor by then")
        elif run.originals:
            rest.append(Stretch(Plan(run.steps), _WRAPS[run.kind], tuple(run.originals)))
            notes.append(f"fused, one image at a time, if given an RGB or grey Pillow image: {run.names()}")
            past_pixels = Plan(run.steps).needs is not None
    return Pipeline(Plan(first.steps), _WRAPS[first.kind], tuple(rest)), notes


def wants_pillow_images(transform: Transform | None) -> bool:
    """Whether it starts with a known step that takes Pillow images and refuses arrays."""
    first = None if transform is None else next(_leaves(transform), None)
    try:
        return first is not None and set(_translate(first).kinds) == {Kind.PILLOW}
    except Unfusable:
        return False


def _leaves(transform: Transform) -> Iterator[Transform]:
    try:
        members = _members(transform)
    except Unfusable:
        yield transform
    else:
        for member in members:
            yield from _leaves(member)


def _members(chain: Transform) -> list[Transform]:
    members = _CHAINS.get(class_path(type(chain)))
    if members is None:
        raise Unfusable(_why_unknown(chain))
    require_plain_call(chain)
    return list(members(chain))


def _translate(original: Transform) -> Translation:
    path = class_path(type(original))
    if is_fusable(original) and path.startswith("feedline."):
        require_own_methods(original, ["__call__", "lower", "map_values"])
        kinds = {kind: kind for kind in Kind}
        return Translation((original,), {**kinds, Kind.PILLOW: Kind.ARRAY} if original.makes else kinds)
    if path not in _STEPS:
        _members(original)  # A chain is here only if it was refused, and this raises the reason.
    require_plain_call(original)
    try:
        return _STEPS[path](original)
    except (AttributeError, TypeError, ValueError) as error:
        raise Unfusable(f"Feedline's step cannot take its options: {error}") from None


def _why_unknown(transform: Transform) -> str:
    for base in type(transform).__mro__[1:]:
        if class_path(base) in _STEPS or class_path(base) in _CHAINS or Step in base.__mro__:
            return f"it is a subclass of {base.__name__}, and may do something else"
    return "Feedline has no fused form of it"


def _name(transform: Transform) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))
