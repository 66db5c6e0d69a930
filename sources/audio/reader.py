"""The reader of audio files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...job import progress
from ...job.blame import blame
from ...job.reader import Reader, RowSelection
from ...job.scopes import DrawScope
from ..storage.byte_source import ByteSource, Read, Rows, WholeFiles
from .decoding import Span, Waveform, decode_audio, decode_audio_file

_Decode = Callable[[int, Span | None], Waveform]  # It waits for one file, and takes a rate and a span.


@dataclass(frozen=True, eq=False)
class Spans:
    """The parts of files that a list names."""

    seconds: NDArray[np.float64]  # Each row's start and end.
    first_rows: Rows  # The first row that has the same file. Only those are read, and so cached.


@dataclass(frozen=True, eq=False)
class AudioReader(Reader):
    """Reads `(transform(waveform), label)`."""

    source: ByteSource
    labels: Any  # An array, or a table of transcripts.
    spans: Spans | None
    sample_rate: int
    transform: Callable[[Any], Any] | None

    @property
    def sources(self) -> Sequence[ByteSource]:
        return (self.source,)

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, source=wrap(self.source, None))

    def started(self, selection: RowSelection) -> RowSelection:
        return replace(selection, reads=self.start(selection.rows))

    def samples(self, selection: RowSelection) -> list[Any]:
        samples, begin_sample = [], progress.begin_sample.get()
        for at, (row, decode) in enumerate(zip(selection.rows.tolist(), selection.reads, strict=True)):
            begin_sample(selection.positions[at])
            try:
                with DrawScope(selection.key, selection.positions[at]):
                    samples.append(self.sample(row, decode))
            except Exception as error:
                blame(error, selection.index(at), self.source.name(row))
                raise
        return samples

    def start(self, rows: Rows) -> list[_Decode]:
        """Start reading these rows' files, each only once."""
        if self.spans is not None:
            if isinstance(self.source, WholeFiles) and not self.source.is_remote:
                return [partial(decode_audio_file, self.source.place(row)) for row in rows.tolist()]
            rows = self.spans.first_rows[rows]
        distinct, places = np.unique(rows, return_inverse=True)
        reads = self.source.read(distinct) if len(rows) else ()
        return [partial(_decode, reads[place]) for place in places.tolist()]

    def sample(self, row: int, decode: _Decode) -> tuple[Any, Any]:
        span = None if self.spans is None else tuple(self.spans.seconds[row].tolist())
        try:
            waveform = decode(self.sample_rate, span)
        except ValueError as error:
            raise OSError(f"cannot decode {self.source.name(row)}: {error}") from error
        label = self.labels[row]
        if isinstance(label, np.generic | np.ndarray):
            label = label.copy() if label.ndim else label.item()
        return waveform if self.transform is None else self.transform(waveform), label


def _decode(read: Read, sample_rate: int, span: Span | None) -> Waveform:
    return decode_audio(read(), sample_rate, span)
