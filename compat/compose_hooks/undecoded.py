"""What torchvision's `decode_image` returns for a JPEG, where only a compiled Compose will see the result."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

from ...compiler.segments.library_draws import CompiledSegment
from ...transforms.backends.choice import open_images
from ...transforms.core.program import Array
from ...transforms.decode import scaling
from ...transforms.decode.inputs import Decoder, Inputs

is_wanted = ContextVar("feedline_undecoded_tensor", default=False)


@dataclass(frozen=True, eq=False)
class UndecodedTensor(Decoder):
    """A whole baseline JPEG in colour. It is its own decoder, which leaves a damaged scan to torchvision."""

    file: memoryview
    arguments: tuple[Any, ...]  # Of torchvision's operator. They keep the file's memory alive.

    def tensor(self) -> Any:
        return sys.modules["torch"].ops.image.decode_image(*self.arguments)

    def decode(self, data: bytes, damage: str) -> Array:
        pixels: Array = Context().run(self.tensor).permute(1, 2, 0).numpy()  # Outside the hooks.
        return pixels

    def given_to(self, segment: CompiledSegment) -> Any:
        token = scaling.is_wanted.set(False)  # `scaled_decode` does not apply to tensors.
        try:
            return segment.run(open_images(Inputs([self.file], decoder=self)), 3, {})
        finally:
            scaling.is_wanted.reset(token)
