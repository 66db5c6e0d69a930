"""The reader of datasets whose samples are dicts with no image to fuse: tables and shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..job.batch_maker import LooseFields
from ..job.blame import blame
from ..job.reader import Output, Reader, RowSelection
from ..job.report import Note, Outcome, as_written
from .formats.fields import ReadDict
from .media import MediaDecoder
from .sample_loop import load_each
from .storage.byte_source import ByteSource, Rows

_NO_IMAGE = "\0"  # A key that no sample has.


@dataclass(frozen=True, eq=False)
class DictReader(Reader):
    """Starts a batch's reads together. Each sample then has its media decoded, and is transformed."""

    source: ByteSource  # The stored samples, or a cache of them.
    start: Callable[[ByteSource, Rows], Sequence[ReadDict]]
    decoder: MediaDecoder | None
    transform: Callable[[dict[str, Any]], Any] | None = None

    has_loose_fields = True

    @property
    def sources(self) -> Sequence[ByteSource]:
        return [self.source]

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, source=wrap(self.source, None))

    @property
    def notes(self) -> Sequence[Note]:
        notes = [Note(Outcome.FUSED, "reading"), *(self.decoder.notes if self.decoder else ())]
        return notes + [as_written("the transform", "it takes the whole row")] * (self.transform is not None)

    @property
    def draws_in_turn(self) -> bool:
        return self.decoder is not None

    @property
    def stacks(self) -> bool:
        return self.transform is None and (self.decoder is None or self.decoder.transform is None)

    def started(self, selection: RowSelection) -> RowSelection:
        if selection.reads is not None or not len(selection):
            return selection
        return replace(selection, reads=self.start(self.source, selection.rows))

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        """The fields are collated one at a time, so that one which cannot be is named."""
        return [LooseFields(_NO_IMAGE, self.samples(selection))]

    def samples(self, selection: RowSelection) -> list[Any]:
        reads = self.started(selection).reads or ()
        if self.decoder is not None or self.transform is not None:
            return load_each(selection, lambda at: self.finished(reads[at]()), self.source)
        samples: list[Any] = []  # Nothing draws, so no row pays for a scope of its own.
        try:
            for read in reads:
                samples.append(read())
        except Exception as error:
            blame(error, selection.index(len(samples)), self.source.name(int(selection.rows[len(samples)])))
            raise
        return samples

    def finished(self, sample: dict[str, Any]) -> Any:
        sample = sample if self.decoder is None else self.decoder(sample)
        return sample if self.transform is None else self.transform(sample)
