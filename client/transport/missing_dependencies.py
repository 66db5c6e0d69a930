"""Keeps a module or file that is missing on one machine from ending a job or changing its batches.

An answer that ran into something missing is only *partial*, and its task goes to the other pools. It is
accepted once they all miss the same thing, as the fault is then the dataset's. Even so, no sample is skipped
for want of something that the trainer's own machine has.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import sys
from collections.abc import Set
from dataclasses import dataclass, field

from ...job.failures import one_line
from ...protocol import messages as m
from .run import ABANDONED, Arrival

log = logging.getLogger("feedline")


@dataclass(frozen=True)
class _Answer:
    """What one pool was missing for a task, and which samples that cost."""

    pool: m.PoolInfo
    missing: m.Missing
    bad_samples: frozenset[str] | None  # None if the batch raised.

    def __str__(self) -> str:
        what = f"{'module' if self.missing.is_module else 'path'} {one_line(os.fsdecode(self.missing.name))}"
        return f"the pool {self.pool.name} lacks the {what}".rstrip()


@dataclass
class PartialAnswers:
    """The answers to one task so far, each of which ran into something missing."""

    best: _Answer
    arrival: Arrival  # The best answer's.
    answers: dict[str, _Answer] = field(default_factory=dict)  # By pool.
    all_asked_since: float | None = None  # Since when no pool has been left to ask.


class MissingDependencyRouter:
    """Learns which of a session's pools miss something, and decides which partial answer to use."""

    def __init__(self) -> None:
        self.last_resort: set[str] = set()
        self._proven: set[str] = set()  # Pools that have made a batch without missing anything.
        self._incomplete: set[str] = set()  # Pools that have missed something that another had.
        self._missed_by: dict[m.Missing, set[str]] = {}  # The pools that missed each thing.

    def record(self, earlier: PartialAnswers | None, pool: m.PoolInfo, arrival: Arrival) -> PartialAnswers:
        report = arrival.report
        assert report.missing is not None
        bad_samples = None if arrival.kind == m.ERROR else frozenset(bad.sample for bad in report.bad_samples)
        answer = _Answer(pool, report.missing, bad_samples)
        partial = earlier or PartialAnswers(answer, arrival)
        partial.answers[pool.id] = answer
        if self._badness(answer) < self._badness(partial.best):
            partial.best, partial.arrival = answer, arrival
        return partial

    def _badness(self, answer: _Answer) -> tuple[bool, int, bool, bool]:
        pool, bad = answer.pool.id, answer.bad_samples
        return bad is None, len(bad or ()), pool in self._incomplete, pool not in self._proven

    def note_success(self, pool: m.PoolInfo, partial: PartialAnswers | None) -> None:
        self._proven.add(pool.id)
        for answer in partial.answers.values() if partial else ():
            if answer.pool.id != pool.id:
                self._note_incomplete(answer)

    def verdict(self, partial: PartialAnswers) -> Arrival:
        """What the trainer gets when every pool has missed something."""
        best = partial.best
        if best.bad_samples is None:
            return partial.arrival
        others = [answer for answer in partial.answers.values() if answer.bad_samples != best.bad_samples]
        is_least = all(a.bad_samples is None or a.bad_samples > best.bad_samples for a in others)
        if is_least and not partial.answers.keys() <= self._incomplete and not _is_here(best.missing):
            for answer in others:
                self._note_incomplete(answer)
            return partial.arrival
        reason = f"{'; '.join(map(str, partial.answers.values()))}. No pool has all that is needed"
        return Arrival(lambda: reason, kind=ABANDONED)

    def _note_incomplete(self, answer: _Answer) -> None:
        self.last_resort.add(answer.pool.id)
        if answer.pool.id not in self._incomplete:
            self._incomplete.add(answer.pool.id)
            log.warning("%s, which another pool has. The job goes on there", answer)

    def why_workers_move(self, pool: m.PoolInfo, arrival: Arrival, pools: Set[str]) -> str | None:
        """Why a run of stateful workers must restart on another pool, or None to accept the answer."""
        assert arrival.report.missing is not None
        answer = _Answer(pool, arrival.report.missing, None)
        missed_by = self._missed_by.setdefault(answer.missing, set())
        missed_by.add(pool.id)
        untried = pools - self.last_resort - missed_by
        is_nowhere = pools <= missed_by and not _is_here(answer.missing)
        if is_nowhere or (arrival.kind == m.ERROR and not untried):
            self.last_resort.clear()
            return None
        self.last_resort = self.last_resort | missed_by if untried else set(missed_by)
        log.warning("%s. The job goes to another pool", answer)
        return str(answer)


def _is_here(missing: m.Missing) -> bool:
    name = os.fsdecode(missing.name)
    if not missing.is_module:
        return os.path.exists(name)
    # Looking for a submodule would import its package.
    return name in sys.modules or (name.isidentifier() and importlib.util.find_spec(name) is not None)
