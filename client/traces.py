"""Chooses the batches that are traced, and turns their traces into the measured part of `explain()`."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from ..job.report import Note, Outcome, remark
from ..protocol.messages import Report, Timing, Trace

_COST_SHARE = 0.005  # The share of the workers' time that may go on tracing.
_MOST_TRACES = 16
_MOST_LINES = 20
_UNNAMED = {
    Outcome.RAN_NATIVELY: "the fused dataset",
    Outcome.RAN_IN_PYTHON: "Feedline's own work, such as planning, drawing and collating",
    Outcome.NOT_TRACED: "the rest of a batch that makes very many calls, or uses torch.compile",
}
_FORECAST = "What happens inside your own code is a forecast. After a batch, this report says what ran."
_PROFILED = "What ran has not been measured, because a profiler was running."


class TraceLog:
    """One loader's latest traces.

    Its first batch is traced, so that there is a report at once. That batch also warms its worker up, so a
    later one takes its place. From then on, a batch is traced only when the workers have done enough work
    since the last trace to keep tracing within `_COST_SHARE` of their time.
    """

    def __init__(self) -> None:
        self.is_settled = False  # Whether it has a trace of a batch that was not an epoch's first.
        self._traces: deque[Trace] = deque(maxlen=_MOST_TRACES)
        self._epoch: int | None = None  # The epoch that they are from.
        self._was_profiled = False
        self._earned_s = 0.0

    def is_due(self, *, is_warm: bool) -> bool:
        """Whether to trace a request. `is_warm` says that its epoch has already yielded a batch."""
        if not self._traces:
            return True
        return is_warm and (not self.is_settled or self._earned_s >= self._traces[-1].cost_s)

    def add(self, report: Report, epoch: int | None, *, is_warm: bool) -> None:
        self._earned_s += _COST_SHARE * (report.load_s + report.collate_s + report.batch_transform_s)
        if (trace := report.trace) is None:
            return
        if not trace.timings:
            self._was_profiled = True
            return
        if epoch != self._epoch or not self.is_settled:  # The dataset may change between epochs.
            self._traces.clear()
        self._traces.append(trace)
        self._epoch, self.is_settled = epoch, is_warm
        self._earned_s -= trace.cost_s

    def report(self, plan: Sequence[Note]) -> list[Note]:
        """The notes on a job, with what was measured in place of what was only a forecast."""
        facts = [note for note in plan if not note.is_forecast]
        if self._traces:
            return [*facts, *self._measured()]
        if self._was_profiled:
            return [*facts, remark(_PROFILED)]
        return [*plan, remark(_FORECAST)] if len(facts) < len(plan) else facts

    def _measured(self) -> Iterator[Note]:
        parts: defaultdict[tuple[str, str, str], list[Timing]] = defaultdict(list)
        for trace in self._traces:
            for timing in trace.timings:
                parts[timing.outcome, timing.part, timing.place].append(timing)
        total_s = sum(timing.seconds for timings in parts.values() for timing in timings) or 1.0
        notes = sorted(
            (_note_on(each, total_s) for each in parts.values()), key=lambda note: -(note.share or 0)
        )
        native = sum(note.share or 0 for note in notes if note.outcome is Outcome.RAN_NATIVELY)
        count = len(self._traces)
        batches = f"{count} batch{'es' * (count > 1)}" if self.is_settled else "the first batch"
        yield remark(f"Measured on {batches} of epoch {self._epoch}, {native:.0%} of the time was native:")
        yield from notes[:_MOST_LINES]


def _note_on(timings: Sequence[Timing], total_s: float) -> Note:
    longest = max(timings, key=lambda timing: timing.seconds)
    outcome = Outcome[longest.outcome]
    if kernels := list(dict.fromkeys(kernel for timing in timings for kernel in timing.kernels)):
        detail = f"with the kernel{'s' * (len(kernels) > 1)} {', '.join(kernels)}"
    else:
        detail = longest.mostly_in and f"mostly in {longest.mostly_in}"
    share = sum(timing.seconds for timing in timings) / total_s
    subject = longest.part or _UNNAMED[outcome]
    return Note(outcome, subject, is_nested=True, place=longest.place, share=share, detail=detail)
