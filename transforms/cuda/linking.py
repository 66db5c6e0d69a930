"""Lays a command list's buffers out in memory, and flattens the list into plain numbers.

A worker does this, so that the trainer has little to unpickle and only two addresses to add in.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ..program import Array
from .commands import ALIGNMENT, OUTPUT, Buffer, CommandList

# What a word is counted from: nothing, for a plain number, or the start of one of two allocations.
NUMBER, SCRATCH, RESULT = range(3)

Place = tuple[int, int]  # One of those three, and an offset.
KernelName = tuple[str, str]  # Its module, and its own name.


@dataclass(frozen=True, eq=False)
class Linked:
    scratch_bytes: int
    result_bytes: int  # The batch, and after it the decoder's status.
    status_at: int  # In the result. If there is no status, this is its end.
    clears: list[tuple[int, int, int]]  # A place, and a length.
    writes: list[tuple[int, int, Array]]  # A place, and the bytes for it.
    launches: list[tuple[KernelName, int, int, int]]  # With its blocks, its threads and its first argument.
    bases: bytes  # With `words`, the arguments of all the launches, each as a place.
    words: list[int]


def link(commands: CommandList, output_bytes: int, status: Buffer | None) -> Linked:
    """`status` goes with the result, as the next batch overwrites the scratch memory before it is read."""
    *offsets, scratch_bytes = itertools.accumulate(map(_aligned, commands.sizes), initial=0)
    places: dict[Buffer, Place] = {Buffer(number): (SCRATCH, at) for number, at in enumerate(offsets)}
    places[OUTPUT] = RESULT, 0
    result_bytes = status_at = _aligned(output_bytes)
    if status is not None:
        places[status] = RESULT, status_at
        result_bytes += commands.sizes[status.number]

    launches: list[tuple[KernelName, int, int, int]] = []
    arguments: list[Place] = []
    for launch in commands.launches:
        kernel = launch.kernel
        launches.append(((kernel.module, kernel.name), launch.blocks, kernel.threads, len(arguments)))
        arguments += [
            places[one] if isinstance(one, Buffer) else (NUMBER, int(one)) for one in launch.arguments
        ]
    return Linked(
        scratch_bytes,
        result_bytes,
        status_at,
        [(*places[buffer], commands.sizes[buffer.number]) for buffer in commands.cleared],
        [(*places[write.buffer], write.data) for write in commands.writes],
        launches,
        bytes(base for base, _ in arguments),
        [word for _, word in arguments],
    )


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
