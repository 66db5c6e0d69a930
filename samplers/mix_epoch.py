"""How a Mix learns its epoch, which decides where it stands in each of its datasets.

Feedline's loaders send the epoch with each request, and it holds while that batch is read. So it passes
through any view or wrapper, to a copy of the Mix that was forked or pickled at any time. Other loaders rely
on `set_epoch`, which writes to memory that their workers share.
"""

from __future__ import annotations

import os
import reprlib
import time
import warnings
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

# A Mix's index `ABSOLUTE + n` is its sample n, counted through all epochs. A shuffle yields these, as it
# takes rows from anywhere in a source, and so from beyond those that the epoch would have had in order.
ABSOLUTE = 10**18

_MOST_SEARCHED = 100_000
_UNSET = -(2**63)
_FREE_READS = 10  # A program may look at a few samples of even the shortest Mix.
NEVER_SET = (
    "a Mix is being read again in its first epoch, so the same samples repeat and the rest of its datasets "
    "never come. Call its set_epoch(n) before each epoch, or use Feedline's DataLoader, which counts them. "
    "To repeat one epoch, call set_epoch once"
)

_being_read: ContextVar[int | None] = ContextVar("mix_epoch", default=None)
_alive: weakref.WeakSet[MixEpoch] = weakref.WeakSet()
# Cells are never freed, as their memory would be reused while a child process still had the Mix.
_all_cells: list[Any] = []


class in_epoch:
    """A context in which every Mix gives the samples of `epoch` or, with None, of its own.

    It is a class because `contextmanager` assigns to a passing exception, which a frozen one refuses.
    """

    def __init__(self, epoch: int | None) -> None:
        self._epoch = epoch

    def __enter__(self) -> None:
        self._token = _being_read.set(self._epoch)

    def __exit__(self, *exception: object) -> None:
        _being_read.reset(self._token)


class Told(NamedTuple):
    """A call of a Mix's `set_epoch`."""

    at_ns: int
    epoch: int


class MixEpoch:
    """The epoch of one Mix. If it `is_partial`, one epoch leaves some of the Mix's samples out.

    Each process writes to a cell of its own, so ranks that one process has started do not move each other
    on. It reads that of its nearest ancestor that has set one, so workers follow their trainer.
    """

    def __init__(
        self, is_partial: bool, told: Told | None = None, epoch: int = _UNSET, inherited: Sequence[Any] = ()
    ) -> None:
        from multiprocessing.util import register_after_fork

        self.is_partial, self.told = is_partial, told
        self._cells, self._owner = (_shared_cell(epoch), *inherited), os.getpid()
        self._reads = _shared_cell(0)  # Of samples, in all those processes, while no epoch had been chosen.
        # A rank may start its workers before it first sets an epoch, and they must have its cell by then.
        register_after_fork(self, MixEpoch._add_own_cell)
        _alive.add(self)

    def _add_own_cell(self) -> None:
        if self._owner != os.getpid():
            self._cells, self._owner = (_shared_cell(_UNSET), *self._cells), os.getpid()

    def _chosen(self) -> int:
        epoch = _UNSET
        for cell in self._cells:
            if (epoch := cell.value) != _UNSET:
                break
        return epoch

    def get(self) -> int:
        if (epoch := _being_read.get()) is None:
            epoch = self._chosen()
        return 0 if epoch == _UNSET else epoch

    def count_read(self, length: int) -> None:
        """Warn if a loader that knows nothing of epochs has gone well into a second one of this length.

        It cannot move the Mix on, as only that loader knows where its epochs end.
        """
        if self.is_partial and _being_read.get() is None and self._chosen() == _UNSET:
            self._reads.value = reads = self._reads.value + 1
            if reads == length * 3 // 2 + _FREE_READS:
                warnings.warn(NEVER_SET, stacklevel=3)

    def set(self, epoch: int) -> None:
        if _being_read.get() is not None:
            return  # A loader or an outer Mix is passing its own number on. It will send that when it reads.
        self.move_to(epoch)
        self.told = Told(time.monotonic_ns(), epoch)

    def move_to(self, epoch: int) -> None:
        """Like `set`, but loaders and samplers that count their own epochs do not take it as an order."""
        self._add_own_cell()
        self._cells[0].value = epoch

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.context import get_spawning_popen

        if get_spawning_popen():
            return MixEpoch, (self.is_partial, self.told, _UNSET, self._cells), {"_reads": self._reads}
        return MixEpoch, (self.is_partial, self.told, self._chosen())


def _shared_cell(value: int) -> Any:
    from multiprocessing.sharedctypes import RawValue

    _all_cells.append(cell := RawValue("q", value))
    return cell


def mixes_in(dataset: Any) -> list[Any]:
    """The outermost Mixes in a dataset, packed or not, found by way of any attributes that hold datasets."""
    seen: set[int] = set()
    mixes, waiting = [], [dataset] if _alive else []
    while waiting and len(seen) < _MOST_SEARCHED:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in (list, tuple, dict):
            items = value.values() if type(value) is dict else value
            if hasattr(type(next(iter(items), None)), "__getitem__") and len(items) < _MOST_SEARCHED:
                waiting += filter(_may_hold_datasets, items)
        elif _may_hold_datasets(value):
            if type(vars(value).get("mix_epoch")) is MixEpoch:
                mixes.append(value)
            else:
                waiting += vars(value).values()
    return mixes


def _may_hold_datasets(value: object) -> bool:
    return hasattr(type(value), "__getitem__") and type(value).__dictoffset__ != 0


def last_told(dataset: Any) -> Told | None:
    """The program's latest call of `set_epoch` on a Mix in the dataset."""
    return max(filter(None, (mix.mix_epoch.told for mix in mixes_in(dataset))), default=None)


def tell_mixes(dataset: Any, epoch: int) -> None:
    for mix in mixes_in(dataset):
        mix.set_epoch(epoch)


def plan_mixes(dataset: Any, epoch: int) -> None:
    """Have any packed Mix plan that epoch now, so that the workers need not each do so."""
    for mix in mixes_in(dataset):
        if plan := getattr(mix, "_plan_epoch", None):
            plan(epoch)


def leaves_samples_out(dataset: Any) -> bool:
    """Whether a Mix in the dataset needs more than one epoch to give all its samples."""
    return any(mix.mix_epoch.is_partial for mix in mixes_in(dataset))


def index_text(index: Any, most: int = 6) -> str:
    """An index, or the first `most` of a list, for a message. A Mix's absolute ones become its counts."""
    shortener, each = reprlib.Repr(), index if type(index) is list else [index]
    shortener.maxlist = most
    if not (_alive and each and all(type(one) is int and ABSOLUTE <= one < 2**63 for one in each)):
        return shortener.repr(index)
    turns = [one - ABSOLUTE for one in each]
    return f"{shortener.repr(turns if each is index else turns[0])} of the Mix"
