"""Sequences of one length, filled with the tokens of documents."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from ...job.reader import Output, Reader, RowSelection
from ...job.report import Note, Outcome
from ...protocol.memory import Allocate, aligned_empty
from ...samplers.mix_epoch import mixes_in, tell_mixes
from ..dataset import Dataset
from ..ordering.layouts import Blocks, Layout
from ..ordering.views import blocks_of
from ..sample_loop import load_each
from ..storage.byte_source import Rows
from .documents import Documents
from .layout import Int64s
from .mixed_plan import MixedDocuments, MixedPlan
from .packing import Cut, Fitted
from .tokens import one_row

_KEYS = ("input_ids", "position_ids")
# How many neighbouring blocks a shuffle reads in turn. A block's last sequence reaches into the next block,
# and one block of a Mix's rarer dataset is spread over many of the others'.
_SPLIT_RUN, _MIXED_RUN = 4, 256


@dataclass(frozen=True, eq=False)
class PackedReader(Reader):
    """Copies documents' tokens to their places in a batch."""

    documents: Documents
    plan: Cut | Fitted | MixedPlan
    pad_id: int

    @property
    def notes(self) -> Sequence[Note]:
        return [Note(Outcome.FUSED, "reading, packing" if self.documents.are_in_files else "packing")]

    @property
    def stacks(self) -> bool:
        return self.documents.are_in_files

    @property
    def field_names(self) -> Sequence[str]:
        return _KEYS

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        return self._filled(selection.rows, output.allocate)

    def samples(self, selection: RowSelection) -> Sequence[Any]:
        if self.documents.are_in_files:
            return self.sequences(selection.rows)
        # Users' code may run, and may draw.
        return load_each(selection, lambda at: self.sequences(selection.rows[at : at + 1])[0])

    def sequences(self, rows: Rows) -> list[dict[str, Int64s]]:
        return [dict(zip(_KEYS, each, strict=True)) for each in zip(*self._filled(rows), strict=True)]

    def _filled(self, rows: Rows, allocate: Allocate = aligned_empty) -> list[Int64s]:
        length, pieces = self.plan.length, self.plan.pieces(rows, self.documents.starts)
        tokens, positions = (allocate(len(rows) * length * 8).view(np.int64) for _ in _KEYS)
        self.documents.copy(pieces, tokens)
        ramp, filled = np.arange(length), 0
        for target, count in zip(
            [*pieces.targets.tolist(), len(tokens)], [*pieces.counts.tolist(), 0], strict=True
        ):
            if filled < target:
                tokens[filled:target], positions[filled:target] = self.pad_id, 0
            filled = target + count
            positions[target:filled] = ramp[:count]
        return [tokens.reshape(-1, length), positions.reshape(-1, length)]


class Packed(Dataset):
    """Documents packed into sequences: dicts of `input_ids` and `position_ids`, int64 arrays of `length`.

    Every token is in exactly one sequence. Positions start from 0 at each document and at each sequence, and
    all padding has position 0. So the tokens that can be predicted are those whose position is not 0.

    Args:
        dataset: `Tokens`, or any map-style dataset of integer sequences, or of dicts that hold them. One that
            has no `lengths` is read through once.
        length: The number of tokens in a sequence.
        split: Whether a document may go on in the next sequence, so that only the last one is padded.
            Otherwise whole documents are fitted together, out of their order.
        column: The key of the tokens in a dict. The default is `"input_ids"`, or the only key.
        pad_id: The token that pads.
    """

    def __init__(
        self, dataset: Any, length: int, split: bool = True, *, column: str | None = None, pad_id: int = 0
    ) -> None:
        length, pad_id = operator.index(length), operator.index(pad_id)
        if length < 1:
            raise ValueError(f"length must be at least 1, but is {length}")
        if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(
                f"Packed needs a map-style dataset, such as Tokens(path), but got a {type(dataset).__name__}"
            )
        self._mixes = mixes_in(dataset)
        mixed = MixedDocuments(dataset) if self._mixes else None
        documents = (
            Documents(mixed.sources, mixed.names, column) if mixed else Documents([dataset], [""], column)
        )
        if not split:
            _require_short(documents, length)
        kind = Cut if split else Fitted
        plan: Cut | Fitted | MixedPlan
        if mixed is None:
            plan = kind.of(documents.starts, length, blocks_of(dataset))
            self._tokens, self._run = int(documents.starts[-1]), _SPLIT_RUN if split else 1
        else:
            plan = MixedPlan(dataset, mixed, documents.starts, kind, length)
            self._tokens, self._run, self.mix_epoch = plan.tokens, _MIXED_RUN, mixed.epoch
        if not self._tokens:
            raise ValueError(f"there are no tokens to pack in the {type(dataset).__name__}")
        self._reader = PackedReader(documents, plan, pad_id)

    @property
    def length(self) -> int:
        return self._reader.plan.length

    @property
    def padding(self) -> float:
        """The share of all the sequences' places that hold padding, in the first epoch."""
        return 1 - self._tokens / (len(self) * self.length)

    @property
    def set_epoch(self) -> Callable[[int], None]:
        """As for a Mix. With none inside, there are no epochs, and no such method."""
        if not self._mixes:
            raise AttributeError("this Packed has no set_epoch, as it holds no Mix")
        return self._set_epoch

    def _set_epoch(self, epoch: int) -> None:
        told = self.mix_epoch.told
        tell_mixes(self._mixes, epoch)
        if self.mix_epoch.told != told:  # Otherwise a loader or an outer Mix decides the epoch.
            self._plan_epoch(self.mix_epoch.get())

    def _plan_epoch(self, epoch: int) -> None:
        assert isinstance(self._reader.plan, MixedPlan)
        self._reader.plan.parts(epoch, self._reader.documents.starts)

    def __len__(self) -> int:
        return self._reader.plan.count

    def __getitem__(self, index: SupportsIndex) -> dict[str, Int64s]:
        if self._mixes:
            self.mix_epoch.count_read(len(self))
        return self._reader.sequences(one_row(index, len(self)))[0]

    def _describe(self) -> Reader:
        return self._reader

    def _blocks(self) -> Int64s | None:
        return self._reader.plan.blocks

    def _layout(self) -> Layout | None:
        return None if (bounds := self._blocks()) is None else Blocks(bounds, self._run)

    def __repr__(self) -> str:
        return f"<Packed of {len(self)} sequences of {self.length} tokens, {self.padding:.2%} padding>"


def _require_short(documents: Documents, length: int) -> None:
    lengths = np.diff(documents.starts)
    if len(long := np.flatnonzero(lengths > length)):
        raise ValueError(
            f"{documents.name(long[0])} has {lengths[long[0]]} tokens, which do not fit in {length}, and "
            f"split=False cuts none. Too long: {len(long)} of {len(lengths)}, with up to {lengths.max()} "
            "tokens. Pass a larger length or split=True, or leave them out"
        )
