"""Times the stages of one batch, and tells waiting for storage from computing."""

from __future__ import annotations

import contextlib
import sys
import time

if sys.platform == "linux":
    import resource

_WORTH_ASKING_S = 1e-3  # Asking the kernel costs some 30 microseconds, which tiny batches would feel.


class Stopwatch:
    """One for each thread that makes batches."""

    def __init__(self) -> None:
        self._is_slow = True
        self._lap_at = 0.0
        self._before: tuple[float, int] | None = None

    def start(self) -> None:
        self._before = _awake() if self._is_slow else None
        self._lap_at = time.perf_counter()

    def lap(self) -> float:
        began, self._lap_at = self._lap_at, time.perf_counter()
        return self._lap_at - began

    def loading_lap(self) -> tuple[float, float]:
        """The first lap, as the time spent asleep, which in loading means on a read, and the rest."""
        elapsed_s = self.lap()
        self._is_slow = elapsed_s > _WORTH_ASKING_S
        asleep_s = 0.0
        if self._before is not None and self._is_slow:
            awake_s, sleeps = _awake()
            if sleeps != self._before[1] or sys.platform != "linux":  # Else a CPU quota held it up.
                asleep_s = min(max(elapsed_s - (awake_s - self._before[0]), 0.0), elapsed_s)
        return asleep_s, elapsed_s - asleep_s


def _awake() -> tuple[float, int]:
    """This thread's time running or waiting for a core, and how often it has gone to sleep."""
    awake_s, sleeps = time.thread_time(), 0
    if sys.platform == "linux":
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            awake_s += int(file.read(128).split()[1]) / 1e9
    return awake_s, sleeps
