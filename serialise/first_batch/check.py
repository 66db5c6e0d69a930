"""Decides when a first batch is checked, and what the check concludes.

The fork is asked only once the worker's batch has come, so users' code is never on a sample twice at once.
"""

from __future__ import annotations

import os
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ...job.batch_maker import adopt_arrays
from ...job.failures import one_line
from ...job.spec import BatchRequest, Job, describe_indices
from ...protocol import messages as m
from ...samplers.mix_epoch import index_text
from ...system.launch import start_method
from ..pack import PackedJob
from .fields import Difference, differences, fields_of
from .fork import Question, TrainerFork

SWITCH = "FEEDLINE_CHECK_FIRST_BATCH"
_ON_GPU = "a fork cannot use the GPU that makes it"
_MAX_SHARED_BYTES = 1 << 28
_FUSED_SAMPLES = 4  # These few are enough to compare where none of users' code runs.
_REPEATS = 3
_LAST_REPEAT_AFTER_S = 1.1  # A clock that counts seconds has ticked by then.


@dataclass
class CheckRecord:
    """What a loader remembers of its checks."""

    digest: str = ""  # The digest of the last job that needs no more checking.
    has_failed: bool = False  # Whether a fork has failed, as it would in each later epoch.
    outcome: str = ""
    why_fresh: str = ""  # As in `StartMethod.reason`.

    def pass_over(self, obstacle: str) -> None:
        """Skip the check for this epoch only."""
        self.outcome = _not_checked(obstacle)

    def give_up(self, obstacle: str) -> None:
        self.has_failed, self.outcome = True, _not_checked(obstacle)

    def describe(self) -> str:
        if obstacle := obstacle_to_checking():
            return _not_checked(obstacle)
        return self.outcome or "The first batch will be checked against a fork of the trainer."


def _not_checked(obstacle: str) -> str:
    return f"The first batch is not checked against a fork of the trainer, because {one_line(obstacle)}."


def obstacle_to_checking() -> str | None:
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0"
    if sys.platform != "linux":
        return "this system cannot fork safely"
    return None


def prepare_check(
    record: CheckRecord, job: Job, written: Job, packed: PackedJob, workers: int, *, private: bool
) -> FirstBatchCheck | None:
    """Fork for a check, if one is due. Call it right after packing `job`, the compiled form of `written`."""
    if record.has_failed or record.digest == packed.digest or obstacle_to_checking():
        return None
    if job.gpu is not None:
        obstacle = _ON_GPU
    elif packed.has_proxies:
        obstacle = "the dataset holds a Manager's object, which a second try might change"
    elif sum(map(len, packed.shared)) > _MAX_SHARED_BYTES:
        obstacle = f"the dataset holds over {_MAX_SHARED_BYTES:,} bytes of shared memory, which it would copy"
    else:
        try:
            return FirstBatchCheck(record, job, written, packed, workers, private=private)
        except OSError as error:
            obstacle = f"the trainer could not fork ({error})"
    record.outcome = _not_checked(obstacle)
    return None


class WorkerBatch(Protocol):
    """What the check needs of the batch that a worker sent."""

    kind: str
    report: m.Report
    as_made: Callable[[], Any] | None


