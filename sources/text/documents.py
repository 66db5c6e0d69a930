"""Any dataset of token sequences, as `Packed` needs it: the length of every document, and parts of any."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...job.blame import blame_on, note_culprit
from ...samplers.mix_epoch import in_epoch
from ...system.faults import NotSamplesFault
from ..dataset import Dataset
from ..ordering.interleaving import each_value
from ..storage.byte_source import Rows, packed_bounds
from ..tables.table import Table
from .layout import Int64s
from .packing import Pieces
from .tokens import Tokens
from .trails import Holders

_USUAL_COLUMN = "input_ids"


class LengthChangedError(ValueError, NotSamplesFault):
    """A document no longer fits the place that was planned for it."""


class Documents:
    """A dataset's documents, followed through its views to their holders: the datasets that store them.

    Those of several datasets are numbered through all of them, and `names` tell the datasets apart in
    messages. A Mix inside a holder always gives the documents of its first epoch.
    """

    def __init__(self, datasets: Sequence[Any], names: Sequence[str], column: str | None) -> None:
        self._column, self._holders, self._names = column, list(datasets), names
        self._firsts = packed_bounds(list(map(len, datasets)))
        self._places: tuple[NDArray[Any], NDArray[Any]] | None = None  # Each document's holder and row there.
        self._starts: Int64s | None = None
        if list(map(type, datasets)) == [
            Tokens
        ]:  # It has the lengths already, and keeps them out of pickles.
            return
        count, holders = self._firsts[-1], Holders(only_to_sources=False)
        numbers, rows = np.empty(count, np.int32), np.empty(count, np.int64)
        for first, dataset in zip(self._firsts, datasets, strict=False):
            for trail, places, positions in holders.trail(dataset).shares():
                numbers[first + places], rows[first + places] = trail.holder, positions
        self._holders = list(map(self._narrowed, holders.datasets))
        numbers, rows = (each.astype(np.min_scalar_type(each.max(initial=0))) for each in (numbers, rows))
        self._places, self._starts = (numbers, rows), np.zeros(count + 1, np.int64)
        try:
            for number, documents in each_value(numbers):
                self._starts[1:][documents] = self._lengths(self._holders[number], documents, rows[documents])
        except Exception as error:
            note_culprit(error)
            raise
        np.cumsum(self._starts, out=self._starts)

    @property
    def starts(self) -> Int64s:
        """The number of tokens before each document, and then the number of all."""
        return self._holders[0]._tokens.starts if self._starts is None else self._starts

    @property
    def are_in_files(self) -> bool:
        """Whether `Tokens` holds them all, so that reading them runs none of users' code."""
        return all(type(holder) is Tokens for holder in self._holders)

    def name(self, document: int) -> str:
        [(holder, _, rows)] = self._held(np.array([document]))
        if type(holder) is Tokens:
            place = holder._tokens.name(rows[0])
        elif type(holder) is Table:
            place = holder._rows.name(rows[0])
        else:
            place = f"sample {rows[0]} of the {type(holder).__name__}"
        dataset = int(self._firsts.searchsorted(document, "right")) - 1
        return f"document {document - self._firsts[dataset]}{self._names[dataset]} ({place})"

    def copy(self, pieces: Pieces, out: Int64s) -> None:
        for holder, chosen, rows in self._held(pieces.documents):
            documents, skips, counts, targets = (column[chosen] for column in pieces)
            if type(holder) is Tokens:
                holder._tokens.copy(holder._tokens.starts[rows] + skips, counts, targets, out)
                continue
            for at, tokens in enumerate(self._read(holder, documents, rows)):
                planned = self.starts[documents[at] + 1] - self.starts[documents[at]]
                if len(tokens) != planned:
                    raise LengthChangedError(
                        f"{self.name(documents[at])} has {len(tokens)} tokens, but had {planned} when it was "
                        "packed: Packed needs a dataset whose lengths never change"
                    )
                out[targets[at] : targets[at] + counts[at]] = tokens[skips[at] : skips[at] + counts[at]]

    def _held(self, documents: Rows) -> Iterator[tuple[Any, Any, Rows]]:
        """Each holder of some of these documents, an index that picks those out, and their rows in it."""
        if self._places is None:
            yield self._holders[0], slice(None), documents
            return
        numbers, rows = (column[documents].astype(np.int64) for column in self._places)
        for number in np.unique(numbers).tolist():
            yield self._holders[number], numbers == number, rows[numbers == number]

    def _narrowed(self, holder: Any) -> Any:
        """The holder or, if it is a table that gives its rows as they are stored, its column of tokens."""
        if not _is_plain_table(holder):
            return holder
        table = copy(holder)
        table._rows = holder._rows.only(self._column_among(holder.columns, "the Table"))
        return table

    def _column_among(self, keys: list[Any], owner: str) -> Any:
        column = self._column or (keys[0] if len(keys) == 1 else _USUAL_COLUMN)
        if column not in keys:
            raise ValueError(f"{owner} has no {column!r}, but {keys}: name the one with tokens as column=")
        return column

    def _lengths(self, holder: Any, documents: Rows, rows: NDArray[Any]) -> Any:
        if type(holder) is Tokens:
            return holder.lengths[rows]
        # A dataset's own `lengths` may count something else, or a subclass may add tokens, so some are tried.
        stated = (
            holder._lengths(*holder.columns) if _is_plain_table(holder) else getattr(holder, "lengths", None)
        )
        stated = np.asarray(stated if isinstance(stated, list | tuple) or hasattr(stated, "dtype") else ())
        if stated.shape == (len(holder),) and stated.dtype.kind in "iu":
            lengths = stated[rows]
            tried = np.array([0, lengths.argmin(), lengths.argmax(), -1])
            if list(map(len, self._read(holder, documents[tried], rows[tried]))) == lengths[tried].tolist():
                return lengths
        distinct, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        read = self._read(holder, documents[firsts], distinct)
        return np.fromiter(map(len, read), np.int64, len(distinct))[inverse]

    def _read(self, holder: Any, documents: Rows, rows: Rows) -> Iterator[NDArray[Any]]:
        for document, row in zip(documents, rows, strict=True):
            try:
                with in_epoch(0):
                    tokens = self._tokens_in(holder[int(row)], document)
            except Exception as error:
                blame_on(error, self.name(document))
                if isinstance(error, StopIteration):
                    raise RuntimeError(f"{self.name(document)} raised StopIteration") from error
                raise
            yield tokens

    def _tokens_in(self, sample: Any, document: int) -> NDArray[Any]:
        if isinstance(sample, Mapping):
            sample = sample[self._column_among(list(sample), "the document")]
        if isinstance(sample, str):
            raise TypeError(f"{self.name(document)} is text: write its tokens with `feedline tokenize` first")
        if isinstance(sample, Dataset):  # NumPy would load all of it.
            raise TypeError(
                f"{self.name(document)} is a whole {type(sample).__name__}: Packed takes one dataset, so "
                "give Tokens a list of files, or join the datasets with Mix"
            )
        values = () if sample is None else memoryview(sample) if type(sample) is bytes else sample
        try:
            tokens = np.asarray(values)
        except ValueError:  # Its items differ in shape, as tokens and a label do. It is refused below.
            tokens = np.empty(len(values), object)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                f"{self.name(document)} must be a 1-D sequence of integers, but is a "
                f"{type(sample).__name__} of {tokens.dtype} with shape {tokens.shape}"
            )
        return tokens


def _is_plain_table(dataset: Any) -> bool:
    return type(dataset) is Table and dataset.row_transform is None and dataset._images is None
