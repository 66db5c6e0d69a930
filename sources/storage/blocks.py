"""Reads samples by the block, so that a machine reads each block once for all its workers and ranks."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import FileChangedError, LocalStorage, Storage
from .block_access import BlockAccess
from .block_memory import WINDOW_BLOCKS

_Numbers = NDArray[np.int64]
# Takes a block's number and ascending rows, counted from its start. It gives each row's value or its error.
Take = Callable[[int, list[int]], Sequence[Any]]
Explain = Callable[[int, Exception], Exception]  # Takes a row and its error, and gives the error to raise.

BLOCK_BYTES = 4 << 20  # A smaller block would cost more in requests and bookkeeping than in reading.
_MAX_BLOCK_BYTES = 128 << 20


class _Share:
    """The rows that a batch wants of one block. The first thread to ask for one takes them all."""

    def __init__(self, take: Take, number: int, rows: list[int], start: int, turn: int) -> None:
        self.rows, self.start = rows, start  # They begin at `start` among the batch's sorted rows.
        self.turn = turn  # Blocks are taken in an order that varies, so that workers read different ones.
        self._take, self._number, self._lock = take, number, threading.Lock()
        self._values: Sequence[Any] | None = None

    def take(self) -> Sequence[Any]:
        with self._lock:
            if self._values is None:
                try:
                    self._values = self._take(self._number, self.rows)
                except Exception as error:  # A request that has failed has had all its tries.
                    self._values = [error] * len(self.rows)
            return self._values


class BlockReads(Sequence[Callable[[], Any]]):
    """One function for each of a batch's rows, which gives its value. Each block is visited once."""

    def __init__(self, bounds: _Numbers, rows: _Numbers, take: Take, explain: Explain | None = None) -> None:
        order = rows.argsort()
        self._sorted, self._explain = rows[order], explain
        numbers = bounds.searchsorted(self._sorted, "right") - 1
        self.ranks: list[int] = order.argsort().tolist()  # Each row's place among the sorted rows.
        self._numbers: list[int] = numbers.tolist()
        self._shares: dict[int, _Share] = {}
        within, start = (self._sorted - bounds[numbers]).tolist(), 0
        while start < len(within):
            number = self._numbers[start]
            stop = bisect_right(self._numbers, number, start)
            self._shares[number] = _Share(take, number, within[start:stop], start, order.item(start))
            start = stop

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [partial(self._value, rank) for rank in self.ranks[at]]
        return partial(self._value, self.ranks[at])

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        return (partial(self._value, rank) for rank in self.ranks)

    def begin(self, is_ready: Callable[[int], bool]) -> None:
        """Start getting the blocks that are not ready, on other threads."""
        waiting = deque(share for number, share in self._shares.items() if not is_ready(number))
        for _ in range(min(len(waiting), WINDOW_BLOCKS)):
            threading.Thread(
                target=_take_in_turn, args=[waiting], name="feedline-blocks", daemon=True
            ).start()

    def by_block(self) -> list[Sequence[Any]]:
        """What each block gave. Together they have the sorted rows."""
        taken = {share: share.take() for share in sorted(self._shares.values(), key=attrgetter("turn"))}
        return [taken[share] for share in self._shares.values()]

    def _value(self, rank: int) -> Any:
        share = self._shares[self._numbers[rank]]
        value = share.take()[rank - share.start]
        if isinstance(value, Exception):
            raise self._explain(self._sorted.item(rank), value) if self._explain else value
        return value


def _take_in_turn(waiting: deque[_Share]) -> None:
    with suppress(IndexError):
        while True:
            waiting.popleft().take()


def require_unchanged(storage: Storage, name: str, checked: set[str]) -> None:
    """Raise if a local file has changed, unless it is among the `checked`. Remote reads check themselves."""
    if name not in checked:
        if isinstance(storage, LocalStorage) and storage.look_up([name]) == [None]:
            raise FileChangedError(name)
        checked.add(name)


class Blocks(ABC):
    """A dataset's samples, served from the blocks that this machine has lately read.

    Processes share the blocks that have one `name`, so that must change with all that decides their bytes.
    """

    _access: BlockAccess | None = None  # Each process opens its own at first use.

    def __init__(self, storage: Storage, name: str, bounds: _Numbers) -> None:
        self.storage, self.name = storage, name
        self.bounds = bounds  # Each block's first row, and then the number of rows.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_access"}

    @abstractmethod
    def _file_of(self, number: int) -> str: ...

    @abstractmethod
    def _load(self, number: int) -> Iterable[Any]:
        """Read a block from its file, as buffers that are to be joined. They may not all fit in memory."""

    @abstractmethod
    def _open(self, data: memoryview) -> Any:
        """Make a view of a loaded block for `_pick`."""

    @abstractmethod
    def _pick(self, opened: Any, rows: list[int]) -> Sequence[Any]:
        """Copy these rows out of a block, whose memory may then be reused. A bad row gives its error."""

    def read(self, rows: _Numbers, explain: Explain | None = None) -> BlockReads:
        """Start reading these rows. Calling a result waits for that row's value, or raises its error."""
        reads = BlockReads(self.bounds, rows, partial(self._take, set()), explain)
        if not isinstance(self.storage, LocalStorage):
            reads.begin(self._own_access().has)
        return reads

    def _own_access(self) -> BlockAccess:
        if self._access is None or self._access.pid != os.getpid():
            self._access = BlockAccess(self.name, np.diff(self.bounds))
        return self._access

    def _take(self, checked: set[str], number: int, rows: list[int]) -> Sequence[Any]:
        require_unchanged(self.storage, self._file_of(number), checked)
        access = self._own_access()
        try:
            return self._pick(access.opened(number, len(rows), self._load_unchanged, self._open), rows)
        finally:
            access.release()

    def _load_unchanged(self, number: int) -> Iterator[Any]:
        yield from self._load(number)
        require_unchanged(self.storage, self._file_of(number), set())


class PackedBlocks(Blocks):
    """Blocks of samples that are plain bytes. One holds the samples, their bounds and their number."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        bounds: _Numbers,
        files: Sequence[str],
        read: Callable[[_Numbers], Iterable[bytes | memoryview]],
    ) -> None:
        super().__init__(storage, name, bounds)
        self._files, self._read = files, read  # Each block's file, and what reads a block's rows.

    def _file_of(self, number: int) -> str:
        return self._files[number]

    def _load(self, number: int) -> Iterator[Any]:
        rows, ends = np.arange(self.bounds[number], self.bounds[number + 1]), array("q", [0])
        for part in self._read(rows):  # Every sample has the same number of parts.
            ends.append(ends[-1] + len(part))
            yield part
        yield (ends[:: (len(ends) - 1) // len(rows)] + array("q", [len(rows)])).tobytes()

    def _open(self, data: memoryview) -> Any:
        return data, data[-8 * (data[-8:].cast("q")[0] + 2) :].cast("q")

    def _pick(self, opened: Any, rows: list[int]) -> Sequence[Any]:
        data, starts = opened
        return [bytes(data[starts[row] : starts[row + 1]]) for row in rows]


def even_blocks(count: int, size: int, least_rows: int) -> _Numbers:
    """Where each block starts among one file's `count` samples, which have `size` bytes in all."""
    blocks = max(min(count // least_rows, size // BLOCK_BYTES), size // _MAX_BLOCK_BYTES + 1)
    blocks = min(blocks, count)
    return np.arange(blocks, dtype=np.int64) * count // max(blocks, 1)
