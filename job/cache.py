"""`cache=`: puts a machine's cache between a recognised dataset and its storage."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..sources.encoded import EncodedImages, Read, Rows, digest
from ..transforms.backend import describe_backend
from ..transforms.inputs import Decoder, Inputs, TorchvisionDecoder
from ..transforms.pillow_decode import damage_is_allowed
from ..transforms.plan import Plan
from ..transforms.randomness import Draws
from .cache_store import CacheStore
from .fused import FusedDataset
from .members import ImageFiles, ImageMember, Member
from .pipeline import as_pillow_image

_NAMES_COMPARED = 16
_DECODE_ONLY = Plan(())


class _Hits(threading.local):
    count = 0


class Cache:
    """One dataset's. It is opened by the process that first uses it, so that a template can still fork."""

    def __init__(self, name: str, rows: int, size: int | None) -> None:
        self.name = name
        self.may_decode = True
        self._hits = _Hits()
        self._rows = rows
        self._size = size
        self._opened: tuple[int, CacheStore] | None = None
        self._opening = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.name, self._rows, self._size)

    def add_hits(self, count: int) -> None:
        self._hits.count += count

    def take_hits(self) -> int:
        """This thread's, since it last asked."""
        count, self._hits.count = self._hits.count, 0
        return count

    @property
    def store(self) -> CacheStore:
        with self._opening:
            if self._opened is None or self._opened[0] != os.getpid():
                self._opened = os.getpid(), CacheStore(self.name, self._rows, self._size)
            return self._opened[1]


@dataclass(frozen=True, eq=False)
class CachedImages(EncodedImages):
    """With a `decoder`, a read gives an image's pixels whenever the cache has or takes them."""

    source: EncodedImages
    cache: Cache
    first_row: int  # Among all the images that share the cache.
    decoder: Decoder | None
    channels: int

    def __len__(self) -> int:
        return len(self.source)

    def name(self, row: int) -> str:
        return self.source.name(row)

    def stamps(self, rows: Rows) -> list[bytes | None]:
        return self.source.stamps(rows)

    def read(self, rows: Rows) -> Sequence[Read]:
        store, decodes = self.cache.store, self.decoder is not None and self.cache.may_decode
        # All that decides the pixels. A key is taken before its read, so a change in between is harmless.
        form = (
            digest(self.decoder, self.channels, damage_is_allowed(), describe_backend()) if decodes else b""
        )
        mask = int.from_bytes(form, "little")
        keys = [stamp and _masked(stamp, mask) for stamp in self.source.stamps(rows)]
        places = (rows + self.first_row).tolist()
        held = [self._held(store, place, key) for place, key in zip(places, keys, strict=True)]
        absent = [at for at, item in enumerate(held) if item is None]
        self.cache.add_hits(len(held) - len(absent))
        reads: list[Any] = [functools.partial(_as_it_is, item) for item in held]
        for at, read in zip(absent, self.source.read(rows[absent]) if absent else (), strict=True):
            reads[at] = functools.partial(self._admit, store, places[at], keys[at], read, decodes)
        return reads

    def _held(self, store: CacheStore, place: int, key: bytes | None) -> Any:
        found = None if key is None else store.get(place, key)
        if found is None:
            return None
        data, height, width = found
        return np.ndarray((height, width, self.channels), np.uint8, data) if height else data

    def _admit(self, store: CacheStore, place: int, key: bytes | None, read: Read, decodes: bool) -> Any:
        if (held := self._held(store, place, key)) is not None:
            return held
        data = read()
        if key is None or not store.has_room_for(place):
            return data
        pixels = self._decoded(data) if decodes else None
        if pixels is None:
            store.put(place, key, data)
            return data
        store.put(place, key, pixels.data.cast("B"), *pixels.shape[:2])
        held = self._held(store, place, key)  # So that a batch's whole images are not all in memory twice.
        return pixels if held is None else held

    def _decoded(self, data: bytes | memoryview) -> Any:
        assert self.decoder is not None
        try:
            [pixels] = _DECODE_ONLY.run(Inputs([data], self.channels, self.decoder), Draws(0, (0,)))
        except Exception:  # The damage may lie outside the crop. If not, the usual path names the file.
            return None
        return np.ascontiguousarray(pixels)


def _masked(stamp: bytes, mask: int) -> bytes:
    return (int.from_bytes(stamp, "little") ^ mask).to_bytes(len(stamp), "little")


def _as_it_is(item: Any) -> Any:
    return item


def cached(dataset: Any, kind: str, size: int | None) -> tuple[Any, tuple[str, ...]]:
    """The compiled `dataset` with a cache of that kind, and notes on what is and is not cached."""
    if not os.path.isdir("/proc/self/fd") or not hasattr(os, "memfd_create"):
        return dataset, ("not cached: anything, because the cache needs Linux",)
    if not isinstance(dataset, FusedDataset):
        return dataset, ("not cached: the dataset, because it runs as written. loader.explain() says why",)
    sources = [files.source for member in dataset.members if (files := _files_of(member)) is not None]
    if not sources:
        return dataset, ("not cached: the dataset, because it is in memory already",)
    cache = Cache(_name_for(sources, kind, size), sum(map(len, sources)), size)
    room = "a quarter of each machine's memory" if size is None else f"{size:,} bytes a machine"
    members, notes, first_row = [], [f"cached: {kind} images, in at most {room}"], 0
    for member in dataset.members:
        if isinstance(member, ImageMember) and (files := _files_of(member)) is not None:
            decodes = kind == "decoded"
            if decodes and _hands_on_the_file(member, files):
                decodes = False
                notes.append("cached as encoded: images that reach your code as Pillow's, with their `info`")
            decoder = files.decoder if decodes else None
            source = CachedImages(files.source, cache, first_row, decoder, files.channels)
            member = replace(member, images=replace(files, source=source))
            first_row += len(source)
        members.append(member)
    return replace(dataset, members=tuple(members)), tuple(dict.fromkeys(notes))


def cache_of(dataset: Any) -> Cache | None:
    for member in dataset.members if isinstance(dataset, FusedDataset) else ():
        if (files := _files_of(member)) is not None and isinstance(files.source, CachedImages):
            return files.source.cache
    return None


def _files_of(member: Member) -> ImageFiles | None:
    images = getattr(member, "images", None)
    return images if isinstance(images, ImageFiles) else None


def _hands_on_the_file(member: ImageMember, files: ImageFiles) -> bool:
    return member.pipeline.wrap is as_pillow_image and isinstance(files.decoder, TorchvisionDecoder)


def _name_for(sources: Sequence[EncodedImages], kind: str, size: int | None) -> str:
    """Alike for the ranks of a run. Datasets that are wrongly taken for one only share the room."""
    marks = [
        (len(source), [source.name(row) for row in range(0, len(source), len(source) // _NAMES_COMPARED + 1)])
        for source in sources
    ]
    return digest(kind, size, marks).hex()
