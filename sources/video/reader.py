"""The reader of a `VideoFolder`, which writes each clip straight into its batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compat.clip_steps import ClipPipeline
from ...job.reader import Output, RowSelection
from ...job.report import Note
from ...transforms.core.program import Array
from ..file_reader import FileReader
from ..storage.base import FileInfo
from ..storage.byte_source import Read, Rows, WholeFiles, digest
from .clips import WHOLE, ClipChoice, frames_at, frames_in

_SMALL_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class SmallVideos(WholeFiles):
    """The videos that are worth reading whole, ahead or into a cache. Any other reads as no bytes."""

    spans: Array | None = None

    def read(self, rows: Rows) -> Sequence[Read]:
        small = list(self._small_among(rows))
        reads = dict(zip(small, super().read(np.array(small, np.int64)), strict=True))
        return [reads.get(row, bytes) for row in rows.tolist()]

    def stamps(self, rows: Rows) -> list[bytes | None]:
        """Only a small video has one, so a cache never counts another as a hit."""
        small = self._small_among(rows).items()
        stamps = {row: digest(self.place(row), *info) for row, info in small if info.version}
        return list(map(stamps.get, rows.tolist()))

    def _small_among(self, rows: Rows) -> dict[int, FileInfo]:
        unspanned = [row for row in rows.tolist() if self.span(row) == WHOLE]
        infos = zip(unspanned, self.storage.look_up(list(map(self.place, unspanned))), strict=True)
        return {row: info for row, info in infos if info and info.size <= _SMALL_BYTES}

    def span(self, row: int) -> tuple[float, float]:
        return WHOLE if self.spans is None else tuple(self.spans[row].tolist())


@dataclass(frozen=True, eq=False)
class VideoReader(FileReader):
    """Reads `(clip, label)`."""

    videos: SmallVideos  # The same as `source`, unless that is a cache of them.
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
        return self.pipeline.stacks and self._labels_stack

    def started(self, selection: RowSelection) -> RowSelection:
        reads_whole_files = self.source is not self.videos or self.videos.is_remote
        if selection.reads is not None or not len(selection) or not reads_whole_files:
            return selection
        return replace(selection, reads=self.source.read(selection.rows))

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        plan = self.pipeline.plan
        frame, dtype = plan.stored_form(None, 3)
        batch = self._stacked(selection, output, (self.choice.frames, *frame), dtype)
        return [np.moveaxis(batch, -1, -3) if plan.interleaves else batch, self.labels[selection.rows]]

    def load(self, row: int, read: Read | None, out: Array | None = None) -> Any:
        videos, data = self.videos, read() if read else b""
        if len(data):
            frames = frames_in(data, videos.name(row), self.choice, videos.span(row))
        else:
            frames = frames_at(videos.storage, videos.place(row), self.choice, videos.span(row))
        return self.pipeline(frames, out)
