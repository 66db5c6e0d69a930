"""Applies the functions of `transform` and `transform_first` to another reader's samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...compat.torchvision.array_steps import yielded
from ...job import progress
from ...job.blame import blame
from ...job.reader import Reader, RowSelection
from ...job.scopes import DrawScope
from .members import SampleMap


@dataclass(frozen=True, eq=False)
class MappedReader(Reader):
    """A reader with functions after it. It keeps the reader's cache and its reading ahead."""

    base: Reader
    maps: tuple[SampleMap, ...]

    @property
    def sources(self) -> Sequence[Any]:
        return self.base.sources

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, base=self.base.with_sources(wrap))

    def started(self, selection: RowSelection) -> RowSelection:
        return self.base.started(selection)

    def samples(self, selection: RowSelection) -> list[Any]:
        samples, begin_sample = [], progress.begin_sample.get()
        for one in selection.one_by_one():
            begin_sample(one.positions[0])
            try:
                # With no key, the base draws in this scope. So a step that both call draws afresh each time.
                with DrawScope(one.key, one.positions[0]):
                    [sample] = self.base.samples(replace(one, key=None))
                    for function in self.maps:
                        sample = yielded(function(sample))
            except Exception as error:
                blame(error, one.index(0))
                raise
            samples.append(sample)
        return samples
