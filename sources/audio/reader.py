"""The reader of audio files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...job.reader import Output, RowSelection
from ...job.report import Note, Outcome, as_written
from ...transforms.core.program import Array
from ...transforms.log_mel import LogMel
from ..file_reader import FileReader
from ..storage.byte_source import Read, Rows, WholeFiles
from .decoding import Span, Waveform, decode_audio, decode_audio_file

_Decode = Callable[[int, Span | None], Waveform]  # It waits for one file, and takes a rate and a span.


@dataclass(frozen=True, eq=False)
class Spans:
    """The parts of files that a list names."""

    seconds: NDArray[np.float64]  # Each row's start and end.
    first_rows: Rows  # The first row that has the same file. Only those are read, and so cached.


@dataclass(frozen=True, eq=False)
class AudioReader(FileReader):
    """Reads `(transform(waveform), label)`. Features of a fixed length are written straight into a batch."""

    spans: Spans | None
    sample_rate: int
    transform: Any

    @property
    def notes(self) -> Sequence[Note]:
        start, transform = "reading, decoding, resampling", self.transform
        if transform is None or type(transform) is LogMel:
            return [Note(Outcome.FUSED, start if transform is None else f"{start}, LogMel")]
        name = getattr(transform, "__name__", type(transform).__name__)
        return [Note(Outcome.FUSED, start), as_written(name, "only a lone LogMel is fused with audio")]

    @property
    def stacks(self) -> bool:
        return type(self.transform) is LogMel and self.transform.pad_to is not None and self._labels_stack

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        shape = self.transform.shape_for(self.transform.pad_to)
        return [self._stacked(selection, output, shape, np.float32), self.labels[selection.rows]]

    def started(self, selection: RowSelection) -> RowSelection:
        if selection.reads is not None:
            return selection
        return replace(selection, reads=self._start(selection.rows))

    def _start(self, rows: Rows) -> list[_Decode]:
        """Start reading these rows' files, each only once."""
        if self.spans is not None:
            if isinstance(self.source, WholeFiles) and not self.source.is_remote:
                return [partial(decode_audio_file, self.source.place(row)) for row in rows.tolist()]
            rows = self.spans.first_rows[rows]
        distinct, places = np.unique(rows, return_inverse=True)
        reads = self.source.read(distinct) if len(rows) else ()
        return [partial(_decode, reads[place]) for place in places.tolist()]

    def load(self, row: int, read: _Decode, out: Array | None = None) -> Any:
        span = None if self.spans is None else tuple(self.spans.seconds[row].tolist())
        try:
            waveform = read(self.sample_rate, span)
        except ValueError as error:
            raise OSError(f"cannot decode {self.source.name(row)}: {error}") from error
        if out is not None:
            return self.transform.write(waveform, out)
        return waveform if self.transform is None else self.transform(waveform)


def _decode(read: Read, sample_rate: int, span: Span | None) -> Waveform:
    return decode_audio(read(), sample_rate, span)
