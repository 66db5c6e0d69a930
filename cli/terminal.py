"""What commands share at the terminal: a console to print on, a progress bar, and a clean stop on SIGTERM."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """A console that takes no text for markup, as some text comes from users or peers."""
    return Console(stderr=stderr, soft_wrap=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar(title: str, total: int, output: Console) -> Iterator[Callable[[int], None]]:
    """Show a bar, and give the function that advances it."""
    remaining = progress.TimeRemainingColumn(elapsed_when_finished=True)
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), remaining
    with progress.Progress(title, *columns, console=output, refresh_per_second=4) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that unfinished and temporary files are removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
