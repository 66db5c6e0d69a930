"""Compiles a job: its dataset becomes a reader that gives the same batches sooner.

These are the functions that the service calls, by way of its registry.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..compat.compose_hooks.hooks import ComposeHooks
from ..compat.huggingface_tables import recognise_table
from ..compat.opencv.hooks import OpenCvHooks
from ..job import frameworks
from ..job.options import Wording
from ..job.reader import Reader
from ..job.report import Note, Outcome, as_written
from ..job.spec import Job
from ..transforms.backends.choice import is_native
from ..transforms.backends.cuda.planning import why_no_decoder, why_no_kernels
from ..transforms.core.drawn import undrawn
from .copies import CopiedLists
from .datasets import recognise
from .explain.composes import compose_notes, fuses_a_step
from .explain.definitions import as_written_by
from .explain.scaled_decode import scaling_notes
from .explain.search import search
from .explain.tracer import Tracer
from .readers.cache import cached
from .readers.fused import FusedDataset
from .readers.members import ImageFiles, ImageReader
from .watch import Watch

log = logging.getLogger("feedline")

_checked: set[tuple[type, int]] = set()  # The class and id of each dataset that `warn_if_unfused` has seen.
_warned: set[type] = set()


@dataclass(frozen=True)
class Origin:
    """What a fused dataset was made from. It pickles as None, as nothing can change it in another process."""

    dataset: Any
    cache: str | None
    watch: Watch
    copies: CopiedLists

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def compile_job(job: Job) -> tuple[Job, list[Note]]:
    """The job with its dataset fused and cached where it can be, and notes on what was and was not."""
    compiled, notes = _fused(job)
    if compiled.cache is None:
        return compiled, notes
    dataset, cache_notes = cached(compiled.dataset, compiled.cache, compiled.cache_bytes)
    return replace(compiled, dataset=dataset, cache=None), notes + cache_notes


def _fused(job: Job) -> tuple[Job, list[Note]]:
    if not job.fuse:
        return job, [as_written("everything", "fuse=False")]
    if job.stream:
        return replace(job, hooks_composes=True), [
            as_written_by(job.dataset, "the dataset", "it is a stream (IterableDataset)")
        ]
    job = replace(job, fuse=False, hooks_composes=True, amends_collation=_is_collation_amended(job))
    if table := recognise_table(job):
        return table
    found = recognise(job.dataset, collated=job.collates_as_usual, by_position=job.draws_by_position)
    notes = list(found.notes)
    if job.amends_collation:
        notes.append(as_written("collation", "torch's default_collate_fn_map has been changed"))
    if found.dataset is None:
        return job, notes
    origin = Origin(job.dataset, job.cache, found.watch, found.copies)
    return replace(job, dataset=found.dataset, origin=origin), notes


def _is_collation_amended(job: Job) -> bool:
    is_default = job.batched and job.collate_fn is None and job.framework == "torch"
    return is_default and frameworks.get(job.framework).is_collation_amended()


def follow_changes(job: Job) -> None:
    """Start following a job that was just compiled for the trainer, where every change must be obeyed."""
    if job.origin is not None:
        job.origin.copies.follow()


def up_to_date(job: Job, indices: Any) -> Job:
    """The fused job itself, or a new one if users' code has changed what the samples at `indices` are."""
    origin: Origin = job.origin
    is_stale, in_trainer = origin.watch.changed(), origin.copies.are_followed
    if in_trainer and not is_stale:
        is_stale = job.amends_collation != _is_collation_amended(job) or origin.copies.changed(
            job.dataset.route, indices if job.batched else [indices]
        )
    if not is_stale:
        return job
    job, _ = compile_job(replace(job, dataset=origin.dataset, cache=origin.cache, fuse=True, origin=None))
    if in_trainer:
        follow_changes(job)
    return job


