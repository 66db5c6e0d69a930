"""Adds up the time that this process's loading spends waiting for storage, for `loader.stats()`."""

from __future__ import annotations

import threading
import time


class _Waits(threading.local):
    total_s = 0.0


_waits = _Waits()


class reading:
    """Wraps a wait for storage, on the thread that is making the batch."""

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        _waits.total_s += time.perf_counter() - self._began


def waited_s() -> float:
    return _waits.total_s
