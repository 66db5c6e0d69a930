"""Options that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from ..job.devices.names import DEFAULT_MEMORY, MEMORY_VARIABLE

KeyFileOption = Annotated[
    Path | None,
    typer.Option(
        help="The service's key. Default: FEEDLINE_KEY, FEEDLINE_KEY_FILE, then the config folder.",
        show_default=False,
    ),
]
AdvertiseOption = Annotated[
    str | None, typer.Option(metavar="HOST", help="The name by which trainers reach this machine's pool.")
]
DeviceOption = Annotated[
    str,
    typer.Option(help="cpu, cuda:N, or auto for cuda:0 if it works. The pool serves only jobs that match."),
]
GpuMemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help=f"The GPU memory that each job may take. Default: {MEMORY_VARIABLE}, or {DEFAULT_MEMORY}.",
        show_default=False,
    ),
]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
