"""Reads samples by the block, so that a machine reads each block once for all its workers and ranks."""

from __future__ import annotations

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import FileChangedError, LocalStorage, Storage
from .block_memory import WINDOW_BLOCKS, BlockMemory, own_block, room_for_blocks

_Numbers = NDArray[np.int64]
# Takes a block's number and rows that are counted from its start. It gives each row's value or its error.
Take = Callable[[int, list[int]], Sequence[Any]]
Explain = Callable[[int, Exception], Exception]  # Takes a row and its error, and gives the error to raise.

BLOCK_BYTES = 4 << 20  # A smaller block would cost more in requests and bookkeeping than in reading.
_MAX_BLOCK_BYTES = 128 << 20
_MAX_OPENED_BLOCKS = 1024


class _Share:
    """The rows that a batch wants of one block. The first thread to ask for one takes them all."""

    def __init__(self, take: Take, number: int, first: int, explain: Explain | None) -> None:
        self.rows: list[int] = []
        self._first, self._explain = first, explain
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

    def value(self, at: int) -> Any:
        value = (self._values or self.take())[at]
        if isinstance(value, Exception):
            raise self._explain(self._first + self.rows[at], value) if self._explain else value
        return value


def read_by_block(
    bounds: _Numbers,
    rows: _Numbers,
    take: Take,
    explain: Explain | None = None,
    is_slow: Callable[[int], bool] | None = None,
) -> list[Callable[[], Any]]:
    """One function for each row, which gives its value. Blocks that are slow to get are begun at once."""
    numbers = bounds.searchsorted(rows, "right") - 1
    shares: dict[int, _Share] = {}
    reads: list[Callable[[], Any]] = []
    for number, row in zip(numbers.tolist(), (rows - bounds[numbers]).tolist(), strict=True):
        if (share := shares.get(number)) is None:
            share = shares[number] = _Share(take, number, int(bounds[number]), explain)
        reads.append(partial(share.value, len(share.rows)))
        share.rows.append(row)
    waiting = deque(share for number, share in shares.items() if is_slow and is_slow(number))
    for _ in range(min(len(waiting), WINDOW_BLOCKS)):
        threading.Thread(target=_take_in_turn, args=[waiting], name="feedline-blocks", daemon=True).start()
    return reads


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


class _Access:
    """What one process holds of a dataset's blocks."""

    def __init__(self, name: str, rows: _Numbers) -> None:
        self.pid = os.getpid()
        self.memory: BlockMemory | None = None
        with suppress(OSError):  # Without shared memory, each process reads blocks for itself.
            self.memory = BlockMemory(name, rows) if sys.platform == "linux" else None
        self.shared: dict[int, tuple[int, Any]] = {}  # Each opened block, and the serial of its data.
        self.own: dict[int, tuple[int, Any]] = {}  # Each block that could not be shared, and its size.

    def keep(self, number: int, size: int, opened: Any) -> None:
        """Keep a block that could not be shared, and as many of the latest others as there is room for."""
        latest = [(number, (size, opened)), *reversed(self.own.copy().items())][: 2 * WINDOW_BLOCKS]
        room = room_for_blocks()
        count = sum(total <= room for total in accumulate(size for _, (size, _) in latest))
        self.own = dict(reversed(latest[: count or 1]))


class Blocks(ABC):
    """A dataset's samples, served from the blocks that this machine has lately read.

    Processes share the blocks that have one `name`, so that must change with all that decides their bytes.
    """

    _access: _Access | None = None  # Each process opens its own at first use.

    def __init__(self, storage: Storage, name: str, bounds: _Numbers) -> None:
        self.storage, self.name = storage, name
        self.bounds = bounds  # Each block's first row, and then the number of rows.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_access"}

    @abstractmethod
    def _file_of(self, number: int) -> str: ...

    @abstractmethod
    def _load(self, number: int) -> Sequence[Any]:
        """Read a block from its file, as buffers that are to be joined."""

    @abstractmethod
    def _open(self, data: memoryview) -> Any:
        """Make a view of a loaded block for `_pick`."""

    @abstractmethod
    def _pick(self, opened: Any, rows: list[int]) -> Sequence[Any]:
        """Copy these rows out of a block, whose memory may then be reused. A bad row gives its error."""

    def read(self, rows: _Numbers, explain: Explain | None = None) -> list[Callable[[], Any]]:
        """Start reading these rows. Calling a result waits for that row's value, or raises its error."""
        access = self._access
        if access is None or access.pid != os.getpid():
            access = self._access = _Access(self.name, np.diff(self.bounds))

        def is_absent(number: int) -> bool:
            return number not in access.own and not (access.memory and access.memory.has(number))

        is_slow = None if isinstance(self.storage, LocalStorage) else is_absent
        return read_by_block(self.bounds, rows, partial(self._take, access, set()), explain, is_slow)

    def _take(self, access: _Access, checked: set[str], number: int, rows: list[int]) -> Sequence[Any]:
        require_unchanged(self.storage, self._file_of(number), checked)
        if own := access.own.get(number):
            return self._pick(own[1], rows)
        if access.memory is None:
            data = own_block(self._load(number)).data
        else:
            with access.memory.locks() as locks:
                data, serial = access.memory.get(locks, number, len(rows), partial(self._load, number))
                if serial:
                    return self._pick(self._opened(access, number, data, serial), rows)
        opened = self._open(data)
        access.keep(number, len(data), opened)
        return self._pick(opened, rows)

    def _opened(self, access: _Access, number: int, data: memoryview, serial: int) -> Any:
        known = access.shared.get(number)
        if known is None or known[0] != serial:
            if len(access.shared) >= _MAX_OPENED_BLOCKS:
                access.shared.clear()
            known = access.shared[number] = serial, self._open(data)
        return known[1]


class PackedBlocks(Blocks):
    """Blocks of samples that are plain bytes. One holds the samples' bounds, and then the samples."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        bounds: _Numbers,
        files: Sequence[str],
        read: Callable[[_Numbers], Sequence[bytes | memoryview]],
    ) -> None:
        super().__init__(storage, name, bounds)
        self._files, self._read = files, read  # Each block's file, and what reads a block's rows.

    def _file_of(self, number: int) -> str:
        return self._files[number]

    def _load(self, number: int) -> Sequence[Any]:
        rows = np.arange(self.bounds[number], self.bounds[number + 1])
        parts = self._read(rows)  # Every sample has the same number of parts.
        ends = np.cumsum([8 * (1 + len(rows)), *map(len, parts)], dtype=np.int64)
        return [ends[:: len(parts) // len(rows)].tobytes(), *parts]

    def _open(self, data: memoryview) -> Any:
        return data, data[: data[:8].cast("q")[0]].cast("q")

    def _pick(self, opened: Any, rows: list[int]) -> Sequence[Any]:
        data, starts = opened
        return [bytes(data[starts[row] : starts[row + 1]]) for row in rows]


def even_blocks(count: int, size: int, least_rows: int) -> _Numbers:
    """Where each block starts among one file's `count` samples, which have `size` bytes in all."""
    blocks = max(min(count // least_rows, size // BLOCK_BYTES), size // _MAX_BLOCK_BYTES + 1)
    blocks = min(blocks, count)
    return np.arange(blocks, dtype=np.int64) * count // max(blocks, 1)