class FirstBatchCheck:
    """One epoch's check. It holds a fork of the trainer, and compares that fork's batch with a worker's."""

    def __init__(
        self, record: CheckRecord, job: Job, written: Job, packed: PackedJob, workers: int, *, private: bool
    ) -> None:
        self._record = record
        self._job = job
        self._digest = packed.digest
        self._workers = workers
        self._private = private
        self._shared = packed.shared
        self._shared_checksums = self._checksums()
        # With its cache, the fork would set one up on the trainer's machine.
        forks_job = job if written.cache is None else replace(written, cache=None)
        self._fork = TrainerFork(forks_job, written.dataset, packed.shared, same_machine=private)
        self.close = self._fork.close

    def run(self, request: BatchRequest, worker_id: int | None, arrival: WorkerBatch) -> RuntimeError | None:
        """The error to raise, if the worker's batch is not the fork's. `request` is as the worker had it."""
        try:
            return self._compare(request, worker_id, arrival)
        except Exception as error:  # From the objects in a batch, which may be anything.
            self._conclude(_not_checked(f"it could not be taken apart ({error!r})"))
            return None
        finally:
            self.close()

    def _compare(
        self, request: BatchRequest, worker_id: int | None, arrival: WorkerBatch
    ) -> RuntimeError | None:
        job, report = self._job, arrival.report
        if arrival.kind not in (m.ARRAYS, m.VALUE) or report.bad_samples:
            self._record.outcome = _not_checked("a sample in it failed")
            return None
        if report.gpu_decoded or report.cpu_decoded:  # Only a GPU pool counts these.
            return self._conclude(_not_checked(_ON_GPU))
        assert arrival.as_made is not None
        batch, samples = arrival.as_made(), report.samples if job.batched else None
        if arrival.kind == m.ARRAYS:
            batch = adopt_arrays(job.framework, batch)
            is_divisible = not job.runs_user_code and not job.stream and isinstance(batch, list)
            if is_divisible and request._replace(spares=None, resume=None).holds_only_integers():
                request = request._replace(indices=request.indices[:_FUSED_SAMPLES])
                batch, samples = [part[:_FUSED_SAMPLES] for part in batch], len(request.indices)
        worker_s = report.storage_s + report.load_s + report.collate_s + report.batch_transform_s
        begin = m.Begin(worker_id or 0, self._workers, request.base_seed, local=True, gpu=None)
        question = Question(self._fork.encode(request), begin, samples, worker_s, None)
        answer = self._fork.ask(question)
        if answer.fields is None:
            self._record.give_up(answer.obstacle)
            return None
        found = differences(fields_of(batch, samples), answer.fields, samples)
        if not found:
            return self._conclude(
                "The first batch was checked against a fork of the trainer, and is the same."
            )
        digests = {path: field.digest() for path, field in answer.fields.items()}
        return self._judge(found, question._replace(digests=digests), request, worker_id)

    def _judge(
        self, found: list[Difference], question: Question, request: BatchRequest, worker_id: int | None
    ) -> RuntimeError | None:
        """Repeat the fork's batch. A difference is an error only in a field that never varies there."""
        begin, last_at = question.begin, time.monotonic() + _LAST_REPEAT_AFTER_S
        for turn in range(1, _REPEATS + 1):
            if turn == _REPEATS:
                time.sleep(max(last_at - time.monotonic(), 0))
            if self._checksums() != self._shared_checksums:
                return self._conclude(_not_checked("the dataset's shared memory changed while it was made"))
            if worker_id is None:  # Any worker of any pool may have made it.
                begin = m.replace(
                    begin, worker=turn % (self._workers + 1), workers=self._workers + turn % 2 + 1
                )
            repeat = self._fork.ask(question._replace(begin=begin))
            if repeat.obstacle:
                return self._conclude(_not_checked(repeat.obstacle))
            found = [
                one for one in found if not any(one.group[: len(each)] == each for each in repeat.unsteady)
            ]
            if not found:
                return self._conclude(
                    "The first batch was checked against a fork of the trainer, but for the parts of it that "
                    "differ each time it is made."
                )
        self._record.outcome = "The first batch was checked against a fork of the trainer, and differs."
        return self._error(request.indices, found[0])

    def _conclude(self, outcome: str) -> RuntimeError | None:
        self._record.digest, self._record.outcome = self._digest, outcome
        return None

    def _checksums(self) -> list[int]:
        return [zlib.crc32(memory.data) for memory in self._shared]

    def _error(self, indices: Any, difference: Difference) -> RuntimeError:
        job = self._job
        culprit = describe_indices(job, indices)
        if job.stream:
            item = "" if difference.sample is None else f"item {difference.sample} of "
            culprit = f"{item}the stream's first batch"
        elif job.batched and difference.sample is not None and isinstance(indices, list | tuple):
            culprit = f"sample {index_text(indices[difference.sample])}"
        forks = ""
        if self._private:
            unset = "" if start_method() == "fork" else " and unset FEEDLINE_START_METHOD"
            forks = f'For forks, which have all of it, pass multiprocessing_context="fork"{unset}. '
        return RuntimeError(
            f"the workers make {culprit} differently from the trainer: batch{''.join(difference.path)} is "
            f"{difference.found} there, and {difference.expected} here. The workers are fresh processes, "
            f"{self._record.why_fresh}. They get the dataset by pickle and none of the trainer's other "
            f"state. {forks}The usual causes are an environment variable; a setting or patch in an installed "
            "library; a functools.cache; the order of a set, or hash(); an attribute that pickling drops; "
            "and other files or library versions on the workers' machine. Keep the value in the dataset, or "
            f"set it in worker_init_fn. If the difference is intended, set {SWITCH}=0"
        )
