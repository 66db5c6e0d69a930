"""Where a job's built-in steps take their draws from."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..transforms.randomness import Draws, current_draws, sample_scope
from .spec import Job


def scope_of(job: Job, key: int, position: int) -> AbstractContextManager[Any]:
    # Under torch's loader, Feedline's steps follow the global generators.
    return nullcontext() if job.match_torch else sample_scope(key, position)


def draws_of(job: Job) -> Draws:
    """The open scope's. Moving them on to the next sample costs a tenth of opening another."""
    return Draws(None, ()) if job.match_torch else current_draws()
