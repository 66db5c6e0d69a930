"""Applies the functions of `transform` and `transform_first` to another reader's samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...compat.torchvision.array_steps import yielded
from ...job.reader import Reader, RowSelection
from ...sources.sample_loop import load_each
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
        def load(at: int) -> Any:
            # With no key, the base draws in the loop's scope, so a step that both call draws afresh.
            [sample] = self.base.samples(replace(selection.part(slice(at, at + 1)), key=None))
            for function in self.maps:
                sample = yielded(function(sample))
            return sample

        return load_each(selection, load)
