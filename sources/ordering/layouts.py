"""Shuffles that follow how a dataset is laid out: in blocks, as a Mix, or as a view of those.

A *pass* goes once through a dataset, and *positions* count on through all passes: row r of pass p is at
`p * length + r`. The passes of a loader's dataset are its epochs. A Mix makes passes through each of its
datasets at that dataset's own pace. Checkpoints name these orders, so none of them may change.
"""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...job.seeding import derive
from ...samplers.mix_epoch import ABSOLUTE
from ...samplers.permutations import LONGEST_STORED, WINDOW, permute, stored_permutation, subkeys
from ..storage.byte_source import Rows
from .interleaving import Interleaving, each_value

_MOST_SPANS = 1 << 20


class Strand(NamedTuple):
    """Some samples that are shuffled among themselves, and then spread evenly among the others."""

    places: Rows  # Among the positions that were asked about.
    passes: Rows
    blocks: Rows | None  # The number of each sample's block.
    is_mixed_in: bool = False  # Whether they are one dataset of a Mix, and so must keep their own share.


class Layout(ABC):
    """What a shuffle needs to know of a dataset."""

    def __init__(self, length: int, parts: Sequence[Layout] = (), *facts: object) -> None:
        self.length = length
        self.has_mix: bool = any(part.has_mix for part in parts)
        self.run: int = max((part.run for part in parts), default=1)  # As in `Blocks`.
        self.block_count: int = sum(part.block_count for part in parts)
        self._digest: int = derive(length, *(part._digest for part in parts), *map(str, facts))

    @property
    def name(self) -> str:
        """The order's name in a checkpoint. It differs between layouts whose orders do."""
        return f"{'mix' if self.has_mix else 'blocks'}({self.length}, {self._digest & 0xFFFFFFFF:08x})"

    def indices(self, steps: Rows, key: int, epoch: int) -> Rows:
        """The dataset's indices at these steps of a shuffled epoch."""
        return self.shuffled(steps + epoch * self.length, key) % self.length

    def bounds(self) -> Rows | None:
        """The ranges of neighbouring rows that are cheap to read together, as in `Dataset._blocks`."""
        return None

    @abstractmethod
    def shuffled(self, positions: Rows, key: int) -> Rows:
        """The positions of the samples that a shuffle puts at `positions`."""

    @abstractmethod
    def strands(self, positions: Rows) -> Iterator[Strand]:
        """Sort the samples at `positions` into strands."""


