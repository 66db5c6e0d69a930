from __future__ import annotations

import logging
import sys

import typer

from . import bench, doctor, preview, service, status
from .terminal import plain

app = typer.Typer(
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
    doctor.doctor,
    bench.bench,
    preview.preview,
):
    app.command()(command)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("feedline").setLevel(logging.INFO)
    try:
        app(prog_name="feedline")
    except (OSError, ValueError) as error:
        sys.exit("feedline: " + "\n".join(map(plain, str(error).splitlines())))
