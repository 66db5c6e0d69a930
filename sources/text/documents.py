"""Any dataset of token sequences, as `Packed` needs it: the length of every document, and parts of any."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compat.torch.datasets import DATASETS as TORCH_DATASETS
from ...job.blame import blame_on, note_culprit
from ...job.order.mix_epoch import in_epoch
from ...system.faults import NotSamplesFault
from ..dataset import Selection
from ..description import Concatenation, Mixture, SubsetOf
from ..mix import Mix
from ..ordering.interleaving import each_value
from ..storage.byte_source import Rows
from ..tables.table import Table
from .layout import Int64s
from .packing import Pieces
from .tokens import Tokens

_USUAL_COLUMN = "input_ids"
_FOLLOWED_AT_ONCE = 1 << 20


class LengthChangedError(ValueError, NotSamplesFault):
    """A document no longer fits the place that was planned for it."""


class Documents:
    """A dataset's documents, followed through its views to their holders: the datasets that store them.

    The views are followed only once, so a later change to one of them changes nothing here. A Mix always
    gives the documents of its first epoch.
    """

    def __init__(self, dataset: Any, column: str | None) -> None:
        self._column, self._holders = column, [dataset]
        self._places: tuple[NDArray[Any], NDArray[Any]] | None = None  # Each document's holder and row there.
        self._starts: Int64s | None = None
        if type(dataset) is Tokens:  # It has the lengths already, and keeps them out of pickles.
            return
        count = len(dataset)
        numbers, rows = np.empty(count, np.int32), np.empty(count, np.int64)
        holders: dict[int, tuple[int, Any]] = {}
        views: dict[int, object] = {}
        for first in range(0, count, _FOLLOWED_AT_ONCE):
            some = np.arange(first, min(first + _FOLLOWED_AT_ONCE, count))
            for holder, documents, its_rows in _shares(dataset, some, some, views):
                numbers[documents] = holders.setdefault(id(holder), (len(holders), holder))[0]
                rows[documents] = its_rows
        self._holders = [self._narrowed(holder) for _, holder in holders.values()]
        numbers, rows = (each.astype(np.min_scalar_type(each.max(initial=0))) for each in (numbers, rows))
        self._places, self._starts = (numbers, rows), np.zeros(count + 1, np.int64)
        try:
            for number, documents in each_value(numbers.astype(np.int64)):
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
            return f"document {document} ({holder._tokens.name(rows[0])})"
        if type(holder) is Table:
            return f"document {document} ({holder._rows.name(rows[0])})"
        return f"document {document} (sample {rows[0]} of the {type(holder).__name__})"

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
            sample = sample[self._column_among(list(sample), f"document {document}")]
        if isinstance(sample, str):
            raise TypeError(f"{self.name(document)} is text: write its tokens with `feedline tokenize` first")
        tokens = np.asarray(() if sample is None else memoryview(sample) if type(sample) is bytes else sample)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                f"{self.name(document)} must be a 1-D sequence of integers, but is a "
                f"{type(sample).__name__} of {tokens.dtype} with shape {tokens.shape}"
            )
        return tokens


def _is_plain_table(dataset: Any) -> bool:
    return type(dataset) is Table and dataset.row_transform is None and dataset._images is None


def _shares(
    dataset: Any, documents: Rows, positions: Rows, views: dict[int, object]
) -> Iterator[tuple[Any, Rows, Rows]]:
    """Each holder of some of these documents, with those that it holds and their rows in it.

    Positions count on through all passes of the dataset, as a Mix inside it goes on from pass to pass.
    `views` keeps the descriptions, whose indices may be slow to convert.
    """
    if not len(positions):
        return
    passes, rows = np.divmod(positions, len(dataset))
    if id(dataset) not in views:
        views[id(dataset)] = _view_of(dataset)
    match views[id(dataset)]:
        case SubsetOf(base, indices):
            chosen = indices[rows]
            if (outside := chosen[(chosen < -len(base)) | (chosen >= len(base))]).size:
                raise IndexError(f"a subset's index {outside[0]} is out of range for {len(base)} samples")
            yield from _shares(base, documents, passes * len(base) + chosen % len(base), views)
            return
        case Mixture(pieces, turns=turns):
            owners, positions = turns.locate(positions)
        case Concatenation(pieces, ends):
            bounds = np.array([0, *ends])
            owners = bounds.searchsorted(rows, "right") - 1
            positions = passes * np.diff(bounds)[owners] + rows - bounds[owners]
        case _:
            yield dataset, documents, rows
            return
    for owner, places in each_value(owners):
        yield from _shares(pieces[owner], documents[places], positions[places], views)


def _view_of(dataset: Any) -> object:
    """The description of a view. A subclass may read in another way, so only the class itself counts."""
    kind = type(dataset)
    if describe := TORCH_DATASETS.get(f"{kind.__module__}.{kind.__qualname__}"):
        view = describe(dataset)
        if isinstance(view, SubsetOf):
            return SubsetOf(view.base, np.asarray(view.indices).astype(np.int64, casting="same_kind"))
        return view
    return dataset._describe() if kind in (Selection, Mix) else None