class Plain(Layout):
    """A dataset in which any row is as cheap to read as any other."""

    def shuffled(self, positions: Rows, key: int) -> Rows:
        return _permuted_in_passes(positions, self.length, key)

    def strands(self, positions: Rows) -> Iterator[Strand]:
        yield Strand(np.arange(len(positions)), positions // self.length, None)


def _permuted_in_passes(positions: Rows, lengths: Rows | int, keys: np.typing.ArrayLike) -> Rows:
    passes, rows = np.divmod(positions, lengths)
    permuted: Rows = positions - rows + permute(rows, lengths, subkeys(keys, passes))
    return permuted


class _PreparedForEachPass(Layout):
    """A layout that has to prepare the order of a pass. It keeps the latest."""

    _latest: tuple[int, Callable[[Rows], Rows]] | None = None

    @abstractmethod
    def _prepare(self, key: int, number: int) -> Callable[[Rows], Rows]:
        """The function that gives the rows at any steps of pass `number`."""

    def shuffled(self, positions: Rows, key: int) -> Rows:
        passes, rows = np.divmod(positions, self.length)
        for number, places in each_value(passes):
            its_key = derive(key, number)
            if self._latest is None or self._latest[0] != its_key:
                self._latest = its_key, self._prepare(its_key, number)
            rows[places] = self._latest[1](rows[places])
        return np.asarray(passes * self.length + rows)


class Blocks(_PreparedForEachPass):
    """A dataset that is read in blocks. They are shuffled, and then the samples of each window of them.

    If neighbouring blocks need some of the same data, they are shuffled in runs of up to `run`. Each window
    then has the next block of each of a few runs, so that what those share is still in memory.
    """

    def __init__(self, bounds: Rows, run: int = 1) -> None:
        self._bounds = np.unique(bounds).astype("<i8")  # Empty blocks would take up places in a window.
        super().__init__(int(self._bounds[-1]), (), zlib.crc32(self._bounds.tobytes(), run - 1))
        self.block_count, self.run = len(self._bounds) - 1, run

    def bounds(self) -> Rows:
        return self._bounds

    def shuffled(self, positions: Rows, key: int) -> Rows:
        if self.block_count <= WINDOW:  # A Mix may make thousands of passes through so small a dataset.
            return _permuted_in_passes(positions, self.length, key)
        return super().shuffled(positions, key)

    def _prepare(self, key: int, number: int) -> Callable[[Rows], Rows]:
        order = _block_order(self.block_count, self.run, key)
        first_rows, starts = self._bounds[order], _starts(np.diff(self._bounds)[order])
        windows = starts[_window_bounds(self.block_count)]

        def rows_at(steps: Rows) -> Rows:
            window = _holders(windows, steps)
            first, size = windows[window], windows[window + 1] - windows[window]
            steps = first + permute(steps - first, size, subkeys(key, window))
            block = _holders(starts, steps)
            return np.asarray(first_rows[block] + steps - starts[block])

        return rows_at

    def strands(self, positions: Rows) -> Iterator[Strand]:
        passes, rows = np.divmod(positions, self.length)
        yield Strand(np.arange(len(rows)), passes, _holders(self._bounds, rows))


class Mixed(Layout):
    """A Mix. Its datasets keep their turns, and each pass through one of them is shuffled."""

    def __init__(self, length: int, parts: Sequence[Layout], turns: Interleaving) -> None:
        super().__init__(length, parts, *map(float, turns.shares))
        self.has_mix, self._parts, self._turns = True, parts, turns
        self._plain_lengths = np.array([part.length * isinstance(part, Plain) for part in parts], np.int64)

    def indices(self, steps: Rows, key: int, epoch: int) -> Rows:
        return ABSOLUTE + self.shuffled(steps + epoch * self.length, key)

    def bounds(self) -> Rows | None:
        """In the first epoch, where each block begins of the dataset whose blocks go by fastest.

        So no range holds much more than a block of any dataset. Those that fit in a window are left out.
        """
        paces = [
            (part.length / share / (len(bounds) - 1), source, bounds[:-1])
            for source, (part, share) in enumerate(zip(self._parts, self._turns.shares, strict=True))
            if part.block_count > WINDOW and (bounds := part.bounds()) is not None
        ]
        if not paces:
            return None
        pace, source, starts = min(paces)
        count = int(self.length / pace) + len(starts)
        passes, blocks = np.divmod(np.arange(1, count, count // _MOST_SPANS + 1), len(starts))
        counts = passes * self._parts[source].length + starts[blocks]
        turns = self._turns.turns_of(np.full(len(counts), source), counts)
        return np.concatenate([[0], turns[turns < self.length], [self.length]])

    def shuffled(self, positions: Rows, key: int) -> Rows:
        sources, counts = self._turns.locate(positions)
        lengths = self._plain_lengths[sources]
        plain, others = np.flatnonzero(lengths), np.flatnonzero(lengths == 0)
        counts = counts.copy()
        counts[plain] = _permuted_in_passes(counts[plain], lengths[plain], subkeys(key, sources[plain]))
        for source, places in each_value(sources[others]):
            its_own = others[places]
            counts[its_own] = self._parts[source].shuffled(counts[its_own], derive(key, "source", source))
        return self._turns.turns_of(sources, counts)

    def strands(self, positions: Rows) -> Iterator[Strand]:
        sources, counts = self._turns.locate(positions)
        for source, places in each_value(sources):
            for strand in self._parts[source].strands(counts[places]):
                yield strand._replace(places=places[strand.places], is_mixed_in=True)


class Picked(_PreparedForEachPass):
    """Some rows of another layout. Its order is stored, and holds those rows alone, even of a Mix."""

    def __init__(self, base: Layout, rows: Rows | range) -> None:
        super().__init__(len(rows), [base])
        self._base, self._rows = base, rows

    def bounds(self) -> Rows | None:
        rows, bounds = self._rows, self._base.bounds()
        if bounds is None:
            return None
        if isinstance(rows, range):
            return np.unique(np.clip(-((rows.start - bounds) // rows.step), 0, len(rows)))
        return np.unique(np.searchsorted(rows, bounds)) if (rows[1:] >= rows[:-1]).all() else None

    def _prepare(self, key: int, number: int) -> Callable[[Rows], Rows]:
        if self.length > LONGEST_STORED and (
            (bounds := self.bounds()) is not None or self.block_count <= WINDOW
        ):
            coarse = Plain(self.length) if bounds is None else Blocks(bounds)
            return lambda steps: coarse.shuffled(steps, key)
        strands = self.strands(np.arange(self.length) + number * self.length)
        orders = [_shuffled(strand, derive(key, at)) for at, strand in enumerate(strands)]
        if len(orders) == 1:
            return orders[0].take
        times = np.concatenate([(np.arange(len(order)) + 0.5) / len(order) for order in orders])
        return np.concatenate(orders)[np.argsort(times, kind="stable")].take

    def strands(self, positions: Rows) -> Iterator[Strand]:
        passes, at = np.divmod(positions, self.length)
        rows = self._rows.start + at * self._rows.step if isinstance(self._rows, range) else self._rows[at]
        return self._base.strands(passes * self._base.length + rows)


def _shuffled(strand: Strand, key: int) -> Rows:
    """The strand's places, pass by pass, and in each of those window by window."""
    groups = strand.passes - strand.passes.min()
    if strand.blocks is not None:
        used = np.flatnonzero(np.bincount(strand.blocks))
        windows = np.zeros(used[-1] + 1, np.int64)
        windows[used] = _holders(_window_bounds(len(used)), stored_permutation(len(used), derive(key)))
        groups = groups * (windows.max() + 1) + windows[strand.blocks]
    order = stored_permutation(len(groups), key)
    groups = groups.astype(np.min_scalar_type(groups.max()))  # NumPy sorts short integers in linear time.
    places: Rows = strand.places[order[np.argsort(groups[order], kind="stable")]]
    return places


class Joined(Layout):
    """A concatenation. Its plain rows are spread evenly among the rest, whose blocks share one window."""

    def __init__(self, parts: Sequence[Layout]) -> None:
        self._parts, self._starts = parts, _starts([part.length for part in parts])
        super().__init__(int(self._starts[-1]), parts)

    def bounds(self) -> Rows | None:
        each = [part.bounds() for part in self._parts]
        if not (known := [bounds for bounds in each if bounds is not None]):
            return None
        typical = sum(int(bounds[-1]) for bounds in known) // sum(len(bounds) - 1 for bounds in known)
        pieces = zip(self._starts, self._parts, each, strict=False)
        filled = [at + (_spans(part.length, typical) if own is None else own) for at, part, own in pieces]
        return np.unique(np.concatenate(filled))

    @cached_property
    def _sides(self) -> tuple[Interleaving, list[tuple[Layout, Rows, Rows]]]:
        """The plain parts as one layout and the rest as another, with the parts' starts there and here."""
        sides = []
        for _, places in each_value(np.array([isinstance(part, Plain) for part in self._parts], np.int64)):
            parts = [self._parts[place] for place in places]
            side = joined(parts)
            side = Picked(side, range(side.length)) if isinstance(side, Joined | Mixed) else side
            sides.append((side, _starts([part.length for part in parts]), self._starts[places]))
        return Interleaving([side.length for side, _, _ in sides]), sides

    def shuffled(self, positions: Rows, key: int) -> Rows:
        turns, sides = self._sides
        passes, rows = np.divmod(positions, self.length)
        whose, counts = turns.locate(rows)
        for number, places in each_value(whose):
            side, there, here = sides[number]
            wanted = passes[places] * side.length + counts[places]
            inner = side.shuffled(wanted, derive(key, "side", number)) % side.length
            part = _holders(there, inner)
            rows[places] = here[part] + inner - there[part]
        return np.asarray(passes * self.length + rows)

    def strands(self, positions: Rows) -> Iterator[Strand]:
        passes, rows = np.divmod(positions, self.length)
        first_blocks = _starts([part.block_count for part in self._parts])
        plain, in_blocks = [], []
        for number, places in each_value(_holders(self._starts, rows)):
            part = self._parts[number]
            for strand in part.strands(passes[places] * part.length + rows[places] - self._starts[number]):
                strand = strand._replace(places=places[strand.places])
                if strand.is_mixed_in:
                    yield strand
                elif strand.blocks is None:
                    plain.append(strand[:2])
                else:
                    in_blocks.append((*strand[:2], strand.blocks + first_blocks[number]))
        if plain:
            places, passes = map(np.concatenate, zip(*plain, strict=True))
            yield Strand(places, passes, None)
        if in_blocks:
            places, passes, blocks = map(np.concatenate, zip(*in_blocks, strict=True))
            yield Strand(places, passes, blocks)


def joined(parts: Sequence[Layout]) -> Layout:
    """The simplest layout for a concatenation of `parts`."""
    parts = [part for part in parts if part.length]
    if all(isinstance(part, Plain) for part in parts):
        return Plain(sum(part.length for part in parts))
    whole = Joined(parts)
    bounds = whole.bounds() if all(isinstance(part, Blocks) for part in parts) else None
    return whole if bounds is None else Blocks(bounds, whole.run)


def picked(base: Layout, rows: Rows | range) -> Layout:
    """The simplest layout for some rows of `base`. A range must ascend."""
    some = Picked(base, rows)
    bounds = some.bounds() if isinstance(base, Blocks) else None
    return some if bounds is None else Blocks(bounds, some.run)


def _starts(lengths: np.typing.ArrayLike) -> Rows:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def _holders(starts: Rows, rows: Rows) -> Rows:
    return np.searchsorted(starts, rows, side="right") - 1


def _block_order(count: int, run: int, key: int) -> Rows:
    if run == 1:
        return stored_permutation(count, key)
    runs, steps = np.divmod((np.arange(count) + key % count) % count, min(run, -(-count // WINDOW)))
    run_count = int(runs.max()) + 1
    groups = _holders(_window_bounds(run_count), stored_permutation(run_count, key))
    return np.lexsort((steps, groups[runs]))


def _window_bounds(blocks: int) -> Rows:
    """Where each window starts, in blocks. They are of like sizes, as a last one of one block mixes badly."""
    windows = -(-blocks // WINDOW)
    return np.arange(windows + 1) * blocks // windows


def _spans(length: int, size: int) -> Rows:
    return np.append(np.arange(0, length, min(max(size, length // _MOST_SPANS, 1), length)), length)
