from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

import typer
import zmq
from rich.table import Table

from ..protocol import messages as m
from ..protocol.addresses import DEFAULT_ADDRESS, Address
from ..protocol.connection import Connection
from ..protocol.errors import ServiceError
from ..protocol.keys import find_key_to_dial
from .options import KeyFileOption
from .terminal import console, plain


def status(
    address: Annotated[str, typer.Argument(envvar="FEEDLINE_ADDRESS")] = DEFAULT_ADDRESS,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    key_file: KeyFileOption = None,
) -> None:
    """Show a service's pools and trainers."""
    endpoint, key = str(Address.parse(address)), find_key_to_dial(key_file)
    with zmq.Context() as context, closing(Connection(context, endpoint, key)) as connection:
        answer = connection.ask(m.StatusRequest())
    if not isinstance(answer, m.Status):
        raise ServiceError(f"{endpoint} is not a Feedline dispatcher")
    if as_json:
        print(json.dumps({"address": endpoint, **dataclasses.asdict(answer)}, indent=2))
        return
    screen = console()
    screen.print(f"Feedline at {endpoint}")
    screen.print(_table("pool", answer.pools) or "No pools: add one with `feedline worker ADDRESS`.")
    screen.print(_table("trainer", answer.trainers) or "No trainers.")


def _table(kind: str, rows: Sequence[m.PoolStatus | m.TrainerStatus]) -> Table | None:
    if not rows:
        return None
    table = Table(kind)
    for field in dataclasses.fields(rows[0])[1:]:
        table.add_column(field.name, justify="right")
    for row in map(dataclasses.astuple, rows):
        table.add_row(*(plain(cell) if isinstance(cell, str) else f"{cell:,}" for cell in row))
    return table
