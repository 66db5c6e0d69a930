"""What the readers of labelled audio and video files share."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..job.reader import Output, Reader, RowSelection
from ..transforms.core.program import Array
from .sample_loop import load_each
from .storage.byte_source import ByteSource


@dataclass(frozen=True, eq=False)
class FileReader(Reader):
    """Reads `(data, label)`, and makes each sample's data from one file."""

    source: ByteSource  # The files, or a cache of them.
    labels: Any  # An array, or a table of transcripts.

    @abstractmethod
    def load(self, row: int, read: Any, out: Array | None = None) -> Any:
        """One sample's data. `read` is the row's from `started`, and `out` is its place in a batch."""

    @property
    def sources(self) -> Sequence[ByteSource]:
        return (self.source,)

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        return replace(self, source=wrap(self.source, None))

    def sample(self, row: int) -> tuple[Any, Any]:
        """What indexing the dataset gives. It draws for the sample that is being loaded."""
        reads = self.started(RowSelection.whole(np.array([row]), None, [0])).reads
        return self.load(row, reads and reads[0]), self._label(row)

    def samples(self, selection: RowSelection) -> list[Any]:
        loaded = self._load_each(selection, [None] * len(selection))
        return list(zip(loaded, map(self._label, selection.rows.tolist()), strict=True))

    @property
    def _labels_stack(self) -> bool:
        """Whether rows of `labels` are what collating them gives. Single numbers are collated as Python's."""
        labels = self.labels
        if not isinstance(labels, np.ndarray):
            return False
        return labels.dtype in (np.int64, np.float64) or (labels.ndim > 1 and labels.dtype == np.float32)

    def _stacked(self, selection: RowSelection, output: Output, shape: Sequence[int], dtype: Any) -> Array:
        """The samples' data, each of this shape, written straight into the batch."""
        nbytes = len(selection) * math.prod(shape) * np.dtype(dtype).itemsize
        batch: Array = output.allocate(nbytes)[:nbytes].view(dtype).reshape(len(selection), *shape)
        self._load_each(selection, list(batch))
        return batch

    def _label(self, row: int) -> Any:
        label = self.labels[row]
        return label.item() if isinstance(label, np.generic) else copy.copy(label)

    def _load_each(self, selection: RowSelection, outs: Sequence[Array | None]) -> list[Any]:
        rows, reads = selection.rows.tolist(), self.started(selection).reads
        return load_each(
            selection, lambda at: self.load(rows[at], reads and reads[at], outs[at]), self.source
        )
