"""Runs a Compose with its segments compiled, and everything between them as written."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from PIL import Image, ImageFile

from ...compiler.option_watch import OptionWatch
from ...compiler.provenance import Unfusable
from ...compiler.readers.pipeline import Kind, run_as_written
from ...compiler.segments.check import require_like_decoding
from ...compiler.segments.library_draws import CompiledSegment, may_compile
from ...compiler.segments.per_image import Form, compile_segment, form_of
from ...compiler.segments.translation import BYTES
from ...state.libraries import class_path
from ...transforms.compose import Transform
from ...transforms.core.pictures import is_tensor
from ...transforms.decode.postponed import placeholder_of
from ..known_names import COMPOSES
from ..library_changes import require_known_step, require_own_decoding, require_plain_call
from ..pillow import LazyJpegOpener, can_postpone, is_unread
from ..warning import warn
from .undecoded import UndecodedTensor

_MAX_SEGMENTS = 256
_DECODED = Form(Kind.BYTE_TENSOR, interleaved=True)  # What `decode_image` gives.

current: ContextVar[Chains | None] = ContextVar("feedline_chains", default=None)


@dataclass(frozen=True, eq=False)
class UnfusedTail:
    """The transforms of a recognised dataset that follow its plan. The hooks compile them like a Compose."""

    transforms: tuple[Transform, ...]

    def __call__(self, image: Any) -> Any:
        chains = current.get()
        return chains.run(self, image) if chains else run_as_written(self.transforms, image)


class Chain:
    """A snapshot of a Compose's members, with any Compose among them flattened."""

    def __init__(self, compose: Any) -> None:
        self.options = OptionWatch()
        self.leaves = list(self._leaves_of(compose))
        # Each leaf's options as a hashable value, or None if the leaf is never compiled.
        self.values = [self.options.value_of(leaf) if may_compile(leaf) else None for leaf in self.leaves]
        self.segments: dict[tuple[int, Form], CompiledSegment | None] = {}

    def _leaves_of(self, compose: Any) -> Iterator[Transform]:
        self.options.watch(vars(compose))
        if isinstance(compose.transforms, list):
            self.options.watch(compose.transforms)
        for member in compose.transforms:
            if is_plain_compose(member):
                for name in ("_forward_hooks", "_forward_pre_hooks"):
                    self.options.watch(vars(member).get(name, {}))
                yield from self._leaves_of(member)
            else:
                yield member


class Chains:
    """The chains and segments that one reader has compiled. Nothing is stored on the user's objects."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._chains: dict[int, tuple[weakref.ref[Any], Chain]] = {}
        # These are keyed by their steps' options, for datasets that build a Compose for each sample.
        self._segments: dict[Hashable, CompiledSegment | None] = {}

    @cached_property
    def jpeg_opener(self) -> LazyJpegOpener | None:
        """The opener that postpones decoding, or None if JPEGs must be left to Pillow."""
        try:
            require_own_decoding()
        except Unfusable:  # The program has patched Pillow, and gets what it asked for.
            return None
        try:
            require_like_decoding()
        except Unfusable as reason:
            warn(f"Feedline leaves each JPEG to Pillow, which takes longer, because {reason}")
            return None
        return LazyJpegOpener() if Context().run(can_postpone) else None

    def run(self, compose: Any, image: Any) -> Any:
        return self._run_from(self._chain_of(compose), 0, image)

    def run_on_undecoded(self, compose: Any, file: UndecodedTensor) -> Any:
        """As `run` on the tensor that `file` stands for, of which the first segment decodes what it needs."""
        chain = self._chain_of(compose)
        segment = None if chain.values[0] is None else self._segment_at(chain, 0, _DECODED)
        if segment is None or segment.only_moves:
            return self._run_from(chain, 0, file.tensor())
        return self._run_from(chain, segment.length, file.given_to(segment))

    def _run_from(self, chain: Chain, index: int, image: Any) -> Any:
        leaves = chain.leaves
        while index < len(leaves):
            form = None if chain.values[index] is None else form_of(image)
            segment = form and self._segment_at(chain, index, form)
            if segment and self._suits(segment, image):
                image, index = segment(image), index + segment.length
                continue
            image = leaves[index](image)
            index += 1
            # A step of the user's may have changed those that follow it.
            if chain.values[index - 1] is None and index < len(leaves) and chain.options.changed():
                return run_as_written(leaves[index:], image)
        return image

    def _suits(self, segment: CompiledSegment, image: Any) -> bool:
        if self._exact and _may_hand_back(segment, image):
            return False
        if isinstance(image, Image.Image):
            opener = self.jpeg_opener if is_unread(image) else None
            if opener.postpone(image) if opener else placeholder_of(image):
                return True
            # A file may fail to load, and the steps after the one that loads it must then have drawn nothing.
            return not (segment.only_moves or isinstance(image, ImageFile.ImageFile))
        # The memory order of torch's result depends on gaps between rows, which a segment cannot see.
        has_gaps = self._exact and segment.plan.interleaves and is_tensor(image) and _has_gaps(image)
        return not (has_gaps or segment.only_moves)

    def _chain_of(self, compose: Any) -> Chain:
        key, chains = id(compose), self._chains
        known = chains.get(key)
        if known is None or known[0]() is not compose or known[1].options.changed():
            known = chains[key] = weakref.ref(compose, lambda _: chains.pop(key, None)), Chain(compose)
        return known[1]

    def _segment_at(self, chain: Chain, index: int, form: Form) -> CompiledSegment | None:
        if (index, form) not in chain.segments:
            values = tuple(takewhile(bool, chain.values[index:]))
            segments = self._segments
            if (values, form) not in segments:
                if len(segments) >= _MAX_SEGMENTS:
                    segments = self._segments = {}
                leaves = chain.leaves[index : index + len(values)]
                segments[values, form] = compile_segment(leaves, form, self._exact)[0]
            chain.segments[index, form] = segments[values, form]
        return chain.segments[index, form]


def _may_hand_back(segment: CompiledSegment, image: Any) -> bool:
    """Whether its steps as written might return the very image that they get, which a segment never does.

    Users' code can tell, as when it draws on an image that it has cached, or asks a file for a draft.
    """
    if isinstance(image, Image.Image) and segment.kind is Kind.PILLOW:
        size = image.height, image.width
    elif segment.kind in BYTES and is_tensor(image):
        size = image.shape[1], image.shape[2]
    else:
        return False
    return segment.plan.output_size(size) in (None, size)


def _has_gaps(interleaved: Any) -> bool:
    return bool(interleaved.stride() != (1, 3 * interleaved.shape[2], 3))


def has_plain_members(compose: Any) -> bool:
    """Whether it holds a plain, non-empty list of transforms, and no attribute that is unknown here."""
    try:
        if len(vars(compose)) > 1 and type(compose).__name__ == "Compose":
            require_known_step(compose)
    except Unfusable:
        return False
    members = vars(compose).get("transforms")
    return type(members) in (list, tuple) and bool(members)


def is_plain_compose(member: Any) -> bool:
    if class_path(type(member)) not in COMPOSES or not has_plain_members(member):
        return False
    try:
        require_plain_call(member)
    except Unfusable:
        return False
    return True
