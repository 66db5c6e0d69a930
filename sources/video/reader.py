"""The reader of a `VideoFolder`, which writes each clip straight into its batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compat.clip_steps import ClipPipeline
from ...job import progress
from ...job.blame import blame
from ...job.reader import Output, Reader, RowSelection
from ...job.report import Note
from ...job.scopes import DrawScope
from ...transforms.core.program import Array
from ..storage.byte_source import ByteSource, Read, Rows, WholeFiles
from .clips import WHOLE, ClipChoice, frames_at, frames_in

_SMALL_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class SmallVideos(WholeFiles):
    """The videos that are worth reading whole, ahead or into a cache. Any other reads as no bytes."""

    spans: Array | None = None

    def read(self, rows: Rows) -> Sequence[Read]:
        unspanned = [row for row in rows.tolist() if self.span(row) == WHOLE]
        infos = self.storage.look_up(list(map(self.place, unspanned)))
        small = [
            row for row, info in zip(unspanned, infos, strict=True) if info and info.size <= _SMALL_BYTES
        ]
        reads = dict(zip(small, super().read(np.array(small, np.int64)), strict=True))
        return [reads.get(row, bytes) for row in rows.tolist()]

    def span(self, row: int) -> tuple[float, float]:
        return WHOLE if self.spans is None else tuple(self.spans[row].tolist())


@dataclass(frozen=True, eq=False)
class VideoReader(Reader):
    """Reads `(clip, label)`."""

    videos: SmallVideos
    source: ByteSource  # The same, or a cache of them.
    labels: Array
    choice: ClipChoice
    pipeline: ClipPipeline

    @property
    def notes(self) -> Sequence[Note]:
        return self.pipeline.notes

    @property
    def draws_in_turn(self) -> bool:
        return True

    @property
    def stacks(self) -> bool:
        return self.pipeline.stacks and self.labels.dtype in (np.int64, np.float32, np.float64)

    @property
    def sources(self) -> Sequence[ByteSource]:
        return (self.source,)

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, source=wrap(self.source, None))

    def started(self, selection: RowSelection) -> RowSelection:
        if selection.reads is not None or not len(selection) or not self._reads_whole_files:
            return selection
        return replace(selection, reads=self.source.read(selection.rows))

    @property
    def _reads_whole_files(self) -> bool:
        return self.source is not self.videos or self.videos.is_remote

    def samples(self, selection: RowSelection) -> list[Any]:
        clips = self._clips(selection, [None] * len(selection))
        return list(zip(clips, map(self.label, selection.rows.tolist()), strict=True))

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        plan = self.pipeline.plan
        frame, dtype = plan.stored_form(None, 3)
        shape = len(selection), self.choice.frames, *frame
        nbytes = math.prod(shape) * dtype.itemsize
        batch = output.allocate(nbytes)[:nbytes].view(dtype).reshape(shape)
        self._clips(selection, list(batch))
        return [np.moveaxis(batch, -1, -3) if plan.interleaves else batch, self.labels[selection.rows]]

    def clip(self, row: int, read: Read | None = None, out: Array | None = None) -> Any:
        """One clip, drawn for the sample that is being loaded. `read` is the row's, if it has begun."""
        if read is None and self._reads_whole_files:
            [read] = self.source.read(np.array([row]))
        videos, data = self.videos, read() if read else b""
        if len(data):
            frames = frames_in(data, videos.name(row), self.choice, videos.span(row))
        else:
            frames = frames_at(videos.storage, videos.place(row), self.choice, videos.span(row))
        return self.pipeline(frames, out)

    def label(self, row: int) -> Any:
        label = self.labels[row]
        return label.item() if isinstance(label, np.generic) else np.array(label)

    def _clips(self, selection: RowSelection, outs: Sequence[Array | None]) -> list[Any]:
        clips, reads, begin_sample = [], self.started(selection).reads, progress.begin_sample.get()
        for at, row in enumerate(selection.rows.tolist()):
            begin_sample(selection.positions[at])
            try:
                with DrawScope(selection.key, selection.positions[at]):
                    clips.append(self.clip(row, reads and reads[at], outs[at]))
            except Exception as error:
                blame(error, selection.index(at), self.videos.name(row))
                raise
        return clips
