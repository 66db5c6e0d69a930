"""The reader of a table that has no image column."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...job import progress
from ...job.blame import blame
from ...job.reader import Reader, RowSelection
from ...job.scopes import DrawScope
from ..storage.byte_source import ByteSource
from .rows import Row, TableRows


@dataclass(frozen=True, eq=False)
class RowReader(Reader):
    """Reads a batch's rows together, and then calls the transform for each."""

    source: ByteSource  # The table's rows, or a cache of them.
    transform: Callable[[Row], Any] | None

    @property
    def sources(self) -> Sequence[ByteSource]:
        return [self.source]

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, source=wrap(self.source, None))

    def started(self, selection: RowSelection) -> RowSelection:
        if selection.reads is not None:
            return selection
        source, rows = self.source, selection.rows
        if isinstance(source, TableRows):
            return replace(selection, reads=source.start(rows))
        return replace(
            selection, reads=[lambda read=read: pickle.loads(read()) for read in source.read(rows)]
        )

    def samples(self, selection: RowSelection) -> list[Any]:
        samples: list[Any] = []
        transform, begin_sample = self.transform, progress.begin_sample.get()
        try:
            for position, read in zip(selection.positions, self.started(selection).reads, strict=True):
                if transform is None:
                    samples.append(read())
                    continue
                begin_sample(position)
                with DrawScope(selection.key, position):
                    samples.append(transform(read()))
        except Exception as error:
            blame(error, selection.index(len(samples)), self.source.name(int(selection.rows[len(samples)])))
            raise
        return samples
