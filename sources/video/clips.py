"""Chooses a clip's frames, and decodes them from a stored file or from bytes.

Importing this module imports PyAV, or says how to install it.
"""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ...compat.clip_steps import ClipPipeline
from ...transforms.core.program import Array
from ...transforms.core.randomness import current_draws
from ..storage.base import FileChangedError, LocalStorage, Storage
from .decoder import Decoder, open_decoders
from .file import VideoFile
from .pixels import Frames

Span = tuple[float, float]  # A start and an end, in seconds from a video's first frame.

WHOLE: Span = 0.0, math.inf
_ROUNDING_S = 0.0011  # Lists and Matroska both round times to milliseconds.


@dataclass(frozen=True)
class ClipChoice:
    """Which of a video's frames make a clip."""

    frames: int = 16
    stride: int = 4
    start: str | int = "random"

    def __post_init__(self) -> None:
        for name, value in (("frames", self.frames), ("stride", self.stride)):
            if not _is_at_least(value, 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        if self.start not in ("random", "center") and not _is_at_least(self.start, 0):
            raise ValueError(f'start must be "random", "center" or a frame number, not {self.start!r}')

    def numbers(self, among: range) -> list[int]:
        """The numbers of the clip's frames. Where there are too few, the last is repeated."""
        spare = max(len(among) - (self.frames - 1) * self.stride - 1, 0)
        if self.start == "random":
            first = int(current_draws().uniform("clip", 1)[0, 0] * (spare + 1))
        else:
            first = spare // 2 if self.start == "center" else int(self.start)
        return [among[min(first + at * self.stride, len(among) - 1)] for at in range(self.frames)]


def decode_clip(
    data: bytes | memoryview, name: str, choice: ClipChoice, pipeline: ClipPipeline | None = None
) -> Any:
    """A clip of an encoded video, which errors call `name`. With no pipeline it is (T, H, W, 3) uint8 RGB.

    It draws for the sample that is being loaded. `compile_for_clips` makes a pipeline from a transform.
    """
    return (pipeline or ClipPipeline())(frames_in(data, name, choice, WHOLE))


def frames_in(data: bytes | memoryview, name: str, choice: ClipChoice, span: Span) -> Frames:
    file = VideoFile.in_memory(data, name)
    with closing(file.guarded(lambda: Decoder(file))) as decoder:
        return _frames(decoder, choice, span)


def frames_at(storage: Storage, path: str, choice: ClipChoice, span: Span) -> Frames:
    """Decode a clip of a stored file, reading only the parts that it needs."""
    file = VideoFile.stored(storage, path)
    decoder = open_decoders.take(file) or file.guarded(lambda: Decoder(file))
    try:
        frames = _frames(decoder, choice, span)
        # A remote store compares versions as it reads.
        if isinstance(storage, LocalStorage) and storage.look_up([path]) != [file.info]:
            raise FileChangedError(path)
    except BaseException:
        decoder.close()
        raise
    open_decoders.keep(decoder)
    return frames


def _frames(decoder: Decoder, choice: ClipChoice, span: Span) -> Frames:
    file = decoder.file
    numbers = choice.numbers(_frames_within(decoder.table.times, span, file.name))
    return Frames(file.guarded(lambda: decoder.frames(numbers)))


def _frames_within(times: Array, span: Span, name: str) -> range:
    """The frames that begin within the span or, if none does, the one that is being shown."""
    first, stop = np.searchsorted(times, np.array(span) - _ROUNDING_S).tolist()
    end_s = times[-1] + times[-1] / max(len(times) - 1, 1)
    if first == len(times) and span[0] >= end_s - _ROUNDING_S:
        raise ValueError(f"the span starts at {span[0]:g} s, but {name} ends at {end_s:g} s")
    return range(first, stop) or range(max(first - 1, 0), max(first, 1))


def _is_at_least(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
