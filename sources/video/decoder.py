"""Decodes chosen frames of a video, and keeps a few videos open between clips.

A frame is by definition what decoding the file from its start gives. The decoder takes a shorter way: it
starts at key frames, and discards the frames that are not wanted and that nothing refers to. It checks every
packet and every frame against the table, and after any surprise it does decode from the start.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from .file import Damaged, VideoFile, packets_of
from .frame_table import FrameTable, decode_all, mark_of
from .pyav import av

_NEAR_PACKETS = 16  # Reading past so few costs less than a seek.
_PACKETS_AT_ONCE = 32
_PACKETS_TRIED = 8  # After a seek, the first packets of a transport stream may be fragments.
_SELF_CONTAINED_KEYS = ("vp9", "av1")
_MOST_OPEN, _MOST_OPEN_BYTES = 8, 192 << 20
_REFERENCE_FRAMES = 8  # About as many as a decoder holds for itself.


class _Surprise(Exception):
    """The file is not as its table says, so the shorter way cannot be trusted."""


class Decoder:
    """One open video, for one thread at a time. After an error it must be dropped."""

    def __init__(self, file: VideoFile) -> None:
        self.file, self.table = file, FrameTable.of(file)
        self.frame_bytes = 0  # An estimate of the memory that FFmpeg keeps for later frames.
        self._stream: Any = None
        self._packets: Iterator[Any] = iter(())
        self._next = 0  # The number of the packet that `_packets` gives next.

    def frames(self, numbers: Sequence[int]) -> list[Any]:
        """These frames, as PyAV's. The numbers are in order, and may repeat."""
        wanted, found = sorted(set(numbers)), {}
        if self.table.can_seek:
            with suppress(_Surprise):
                for run in self.table.runs(wanted):
                    found.update(self._decode(run, set(wanted)))
        if len(found) < len(wanted):
            self.close()
            found.clear()
            found.update(self._from_start(wanted))
        size = sum(plane.buffer_size for plane in found[wanted[0]].planes)
        self.frame_bytes = max(self.frame_bytes, size * (len(wanted) + _REFERENCE_FRAMES))
        return [found[number] for number in numbers]

    def close(self) -> None:
        if self._stream is not None:
            self._stream.container.close()  # It and its streams refer to each other.
        self._stream, self._packets = None, iter(())

    def _decode(self, run: range, wanted: set[int]) -> dict[int, Any]:
        self._go_to(run.start)
        codec, numbers = self._stream.codec_context, self.table.numbers
        found: dict[int, Any] = {}
        # In an open group of pictures, frames that are shown before the key frame refer to the group before.
        key = int(numbers[run.start]) if run.start else 0
        latest, is_sound = key, not run.start
        for number, packet in chain(self._read_ahead(run), [(None, None)]):
            if self.table.may_discard:
                codec.skip_frame = "DEFAULT" if number in wanted or number == key else "NONREF"
            try:
                frames = codec.decode(packet)
            except av.InvalidDataError:
                if packet is not None and numbers[packet.pts] < key and not packet.is_discard:
                    continue
                if is_sound:
                    raise
                raise _Surprise from None
            for frame in frames:
                if (shown := int(numbers[frame.pts]) if frame.pts in run else -1) < key:
                    continue
                # A container may call a frame a key frame that is not one.
                if shown < latest or not (is_sound or (shown == key and frame.key_frame)):
                    raise _Surprise
                latest, is_sound = shown, True
                _require_intact(frame, shown)
                if shown in wanted:
                    found.setdefault(shown, frame)
        codec.flush_buffers()
        return found

    def _read_ahead(self, run: range) -> Iterator[tuple[int | None, Any]]:
        """Each packet, after its frame's number. Demuxing many in a row keeps its code in the CPU's cache."""
        for start in range(run.start, run.stop, _PACKETS_AT_ONCE):
            numbers = self.table.numbers[start : min(start + _PACKETS_AT_ONCE, run.stop)].tolist()
            yield from [(number, self._take()) for number in numbers]

    def _from_start(self, wanted: list[int]) -> dict[int, Any]:
        found: dict[int, Any] = {}
        with self.file.whole() as stream:
            for number, frame in enumerate(decode_all(stream, packets_of(stream))):
                _require_intact(frame, number)
                if number == wanted[len(found)]:
                    found[number] = frame
                    if len(found) == len(wanted):
                        return found
        raise Damaged(f"frame {wanted[len(found)]} of its {len(self.table.packets)} is missing")

    def _go_to(self, start: int) -> None:
        if self._stream is None:
            self._open(start)
        if not 0 <= start - self._next <= _NEAR_PACKETS and not self._seek(start):
            self._open(start)
        while self._next < start:
            self._take()

    def _open(self, start: int) -> None:
        self.close()
        self._stream = self.file.open(known_format=self.table.timed_format)
        self._packets, self._next = packets_of(self._stream), 0
        codec = self._stream.codec_context
        codec.reorder_depth = self.table.reorder_depth
        if start and codec.codec.canonical_name not in _SELF_CONTAINED_KEYS:
            # Only the first packet may name the encoder, whose faults the decoder then allows for.
            with suppress(av.InvalidDataError):
                codec.decode(self._take())
            codec.flush_buffers()

    def _seek(self, start: int) -> bool:
        """Go to a known packet that is not after `start`, if the demuxer will."""
        for stamp in self.table.stamps_before(start):
            with suppress(av.FFmpegError):
                self._stream.container.seek(stamp, stream=self._stream)
                packets = packets_of(self._stream)
                for packet in islice(packets, _PACKETS_TRIED):
                    if (number := self.table.find(packet)) is not None and number <= start:
                        self._packets, self._next = chain([packet], packets), number
                        return True
        return False

    def _take(self) -> Any:
        """The next packet. Its frame will have its number for a `pts`."""
        packet = next(self._packets, None)
        if packet is None or mark_of(packet) != self.table.marks[self._next]:
            raise _Surprise
        packet.pts = self._next
        self._next += 1
        return packet


def _require_intact(frame: Any, number: int) -> None:
    if frame.is_corrupt:
        raise Damaged(f"frame {number} is damaged")


class OpenDecoders:
    """The decoders that this process used last. One that is in use is not here, so threads never share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Decoder] = []

    def take(self, file: VideoFile) -> Decoder | None:
        with self._lock:
            for decoder in self._idle:
                if (decoder.file.identity, decoder.file.info) == (file.identity, file.info):
                    self._idle.remove(decoder)
                    return decoder
        return None

    def keep(self, decoder: Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)
            while len(self._idle) > _MOST_OPEN or sum(map(_bytes_of, self._idle)) > _MOST_OPEN_BYTES:
                self._idle.pop(0).close()

    def unlock(self) -> None:
        """A fork can use idle decoders, which have no threads or descriptors, but not the old lock."""
        self._lock = threading.Lock()


def _bytes_of(decoder: Decoder) -> int:
    return decoder.frame_bytes + 100 * len(decoder.table.marks)  # The table, and the demuxer's own index.


open_decoders = OpenDecoders()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_decoders.unlock)
