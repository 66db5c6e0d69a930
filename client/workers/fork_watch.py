"""Notices a forked worker that has crashed or deadlocked in a library that does not survive a fork.

It is for jobs whose use of such a library could not be seen before the workers were forked.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from ...system.launch import cpu_time_s
from ..transport.run import Run

NOTICE_S = 10.0  # The usual hang is noticed within this time of its batch's start.
_DEADLOCK_S = 2.0  # Time without CPU that counts as a stall, if a worker's threads all wait for each other.
_SILENCE_S = 30.0  # The same, if a read, a timer or another process may yet free its main thread's lock.
_FUTEX_PRIVATE = 128


class ForkWatch:
    """Watches one run's forked workers. One that sleeps or waits for input never counts as stalled."""

    def __init__(self, libraries: Iterable[str], *, stream: bool) -> None:
        # A live stream may be silent for any time, and could lose items with its worker.
        self._silence_s = math.inf if stream else _SILENCE_S
        self._libraries = " or ".join(sorted(set(libraries)))
        self._idle: dict[tuple[int, int], tuple[float | None, float]] = {}  # CPU time, and since when.

    def trouble(self, run: Run) -> str | None:
        """Why forks cannot run the job after all, as a clause."""
        # SIGKILL comes from outside, as for want of memory.
        if any(each not in (None, signal.SIGKILL) for each in run.deaths.copy().values()):
            symptom = "crashed"
        elif any(self._has_stalled(late.pid, number) for number, (late, _) in run.overdue.copy().items()):
            symptom = "stalled"
        else:
            return None
        return f"a forked worker {symptom}, as one does that uses {self._libraries} after the trainer has"

    def _has_stalled(self, pid: int, task: int) -> bool:
        now, cpu_s = time.monotonic(), cpu_time_s(pid)
        before, since = self._idle.get((pid, task), (None, now))
        if cpu_s is None or cpu_s != before or not _waits_for_lock(Path(f"/proc/{pid}")):
            self._idle[pid, task] = cpu_s, now
            return False
        with contextlib.suppress(OSError):  # It may have ended.
            is_deadlock = all(map(_waits_for_sibling, Path(f"/proc/{pid}/task").iterdir()))
            return now - since >= (_DEADLOCK_S if is_deadlock else self._silence_s)
        return False


def _waits_for_lock(thread: Path) -> bool:
    """A kernel that does not say what a thread waits for gives "0", or has no such file."""
    with contextlib.suppress(OSError):
        channel = (thread / "wchan").read_text()
        return "futex" in channel or channel == "0"
    return True


def _waits_for_sibling(thread: Path) -> bool:
    """Whether only a thread of its own process can wake it, as far as the kernel lets this one see."""
    with contextlib.suppress(OSError, ValueError):
        _, _, operation, _, timeout, *_ = (thread / "syscall").read_text().split()
        if int(timeout, 16) or not int(operation, 16) & _FUTEX_PRIVATE:
            return False
    return _waits_for_lock(thread)
