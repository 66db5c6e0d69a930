"""Times the stages of one batch, and tells waiting for storage from computing.

A thread that loads samples sleeps for one of two reasons: a read, or work that it has handed to another
thread or to a child process, as Arrow and video decoders do. Only the first is storage's time.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import NamedTuple

if sys.platform != "win32":
    import resource

_SLOW_LAP_S = 1e-3  # Asking the kernel costs some 30 microseconds, which tiny batches would feel.
_SURVEY_SHARE = 0.01  # The share of the time that may go on surveying every thread and child.


class _Reading(NamedTuple):
    """The kernel's counters for this thread and process, at one moment."""

    awake_s: float  # This thread's time running or waiting for a core.
    sleeps: int  # How often it has gone to sleep.
    others_cpu_s: float  # The CPU time of the other threads, and of the children that have ended.


class Stopwatch:
    """Times the batches of one thread, with one lap for each stage."""

    def __init__(self) -> None:
        self._is_slow = True
        self._lap_at = 0.0
        self._before: _Reading | None = None
        self._survey: dict[str, float] | None = None  # Other threads' times as a surveyed lap began.
        self._survey_at = 0.0  # When the next survey is due.
        self._others_share = 0.0  # How much of this thread's sleep others were awake for, at the last survey.

    def start(self) -> None:
        self._survey = None
        if self._is_slow and time.perf_counter() >= self._survey_at:
            began_s = time.thread_time()
            self._survey = _others_awake_s()
            self._survey_at = time.perf_counter() + 2 * (time.thread_time() - began_s) / _SURVEY_SHARE
        self._before = _read() if self._is_slow else None
        self._lap_at = time.perf_counter()

    def lap(self) -> float:
        began, self._lap_at = self._lap_at, time.perf_counter()
        return self._lap_at - began

    def loading_lap(self) -> tuple[float, float]:
        """End the first lap. Returns the time spent waiting for reads, and the rest of the time."""
        elapsed_s = self.lap()
        self._is_slow = elapsed_s > _SLOW_LAP_S
        if self._before is None or not self._is_slow:
            return 0.0, elapsed_s
        before, after = self._before, _read()
        asleep_s = min(elapsed_s - (after.awake_s - before.awake_s), elapsed_s)
        # A thread that never went to sleep was held up by a CPU quota.
        if asleep_s <= 0 or (after.sleeps == before.sleeps and sys.platform == "linux"):
            return 0.0, elapsed_s
        if self._survey is not None:
            survey = self._survey
            awake_s = sum(total_s - survey.get(thread, 0.0) for thread, total_s in _others_awake_s().items())
            self._others_share = min(awake_s / asleep_s, 1.0)
            self.lap()  # The survey is no part of the next stage.
        others_s = max(after.others_cpu_s - before.others_cpu_s, self._others_share * asleep_s)
        storage_s = max(asleep_s - others_s, 0.0)
        return storage_s, elapsed_s - storage_s


def _read() -> _Reading:
    awake_s, sleeps = time.thread_time(), 0
    others_cpu_s = time.process_time() - awake_s
    if sys.platform != "win32":
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        others_cpu_s += children.ru_utime + children.ru_stime
    if sys.platform == "linux":
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        with contextlib.suppress(OSError):
            awake_s += int(_fields("/proc/thread-self/schedstat")[1]) / 1e9
    return _Reading(awake_s, sleeps, others_cpu_s)


def _others_awake_s() -> dict[str, float]:
    """On Linux: each other thread's time running or waiting for a core, here and in all descendants."""
    awake_s, processes = {}, [os.getpid()]
    while processes:
        folder = f"/proc/{processes.pop()}/task"
        with contextlib.suppress(OSError):
            for thread in os.listdir(folder):
                with contextlib.suppress(OSError):  # It has just ended.
                    running_ns, queued_ns, _ = map(int, _fields(f"{folder}/{thread}/schedstat"))
                    awake_s[thread] = (running_ns + queued_ns) / 1e9
                    processes += map(int, _fields(f"{folder}/{thread}/children"))
    awake_s.pop(str(threading.get_native_id()), None)
    return awake_s


def _fields(path: str) -> list[bytes]:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096).split()
