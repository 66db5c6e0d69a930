"""Words for what a chain's transforms will become, before any image has been seen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....transforms.compose import Compose, Transform, is_fusable
from ....transforms.plan import Plan
from ...pipeline import Stretch
from ..chain import name_of
from ..dialect import FLOATS, Kind
from .stretches import RGB, Form, compile_stretch

_GUESSES: tuple[Form, ...] = (RGB, (Kind.BYTE_TENSOR, 3), (Kind.ARRAY, 3))


def describe(leaves: Sequence[Transform]) -> Iterator[str]:
    place = 0
    kind: Kind | None = None  # Of the image at `place`, if that is known.
    why = ""  # The last stretch's reason for ending there.
    while place < len(leaves):
        forms = [] if kind in FLOATS else [(kind, 3)] if kind else _GUESSES
        tries = [(form, *compile_stretch(leaves[place:], form)) for form in forms]
        best = max(tries, key=lambda each: each[1].length if each[1] else 0, default=None)
        if best and (stretch := best[1]):
            given = "" if kind else f", if given {best[0][0].value}"
            yield f"fused, one image at a time{given}: {_names(leaves[place : place + stretch.length])}"
            place, kind, why = place + stretch.length, stretch.kind, best[2]
            continue
        leaf = leaves[place]
        if is_fusable(leaf) or isinstance(leaf, Compose | Plan | Stretch):
            yield f"fused, one image at a time: {_names([leaf])}"
        else:
            reason = why or (best[2] if best else "the image is a float tensor by then")
            yield f"as written: {name_of(leaf)}, because {reason}"
        place, kind, why = place + 1, kind if kind in FLOATS else None, ""


def _names(leaves: Sequence[Transform]) -> str:
    return ", ".join(
        _names(leaf.as_written) if isinstance(leaf, Stretch) else name_of(leaf) for leaf in leaves
    )
