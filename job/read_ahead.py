"""Starts the reads of a worker's next batch while it decodes this one, so that storage's latency is hidden.

The pool's hints are only guesses: a batch is the same whether or not its reads were started here.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from ..samplers.mix_epoch import in_epoch
from .reader import Reader, RowSelection
from .spec import BatchRequest

_MAX_HINT_BYTES = 1 << 18
_BATCHES_KEPT = 2  # The next one, and one whose task went to another worker or has yet to be asked for.

_Place = tuple[int | None, int]  # A batch's key, and the position of its first sample.


class ReadAhead:
    """A thread that follows the pool's hints, and the reads that it has begun."""

    def __init__(self, reader: Reader, hints: socket.socket, decode: Callable[[bytes], BatchRequest]) -> None:
        self._reader = reader
        self._begun: dict[_Place, Future[RowSelection]] = {}
        # The latest batches that the worker read for itself. A late hint would have one read a second time.
        self._unhinted: deque[_Place] = deque(maxlen=_BATCHES_KEPT)
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, args=(hints, decode), name="read-ahead", daemon=True).start()

    def take(self, selection: RowSelection) -> RowSelection:
        """Return `selection` with its reads, if they have been begun."""
        if not selection:
            return selection
        place = selection.key, selection.positions[0]
        with self._lock:
            if (begun := self._begun.pop(place, None)) is None:
                self._unhinted.append(place)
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
        place = request.key, request.position
        with self._lock:
            if place in self._unhinted:
                self._unhinted.remove(place)
                return
            self._begun[place] = begun
            if len(self._begun) > _BATCHES_KEPT:
                del self._begun[next(iter(self._begun))]
        try:
            positions = range(request.position, request.position + len(request.indices))
            selection = RowSelection.whole(request.indices, request.key, positions)
            with in_epoch(request.mix_epoch):
                begun.set_result(self._reader.started(selection))
        except BaseException as error:
            begun.set_exception(error)
