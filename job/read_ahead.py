"""Starts the reads of a worker's next batch while it decodes this one, so that storage's latency is hidden.

The pool's hints are only guesses: a batch is the same whether or not its reads were started here.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ..samplers.mix_epoch import in_epoch
from .reader import Reader, RowSelection
from .spec import BatchRequest

_MAX_HINT_BYTES = 1 << 18
_BATCHES_KEPT = 2  # The next one, and one whose task went to another worker or has yet to be asked for.


class ReadAhead:
    """A thread that follows the pool's hints, and the reads that it has begun."""

    def __init__(self, reader: Reader, hints: socket.socket, decode: Callable[[bytes], BatchRequest]) -> None:
        self._reader = reader
        self._begun: dict[tuple[int | None, int], Future[RowSelection]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, args=(hints, decode), name="read-ahead", daemon=True).start()

    def take(self, selection: RowSelection) -> RowSelection:
        """Return `selection` with its reads, if they have been begun."""
        with self._lock:
            begun = self._begun.pop((selection.key, selection.positions[0]), None) if selection else None
        if begun is None or begun.exception() is not None:  # A fresh read meets the error again.
            return selection
        return begun.result() if list(begun.result().indices) == list(selection.indices) else selection

    def _follow(self, hints: socket.socket, decode: Callable[[bytes], BatchRequest]) -> None:
        while True:
            hint = hints.recv(_MAX_HINT_BYTES)
            with contextlib.suppress(Exception):
                self._begin(decode(hint))

    def _begin(self, request: BatchRequest) -> None:
        begun: Future[RowSelection] = Future()
        with self._lock:
            self._begun[request.key, request.position] = begun
            if len(self._begun) > _BATCHES_KEPT:
                del self._begun[next(iter(self._begun))]
        try:
            positions = range(request.position, request.position + len(request.indices))
            selection = RowSelection.whole(request.indices, request.key, positions)
            with in_epoch(request.mix_epoch):
                begun.set_result(self._reader.started(selection))
        except BaseException as error:
            begun.set_exception(error)
