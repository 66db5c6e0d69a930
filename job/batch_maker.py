"""Turns a request into a batch: read the samples, collate them, transform the batch."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..protocol import messages as m
from ..protocol.memory import Allocate, aligned_empty
from ..protocol.messages import ARRAYS, END, VALUE, Report
from ..samplers.mix_epoch import in_epoch
from ..state.generators import global_generators, states_of
from ..transforms.core.deferred import Deferred
from ..transforms.decode import scaling
from . import frameworks, progress, registry
from .blame import StrayStopError, blame_on, culprit_of
from .error_policy import Attempt, ErrorPolicy
from .python_readers import reader_for
from .read_ahead import ReadAhead
from .reader import Output, Reader, RowSelection
from .scopes import DrawScope
from .seeding import derive, globals_seeded
from .spec import BatchRequest, Job, describe_indices
from .stopwatch import Stopwatch

# A result's kind and value: ARRAYS for `adopt_arrays`, a finished batch as VALUE, or a stream's END.
Fetched = tuple[str, Any]

_PLAIN_ATTEMPT = Attempt()
_UNTRACED = nullcontext()


@dataclass(frozen=True)
class LooseFields:
    """What follows the stacked images in a reader's batch of dicts: the other fields, not yet collated."""

    key: str  # Where the images belong.
    samples: list[dict[str, Any]]


def adopt_arrays(
    framework: str, arrays: Any, *, for_device: bool = False, allocate: Allocate = aligned_empty
) -> Any:
    """Convert a fused batch's NumPy arrays to the loader's array type, finishing any `Deferred` field.

    The batch is a list or a dict. A field that a GPU has yet to decode stays as it is. With `for_device`, so
    does a `Deferred`.
    """
    if isinstance(arrays, dict):
        fields = adopt_arrays(framework, arrays.values(), for_device=for_device, allocate=allocate)
        return dict(zip(arrays, fields, strict=True))
    adopt = frameworks.get(framework).adopt
    if not for_device:
        arrays = [part.finish(allocate) if isinstance(part, Deferred) else part for part in arrays]
    return [adopt(part) if isinstance(part, np.ndarray) else part for part in arrays]


