"""Finds the durations of many audio files from their headers, and keeps them in the index store."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...system.faults import is_samples_fault
from ..storage.base import FileInfo, Storage
from ..storage.byte_source import digest
from ..storage.index_store import Arrays, cached_scan
from ..storage.redaction import redacted
from .decoding import audio_duration, duration_in_head

_PURPOSE = "audio durations", 1  # The number is the version of what is stored.
_FILES_PER_ENTRY = 4096  # A file that changes costs a new scan of only so many.
_FILES_AT_ONCE = 32
_HEAD_BYTES = 1 << 16


def durations_of(storage: Storage, files: Sequence[str]) -> NDArray[np.float64]:
    """Each file's length in seconds. A bad file gets 0, so that the loader's `on_error` decides about it."""
    seconds = np.empty(len(files))
    for start in range(0, len(files), _FILES_PER_ENTRY):
        names = files[start : start + _FILES_PER_ENTRY]
        infos = storage.look_up(names)
        has_versions = all(info is None or info.version for info in infos)
        version = FileInfo(len(names), digest(names, infos).hex() if has_versions else "")
        purpose, scan = (
            (*_PURPOSE, storage.identity, len(names), names[-1]),
            partial(_scan, storage, names, infos),
        )
        seconds[start : start + len(names)] = cached_scan(purpose, names[0], version, scan)["seconds"]
    if len(bad := np.flatnonzero(seconds == 0)):
        warnings.warn(
            f"{len(bad)} of the audio files cannot be read, and have a duration of 0. The first is "
            f"{redacted(files[bad[0]])}",
            stacklevel=4,
        )
    return seconds


def _scan(storage: Storage, names: Sequence[str], infos: Sequence[FileInfo | None]) -> Arrays:
    seconds = np.zeros(len(names))
    sizes = {at: info.size for at, info in enumerate(infos) if info}
    large = [at for at, size in sizes.items() if size > _HEAD_BYTES]
    if large and _takes_ranges(storage, names[large[0]]):
        for some in _in_groups(large):
            heads = storage.read_ranges([(names[at], 0, _HEAD_BYTES) for at in some])
            for at, read in zip(some, heads, strict=True):
                seconds[at] = _or_zero(partial(duration_in_head, size=sizes[at]), read)
    for some in _in_groups([at for at in sizes if not seconds[at]]):
        seconds[some] = [
            _or_zero(audio_duration, read) for read in storage.read_files([names[at] for at in some])
        ]
    return {"seconds": seconds}


def _in_groups(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + _FILES_AT_ONCE] for start in range(0, len(rows), _FILES_AT_ONCE)]


def _takes_ranges(storage: Storage, name: str) -> bool:
    try:
        storage.require_ranges(name)
    except (OSError, ValueError):  # Any other trouble is met again when the whole file is read.
        return False
    return True


def _or_zero(measure: Callable[[bytes], float | None], read: Callable[[], bytes]) -> float:
    try:
        return measure(read()) or 0.0
    except (OSError, ValueError) as error:
        if not is_samples_fault(error):
            raise
        return 0.0
