"""The entry point of the `feedline` command, which gathers its subcommands."""

from __future__ import annotations

import logging
import sys
from typing import Annotated

import typer

from ..server.monitoring.text import printable
from . import bench, doctor, pack, preview, run, service, status, tokenize, top
from .options import Commands

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, the key among them.
)
for command in (
    service.serve,
    service.worker,
    service.keygen,
    status.status,
    top.top,
    doctor.doctor,
    bench.bench,
    preview.preview,
    pack.pack,
    tokenize.tokenize,
):
    app.command()(command)
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)


def _show_version(asked: bool) -> None:
    if asked:
        from .. import __version__

        print(f"feedline {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Feedline: a data-loading service for training on images, tables, tokens, video and speech."""


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("feedline").setLevel(logging.INFO)
    try:
        app(prog_name="feedline")
    except (OSError, ValueError) as error:
        sys.exit("feedline: " + "\n".join(map(printable, str(error).splitlines())))