def hooks_for(job: Job) -> Callable[[], AbstractContextManager[None]]:
    """The context to enter around each batch, so that a Compose is compiled wherever users' code calls it."""
    is_plain = job.is_plain_data and job.batched and job.collate_fn is None and job.batch_transform is None
    if job.stacks_natively or is_plain:
        return nullcontext
    return partial(_entered, ComposeHooks(exact=not job.draws_by_position), OpenCvHooks())


def _entered(*hooks: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[Any]:
    with ExitStack() as stack:
        for each in hooks:
            stack.enter_context(each())
        return stack.pop_all()


def explain(job: Job) -> list[Note]:
    """The whole report on a job as the user wrote it."""
    job, notes = compile_job(job)
    notes = [note._replace(is_forecast=note.outcome is Outcome.FUSED_PER_IMAGE) for note in notes]
    notes += [*(note._replace(is_forecast=True) for note in compose_notes(job)), *scaling_notes(job)]
    if job.stacks_natively:
        notes.append(Note(Outcome.FUSED, "collation, as each batch is written in one piece"))
    elif isinstance(job.dataset, Reader) and job.collate_fn is not None:
        name = getattr(job.collate_fn, "__name__", type(job.collate_fn).__name__)
        notes.append(as_written_by(job.collate_fn, f"the collate function {name}", "it is not the default"))
    return notes


def tracer() -> Tracer:
    """A context that finds where the time of one batch goes."""
    return Tracer()


def explain_gpu(job: Job) -> list[Note]:
    """Notes on which of a job's work a GPU stage does, and why the rest is left to CPU workers."""
    job, _ = compile_job(job)
    if reason := _why_on_cpu(job):
        notes = [Note(Outcome.ON_CPU, "decoding and every step", reason)]
    else:
        steps = undrawn(job.dataset.members[0].pipeline.plan.steps)
        on_gpu = ", ".join(["decoding", *(type(step).__name__ for step in steps)])
        on_cpu = "any image that is not a baseline JPEG, or that meets a step with no kernel"
        notes = [Note(Outcome.ON_GPU, on_gpu), Note(Outcome.ON_CPU, on_cpu)]
    if job.batch_transform is not None:
        notes.append(Note(Outcome.ON_GPU, "batch_transform"))
    return notes


def _why_on_cpu(job: Job) -> str | None:
    members = job.dataset.members if isinstance(job.dataset, FusedDataset) else ()
    first = members[0] if members else None
    if not isinstance(first, ImageReader) or not isinstance(first.images, ImageFiles):
        return "the dataset is not recognised as image files"
    if not job.dataset.has_one_plan:
        return "the parts of the dataset do not all read image files with the same steps"
    if reason := why_no_kernels(first.plan_for(None), None, first.images.channels):
        return reason
    if not job.stacks_natively:
        return "the samples go through code that runs as written before they are a batch"
    return why_no_decoder()


def gains_from_gpu(job: Job) -> bool:
    return _why_on_cpu(compile_job(job)[0]) is None


def warn_if_unfused(job: Job, worded: Wording) -> None:
    """Log a warning, once for each class of dataset, if a job has image transforms and none is fused."""
    kind = type(job.dataset)
    if not job.fuse or kind in _warned or (kind, id(job.dataset)) in _checked:
        return
    _checked.add((kind, id(job.dataset)))
    # A missing native back end has a warning of its own.
    if not is_native() or not search(job.dataset).transforms_images:
        return
    if not fuses_a_step(compile_job(job)[0]):
        _warned.add(kind)
        warning = (
            "Feedline fuses no step of the image pipeline in %s, so it is no faster than as written. "
            "loader.explain() says why. fuse=False silences this."
        )
        log.warning(worded(warning), kind.__name__)


def warn_if_never_scaled(job: Job, worded: Wording) -> None:
    notes = scaling_notes(compile_job(job)[0])
    if not any(note.outcome is Outcome.SCALED for note in notes):
        reasons = "; ".join(note.clause for note in notes)
        warnings.warn(
            worded(f"scaled_decode=True changes nothing for {reasons}"), RuntimeWarning, stacklevel=1
        )
