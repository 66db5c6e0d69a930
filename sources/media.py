"""Audio and video in the fields of shards and tables, decoded as `AudioFolder` and `VideoFolder` do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..job.report import Note, Outcome, as_written
from ..system.faults import is_samples_fault
from .audio.decoding import (
    AUDIO_EXTENSIONS,
    audio_duration,
    audio_libraries,
    checked_sample_rate,
    decode_audio,
)
from .formats.fields import AUDIO, VIDEO, Encoded, ReadDict
from .image_dataset import EncodedDataset
from .image_sizes import stored_measures
from .storage.byte_source import ByteSource, Rows
from .video.folder import VIDEO_EXTENSIONS

if TYPE_CHECKING:
    from ..compat.clip_steps import PipelineMemo
    from .video.clips import ClipChoice

log = logging.getLogger("feedline")

MEDIA_KINDS = {
    **{extension[1:]: AUDIO for extension in AUDIO_EXTENSIONS},
    **{extension[1:]: VIDEO for extension in VIDEO_EXTENSIONS},
}
_DURATIONS_VERSION = 1
_ROWS_READ_TOGETHER = 32


@dataclass(frozen=True, eq=False)
class MediaDecoder:
    """Decodes a sample's `Encoded` fields, and draws for the sample that is being loaded."""

    kinds: Mapping[str, str]  # Whether each such field is audio or video.
    key: str | None  # The one that `transform` gets.
    transform: Callable[[Any], Any] | None
    sample_rate: int
    clips: tuple[ClipChoice, PipelineMemo] | None  # It is None if there is no video, so PyAV is not needed.

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        return sample | {key: self._decoded(key, sample[key]) for key in self.kinds if sample.get(key)}

    @property
    def notes(self) -> list[Note]:
        notes = [Note(Outcome.FUSED, f"decoding {key!r} as {kind}") for key, kind in self.kinds.items()]
        if self.key is None or self.transform is None:
            return notes
        if self.clips and self.kinds[self.key] == VIDEO:
            return [*notes, *self.clips[1].of(self.transform).notes]
        return [*notes, as_written(f"the transform of {self.key!r}", "it takes a waveform")]

    def _decoded(self, key: str, field: Encoded) -> Any:
        data, transform = field.read(), self.transform if key == self.key else None
        if self.clips and self.kinds[key] == VIDEO:
            from .video.clips import decode_clip

            choice, pipelines = self.clips
            return decode_clip(
                data, field.name, choice, None if transform is None else pipelines.of(transform)
            )
        try:
            waveform = decode_audio(data, self.sample_rate)
        except ValueError as error:
            raise OSError(f"cannot decode {field.name}: {error}") from error
        return waveform if transform is None else transform(waveform)


class MediaDataset(EncodedDataset):
    """A dataset whose samples may be dicts with audio or video."""

    media_transform: Callable[[Any], Any] | None = None
    _media: Mapping[str, str] = {}  # Whether each such field is audio or video.
    _media_key: str | None = None  # The one that the transform gets, in place of an image.

    def _choose_media(
        self, kinds: Mapping[str, str], sample_rate: int, frames: int, stride: int, start: str | int
    ) -> None:
        self._media, self.sample_rate = kinds, sample_rate
        self.frames, self.stride, self.start = frames, stride, start
        if AUDIO in kinds.values():
            audio_libraries()
        if VIDEO in kinds.values():
            from ..compat.clip_steps import PipelineMemo

            self._pipelines = PipelineMemo()
        self._decoder()  # It checks the arguments.

    def _undecoded(self) -> tuple[ByteSource, Callable[[Rows], Sequence[ReadDict]]]:
        """What stores the samples, and a function that starts reading their dicts."""
        raise NotImplementedError

    def _assign_transform(self, transform: Callable[[Any], Any] | None) -> None:
        super()._assign_transform(transform)  # It checks the transform, and adapts it to single images.
        self.media_transform = None
        if self._media_key is not None:
            self.media_transform, self.image_transform = transform, None

    def _decoder(self) -> MediaDecoder | None:
        """The decoder is made on each use, because the attributes may be assigned to."""
        if not self._media:
            return None
        sample_rate = checked_sample_rate(self.sample_rate, self.media_transform)
        clips = None
        if VIDEO in self._media.values():
            from .video.clips import ClipChoice

            clips = ClipChoice(self.frames, self.stride, self.start), self._pipelines
        return MediaDecoder(self._media, self._media_key, self.media_transform, sample_rate, clips)

    @cached_property
    def durations(self) -> NDArray[np.float64]:
        """The seconds of each sample's first audio field, or 0. The first use on a machine reads them all."""
        key = next((key for key, kind in self._media.items() if kind == AUDIO), None)
        if key is None:
            raise AttributeError(f"this {type(self).__name__} has no audio, and so no durations")
        source, start = self._undecoded()
        purpose = "durations", _DURATIONS_VERSION, key
        seconds = stored_measures(source, purpose, partial(_durations, start, key))[:, 0]
        if len(bad := np.flatnonzero(seconds == 0)):
            first = source.name(int(bad[0]))
            log.warning(
                "%d samples have no audio that can be read, and last 0 s. The first is %s", len(bad), first
            )
        return seconds


def _durations(start: Callable[[Rows], Sequence[ReadDict]], key: str, rows: Rows) -> NDArray[np.float64]:
    seconds = np.zeros((len(rows), 1))
    for first in range(0, len(rows), _ROWS_READ_TOGETHER):
        for at, read in enumerate(start(rows[first : first + _ROWS_READ_TOGETHER]), first):
            try:
                if field := read()[key]:
                    seconds[at] = audio_duration(field.read())
            except (OSError, ValueError) as error:
                if not is_samples_fault(error):
                    raise
    return seconds
