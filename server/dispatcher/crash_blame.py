"""Tells a sample that kills its process from a process that was merely killed."""

from __future__ import annotations

from collections import Counter

from ...protocol import messages as m

TRIES_TO_BLAME = 3  # The first try is not watched, and the next two must die on the same sample.
MAX_TRIES = 8  # The most tries that may find no culprit.
MAX_CRASHES = 32  # The most culprits in one batch.


class CrashBlame:
    """The record of the workers that died on one task, and of the samples that are blamed for it."""

    def __init__(self) -> None:
        self.crashes: tuple[m.Crash, ...] = ()
        self.by_pool: Counter[str] = Counter()
        self._suspects: list[int | None] = []  # Since the last culprit was found.

    def record(self, pool: str, lost: m.Lost) -> str | None:
        """Record a death. If the task is to be given up, return the reason."""
        self.by_pool[pool] += 1
        self._suspects.append(lost.suspect)
        tries = len(self._suspects)
        if tries >= TRIES_TO_BLAME and lost.suspect is not None and self._is_new_culprit(lost.suspect):
            if len(self.crashes) == MAX_CRASHES:
                return f"{lost.reason}, after {MAX_CRASHES} other samples had killed workers too,"
            self.crashes += (m.Crash(lost.suspect, f"{lost.reason}, on the last of {tries} tries"),)
            self._suspects.clear()
        elif tries >= MAX_TRIES:
            return f"{lost.reason}, on the last of {tries} tries"
        return None

    def _is_new_culprit(self, suspect: int) -> bool:
        return self._suspects[-2] == suspect and all(crash.suspect != suspect for crash in self.crashes)
