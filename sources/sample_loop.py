"""The loop in which a reader loads samples one at a time, because that may run users' code or draw."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..job import progress
from ..job.blame import blame
from ..job.reader import RowSelection
from ..job.scopes import DrawScope
from .storage.byte_source import ByteSource

_Loaded = TypeVar("_Loaded")


def load_each(
    selection: RowSelection, load: Callable[[int], _Loaded], source: ByteSource | None = None
) -> list[_Loaded]:
    """Call `load` with 0, 1 and so on, each time with that sample's draws. Errors name the sample."""
    loaded, begin_sample = [], progress.begin_sample.get()
    for at, position in enumerate(selection.positions):
        begin_sample(position)
        try:
            with DrawScope(selection.key, position):
                loaded.append(load(at))
        except Exception as error:
            name = None if source is None else source.name(int(selection.rows[at]))
            blame(error, selection.index(at), name)
            raise
    return loaded
