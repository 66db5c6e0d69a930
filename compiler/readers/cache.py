"""`cache=`: puts a machine's cache between a recognised dataset and its storage."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...job.reader import Reader
from ...job.report import Note, Outcome
from ...sources.storage.byte_source import ByteSource, Read, Rows, digest
from ...transforms.backends.choice import describe_backend
from ...transforms.core.plan import Plan
from ...transforms.core.randomness import Draws
from ...transforms.decode.inputs import Decoder, Inputs
from ...transforms.decode.pillow_decode import damage_is_allowed
from .cache_store import LAYOUT_VERSION, CacheStore, Entry
from .members import ImageReader

_NAMES_COMPARED = 16
_DECODE_ONLY = Plan(())


class _Hits(threading.local):
    count = 0


class Cache:
    """A handle on one dataset's cache. Each process opens it at first use, so that a template can fork."""

    def __init__(self, name: str, rows: int, size: int | None) -> None:
        self.name = name
        self.may_decode = True
        self._hits = _Hits()
        self.rows = rows
        self._size = size
        self._opened: tuple[int, CacheStore] | None = None
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.name, self.rows, self._size)

    def add_hits(self, count: int) -> None:
        self._hits.count += count

    def take_hits(self) -> int:
        """The number of hits on this thread since it last asked."""
        count, self._hits.count = self._hits.count, 0
        return count

    @property
    def store(self) -> CacheStore:
        with self._opening:
            if self._opened is None or self._opened[0] != os.getpid():
                self._opened = os.getpid(), CacheStore(self.name, self.rows, self._size)
            return self._opened[1]


@dataclass(frozen=True, eq=False)
class CachedSource(ByteSource):
    """A source of bytes behind a cache. With a `decoder`, reads give pixels whenever the cache holds them."""

    source: ByteSource
    cache: Cache
    first_row: int  # Where its rows start among all the images that share the cache.
    decoder: Decoder | None
    channels: int

    def __len__(self) -> int:
        return len(self.source)

    def place(self, row: int) -> str:
        return self.source.place(row)

    @property
    def is_remote(self) -> bool:
        return self.source.is_remote

    def stamps(self, rows: Rows) -> list[bytes | None]:
        return self.source.stamps(rows)

    def read(self, rows: Rows) -> Sequence[Read]:
        store, decodes = self.cache.store, self.decoder is not None and self.cache.may_decode
        # A key covers all that decides the pixels. It is taken first, so a change before the read is safe.
        form = (
            digest(self.decoder, self.channels, damage_is_allowed(), describe_backend()) if decodes else b""
        )
        mask = int.from_bytes(form, "little")
        keys = [stamp and _masked(stamp, mask) for stamp in self.source.stamps(rows)]
        wanted = list(zip(rows.tolist(), keys, strict=True))
        held = [store.get(self.first_row + row, key) if key else None for row, key in wanted]
        notes = {
            row: entry.note for (row, _), entry in zip(wanted, held, strict=True) if entry and entry.note
        }
        self.source.restore_metadata(notes)
        absent = [at for at, entry in enumerate(held) if entry is None]
        self.cache.add_hits(len(held) - len(absent))
        reads: list[Any] = [entry and functools.partial(self._image_in, entry) for entry in held]
        for at, read in zip(absent, self.source.read(rows[absent]) if absent else (), strict=True):
            reads[at] = functools.partial(self._admit, store, *wanted[at], read, decodes)
        return reads

    def _image_in(self, entry: Entry) -> Any:
        data, _, height, width = entry
        return np.ndarray((height, width, self.channels), np.uint8, data) if height else data

    def _admit(self, store: CacheStore, row: int, key: bytes | None, read: Read, decodes: bool) -> Any:
        cache_row = self.first_row + row
        if key is not None and (held := store.get(cache_row, key)):
            return self._image_in(held)
        data = read()
        if key is None or not store.has_room_for(cache_row):
            return data
        entry = Entry(data, self.source.metadata_of(row))
        if decodes and (pixels := self._decoded(data)) is not None:
            entry = Entry(pixels.data.cast("B"), entry.note, *pixels.shape[:2])
        store.put(cache_row, key, entry)
        # Return the cache's copy, so that a batch's whole images are not all in memory twice.
        return self._image_in(store.get(cache_row, key) or entry)

    def _decoded(self, data: bytes | memoryview) -> Any:
        assert self.decoder is not None
        try:
            [pixels] = _DECODE_ONLY.run(Inputs([data], self.channels, self.decoder), Draws(0, (0,)))
        except Exception:  # The damage may lie outside the crop. If not, the usual path names the file.
            return None
        return np.ascontiguousarray(pixels)


def _masked(stamp: bytes, mask: int) -> bytes:
    return (int.from_bytes(stamp, "little") ^ mask).to_bytes(len(stamp), "little")


def cached(dataset: Any, kind: str, size: int | None) -> tuple[Any, list[Note]]:
    """The compiled `dataset` with a cache of that kind, and notes on what is and is not cached."""
    if not os.path.isdir("/proc/self/fd") or not hasattr(os, "memfd_create"):
        return dataset, [Note(Outcome.NOT_CACHED, "anything", "the cache needs Linux")]
    if not isinstance(dataset, Reader):
        return dataset, [
            Note(Outcome.NOT_CACHED, "the dataset", "it runs as written. loader.explain() says why")
        ]
    if not dataset.sources:
        return dataset, [Note(Outcome.NOT_CACHED, "the dataset", "it is in memory, or reads its own files")]
    cache = Cache("", 0, size)
    room = "a quarter of each machine's memory" if size is None else f"{size:,} bytes a machine"
    has_images = any(isinstance(one, ImageReader) for one in getattr(dataset, "members", ()))
    held = f"{kind} images" if has_images else "encoded samples"
    notes, marks = [Note(Outcome.CACHED, f"{held}, in at most {room}")], []

    def wrap(source: ByteSource, decoding: tuple[Decoder, int] | None) -> CachedSource:
        if kind == "decoded" and decoding is None and has_images:
            subject = "images that reach your code as Pillow's, with their `info`"
            notes.append(Note(Outcome.CACHED_AS_ENCODED, subject))
        decoder, channels = decoding if decoding and kind == "decoded" else (None, 0)
        rows = range(0, len(source), len(source) // _NAMES_COMPARED + 1)
        # Two decoders would each replace the other's pixels.
        marks.append((len(source), list(map(source.place, rows)), decoder))
        cache.rows += len(source)
        return CachedSource(source, cache, cache.rows - len(source), decoder, channels)

    dataset = dataset.with_sources(wrap)
    # The ranks of a run get one name. Datasets that are wrongly taken for one only share the room.
    cache.name = digest(LAYOUT_VERSION, kind, size, marks).hex()
    return dataset, list(dict.fromkeys(notes))
