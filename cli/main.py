from __future__ import annotations

import logging
import sys

import typer

from . import bench, doctor, pack, preview, run, service, status, top
from .options import Commands
from .terminal import plain

app = typer.Typer(
    cls=Commands,
    help="Feedline: a streaming data-loading service for model training.",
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
):
    app.command()(command)
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("feedline").setLevel(logging.INFO)
    try:
        app(prog_name="feedline")
    except (OSError, ValueError) as error:
        sys.exit("feedline: " + "\n".join(map(plain, str(error).splitlines())))