class BatchMaker:
    """Makes one job's batches, on one thread. A job whose dataset is a stream needs its `stream` reader."""

    def __init__(self, job: Job, stream: Reader | None = None) -> None:
        self.report = Report()  # The timings and counts of the latest batch.
        self.read_ahead: ReadAhead | None = None
        self._stream = stream
        self._stopwatch = Stopwatch()
        self._use(job)

    def _use(self, job: Job) -> None:
        self._job = job
        self.reader = reader_for(job) if self._stream is None else self._stream
        self._stacks_natively = job.stacks_natively
        if job.gpu is not None and self._stacks_natively:
            self.reader.feed_gpu()
        self._compose_hooks = registry.compiler().hooks_for(job) if job.hooks_composes else nullcontext

    def fetch(
        self,
        request: BatchRequest,
        allocate: Allocate | None = None,
        *,
        defer: bool = False,
        attempt: Attempt = _PLAIN_ATTEMPT,
    ) -> Fetched:
        """Make the batch that `request` asks for.

        Memory from `allocate` goes to the trainer and is then reused, so users' code never sees it.
        With `defer`, a fused batch leaves its last step to `adopt_arrays`.
        """
        if self._job.origin:  # Users' code may have changed what the reader was compiled from.
            with in_epoch(request.mix_epoch):
                job = registry.compiler().up_to_date(self._job, request.indices)
            if job is not self._job:
                self.read_ahead = None  # Its reads are of the old dataset.
                self._use(job)
        scaling_token = scaling.is_wanted.set(self._job.scaled_decode)
        progress_token = progress.begin_sample.set(attempt.begin_sample)
        tracer = registry.compiler().tracer() if request.traced else None
        try:
            with in_epoch(request.mix_epoch), self._compose_hooks(), tracer or _UNTRACED:
                fetched = self._fetch(request, allocate, defer or self._job.defers, attempt)
            if tracer is not None:
                self.report = m.replace(self.report, trace=tracer.trace())
            return fetched
        except Exception as error:
            blame_on(error, describe_indices(self._job, request.indices))
            if isinstance(error, StopIteration):  # It would silently end the trainer's loop.
                raise StrayStopError.at(culprit_of(error)) from error
            raise
        finally:
            progress.begin_sample.reset(progress_token)
            scaling.is_wanted.reset(scaling_token)

    def _fetch(
        self, request: BatchRequest, allocate: Allocate | None, defer: bool, attempt: Attempt
    ) -> Fetched:
        job, stopwatch, policy = self._job, self._stopwatch, ErrorPolicy(self._job, request, attempt)
        if job.batch_transform is not None:  # Users' code gets a finished batch, in memory that it may keep.
            allocate, defer = None, False

        stopwatch.start()
        output = Output(allocate or aligned_empty, defer, None if request.on_cpu else job.gpu)
        read = partial(self._read, request.key, output)
        read_aside = partial(self._read, request.key, Output(defer=defer))
        loaded = policy.read(self.reader, read, read_aside)
        attempt.begin_sample(progress.NO_SAMPLE)
        storage_s, load_s = stopwatch.loading_lap()
        if job.stream and not loaded:
            self.report = Report()
            return END, None

        samples = len(loaded) if job.stream else policy.count
        kind, batch = self._collate(loaded, request, allocate)
        collate_s = stopwatch.lap()
        if job.batch_transform is not None:
            batch = self._transform(job.batch_transform, batch, request)

        report = Report(
            samples,
            storage_s,
            load_s,
            collate_s,
            batch_transform_s=0.0 if job.batch_transform is None else stopwatch.lap(),
            bad_samples=tuple(policy.bad_samples),
            missing=policy.missing,
        )
        self.report = self.reader.reported(report, loaded if self._stacks_natively else ())
        if job.gpu is not None:
            self.report = _with_gpu_figures(job, self.report)
        return kind, batch

    def _read(self, key: int, output: Output, indices: Any, positions: Sequence[int]) -> Any:
        """Read the samples or, if the reader stacks them itself, the arrays of the whole batch."""
        selection = RowSelection.whole(indices, key, positions)
        if self.read_ahead is not None:
            selection = self.read_ahead.take(selection)
        if self._stacks_natively:
            return self.reader.batch(selection, output)
        return self.reader.samples(selection)

    def _collate(self, loaded: Any, request: BatchRequest, allocate: Allocate | None) -> Fetched:
        job = self._job
        if self._stacks_natively:
            if isinstance(loaded, list) and isinstance(loaded[-1], LooseFields):
                loaded = self._as_dict(loaded[0], loaded[-1], request, allocate)
            elif names := self.reader.field_names:
                loaded = dict(zip(names, loaded, strict=True))
            if job.batch_transform is None:
                return ARRAYS, loaded
            return VALUE, adopt_arrays(job.framework, loaded)
        samples = loaded if job.batched else loaded[0]
        if job.collate_fn is not None:
            with DrawScope(job.draw_key(derive(request.key, "collate")), request.position):
                return VALUE, job.collate_fn(samples)
        framework = frameworks.get(job.framework)
        return VALUE, framework.collate(samples, allocate) if job.batched else framework.convert(samples)

    def _as_dict(
        self, images: Any, loose: LooseFields, request: BatchRequest, allocate: Allocate | None
    ) -> dict[str, Any]:
        collate, batch = frameworks.get(self._job.framework).collate, {}
        for key in loose.samples[0]:
            try:
                values = [sample[key] for sample in loose.samples]
                # Texts stay a list wherever their nulls fall. Torch's collation judges by the first value
                # alone, and Gluon's takes no text.
                if key == loose.key:
                    batch[key] = images
                elif isinstance(next((value for value in values if value is not None), ""), str | bytes):
                    batch[key] = values
                else:
                    batch[key] = collate(values, allocate)
            except Exception as error:
                samples = describe_indices(self._job, request.indices)
                blame_on(error, f"{samples}, whose field {key!r} needs a collate function of your own")
                raise
        return batch

    def _transform(self, transform: Callable[[Any], Any], batch: Any, request: BatchRequest) -> Any:
        job, key, position = self._job, request.key, request.position
        # The transform may run in a GPU's process instead, so it must not move a stateful worker's draws.
        has_own_seed = job.as_torch and not job.stream
        seeded = globals_seeded(derive(key, "task", position)) if has_own_seed else nullcontext()
        by_position = getattr(self._stream, "by_position", job.draws_by_position)
        with seeded, DrawScope(derive(key, "batch") if by_position else None, position):
            return transform(batch)


def _with_gpu_figures(job: Job, report: Report) -> Report:
    skipped = len(report.bad_samples) if job.on_error == "skip" else 0
    report = m.replace(report, cpu_decoded=max(report.samples - skipped - report.gpu_decoded, 0))
    # The GPU stage's batch_transform goes on from this worker's generators. A stateful worker sends none:
    # its own next batch goes on from them, and would repeat the transform's draws.
    if job.gpu is not None and job.gpu.transforms and not job.has_stateful_workers:
        return m.replace(report, generators=json.dumps(states_of(global_generators())).encode())
    return report
