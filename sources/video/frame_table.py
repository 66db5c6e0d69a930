"""The table of a video's frames: which packet gives each, when it is shown, and where decoding can start.

Packets are numbered in the file's order. Frames are numbered in the order in which they come out when the
file is decoded from its start. MP4 and Matroska give that order by their timestamps. Any other file, and one
whose timestamps prove wrong, is decoded once to find it.
"""

from __future__ import annotations

import enum
import math
import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..storage.index_store import Arrays, cached_scan
from .file import Damaged, VideoFile, packets_of
from .pyav import av

_FORMAT_VERSION = 1
_TIMED_FORMATS = ("mov", "matroska")
_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1")
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_TRIAL_PACKETS = 64
_PROGRESSIVE = 1  # FFmpeg's higher field orders are interlaced.
_NO_TIME = -(2**63)
_USUAL_RATE = 25
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


class FrameTable:
    """What is known of one video before any of it is decoded."""

    def __init__(self, arrays: Arrays) -> None:
        # For each packet: a checksum of its place and size, its timestamp, and its frame's number or -1.
        self.marks, self.stamps = arrays["marks"], arrays["stamps"]
        self.numbers = np.full(len(self.marks), -1, np.int32)
        # For each frame: its packet, and the seconds since the first frame.
        self.packets, self.times = arrays["packets"], arrays["times"]
        self.numbers[self.packets] = np.arange(len(self.packets))
        self.keys = arrays["keys"]  # The frames at which decoding can start. The first is always frame 0.
        timed_format, self.reorder_depth, self.may_discard = arrays["facts"].tolist()
        # The container's format, if its timestamps gave the order, so that each packet is one frame.
        self.timed_format = _TIMED_FORMATS[timed_format] if timed_format >= 0 else None

    @classmethod
    def of(cls, file: VideoFile) -> FrameTable:
        storage, name = file.identity
        purpose = "video frames", _FORMAT_VERSION, av.__version__, av.ffmpeg_version_info, storage
        return cls(cached_scan(purpose, name, file.info, partial(_scan, file)))

    @property
    def can_seek(self) -> bool:
        return bool(len(self.keys))

    def runs(self, wanted: Sequence[int]) -> list[range]:
        """The runs of packets that give these frames, which are in order. Each starts at a key frame."""
        keys = np.searchsorted(self.keys, wanted, "right") - 1
        spare = int(self.timed_format is None)  # A frame's second field may be a packet of its own.
        runs: list[range] = []
        for key, last in zip(keys.tolist(), self.packets[wanted].tolist(), strict=True):
            start, stop = self._start_of(key), min(last + 1 + spare, len(self.marks))
            if runs and start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(stop, runs[-1].stop))
            else:
                runs.append(range(start, stop))
        return runs

    def stamps_before(self, start: int) -> list[int]:
        """Timestamps to seek to, in turn, for a run's first packet. A demuxer may overshoot."""
        key = int(np.searchsorted(self.keys, self.numbers[start]))
        return list(dict.fromkeys(int(self.stamps[self._start_of(key - back)]) for back in (0, 1, 8)))

    def find(self, packet: Any) -> int | None:
        """The packet's number, unless it is not in the table or is there twice."""
        matches = np.flatnonzero(self.marks == mark_of(packet))
        return int(matches[0]) if len(matches) == 1 else None

    def _start_of(self, key: int) -> int:
        # An edit list hides frames that come before the first, and that it refers to.
        return int(self.packets[self.keys[key]]) if key > 0 else 0


def mark_of(packet: Any) -> int:
    """Tells a packet from the others. Its timestamps would not do, as some are guessed anew after a seek."""
    return zlib.crc32(struct.pack("<qq", packet.pos or 0, packet.size))


def decode_all(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Decode from the start. Each frame's `pts` is the number of its packet."""
    has_begun = False
    for number, packet in enumerate(chain(packets, [None])):
        if packet is not None:
            packet.pts = number
        try:
            frames = stream.codec_context.decode(packet)
        except av.InvalidDataError:
            if has_begun or packet is None or packet.is_keyframe:
                raise
            continue  # A recording may start between two key frames.
        has_begun = has_begun or bool(frames)
        yield from frames


class _Settings(enum.IntEnum):
    """The decoder's settings that a packet brings. They change where videos were joined without encoding."""

    NONE = 0
    SAME = 1  # As those in the stream's header.
    OTHER = 2
    NEW_HEADER = 3


class _Packets(NamedTuple):
    """What demuxing tells of each packet."""

    marks: NDArray[np.int64]
    pts: NDArray[np.int64]
    dts: NDArray[np.int64]
    is_key: NDArray[np.int64]
    is_hidden: NDArray[np.int64]  # By an edit list.
    settings: NDArray[np.int64]  # Of a key frame: one of `_Settings`.
    is_partial: NDArray[np.int64]

    @classmethod
    def of(cls, stream: Any) -> _Packets:
        rows = array("q")
        for packet in packets_of(stream):
            times = (_NO_TIME if time is None else time for time in (packet.pts, packet.dts))
            is_key = packet.is_keyframe
            settings = _settings_in(packet, stream.codec_context, is_first=not rows) if is_key else 0
            rows.extend((mark_of(packet), *times, is_key, packet.is_discard, settings, packet.is_corrupt))
        return cls(*np.array(rows, np.int64).reshape(-1, len(cls._fields)).T)

    @property
    def keys_stand_alone(self) -> bool:
        """Whether each key frame finds its settings in itself, or in a header that nothing overrides."""
        kinds = set(self.settings[self.is_key == 1].tolist())
        return _Settings.NEW_HEADER not in kinds and not {_Settings.NONE, _Settings.OTHER} <= kinds


def _settings_in(packet: Any, codec: Any, *, is_first: bool) -> _Settings:
    if not is_first and packet.has_sidedata("new_extradata"):
        return _Settings.NEW_HEADER
    header, data, at, found = codec.extradata or b"", memoryview(packet), 0, _Settings.NONE
    # In MP4 and Matroska, H.264 and HEVC are units of a length, a type and the content.
    while codec.name in _PARAMETER_SETS and header[:1] == b"\1" and at + 4 < len(data):
        unit = data[at + 4 : at + 4 + int.from_bytes(data[at : at + 4], "big")]
        if (data[at + 4] & 31 if codec.name == "h264" else data[at + 4] >> 1) in _PARAMETER_SETS[codec.name]:
            found = max(found, _Settings.SAME if bytes(unit).rstrip(b"\0") in header else _Settings.OTHER)
        at += 4 + len(unit)
    return found


def _scan(file: VideoFile) -> Arrays:
    with file.whole() as stream:
        packets, codec = _Packets.of(stream), stream.codec_context
        format = stream.container.format.name.partition(",")[0]
        if not len(packets.marks):
            raise Damaged("it has no frames")
        if packets.is_partial[-1] or _is_cut_short(file, stream, format):
            raise Damaged("the file is cut short")
        is_simple = codec.codec.canonical_name in _ONE_FRAME_A_PACKET or codec.codec.intra_only
        shown = _by_timestamps(file, packets, codec) if is_simple and format in _TIMED_FORMATS else None
        is_timed = shown is not None
        facts = [_TIMED_FORMATS.index(format) if is_timed else -1, codec.reorder_depth]
        facts.append(is_timed and _may_discard(codec))
        tick_s, rate = float(stream.time_base or 0), float(stream.guessed_rate or _USUAL_RATE)
    if shown is None:
        shown = _by_decoding(file, None)
    file.raise_failure()  # The table of a part of the file must not be stored.
    if not len(shown):
        raise Damaged("it has no frames")

    stamps = next((each for each in (packets.pts, packets.dts) if each.min() != _NO_TIME), None)
    times = np.arange(len(shown)) / rate if stamps is None else np.sort(stamps[shown]) * tick_s
    keys = np.union1d([0], np.flatnonzero(packets.is_key[shown]))
    can_seek = shown.min() >= 0 and len(np.unique(shown)) == len(shown) and packets.keys_stand_alone
    return {
        "marks": packets.marks.astype(np.uint32),
        "stamps": np.maximum(packets.dts, 0) if stamps is None else stamps,
        "packets": shown.astype(np.int32),
        "times": times - times[0],
        "keys": keys[: None if can_seek else 0].astype(np.int32),
        "facts": np.array(facts, np.int32),
    }


def _by_timestamps(file: VideoFile, packets: _Packets, codec: Any) -> NDArray[np.int64] | None:
    """Each frame's packet, or None if the timestamps do not tell."""
    visible = np.flatnonzero(packets.is_hidden == 0)
    shown = visible[np.argsort(packets.pts[visible])]
    times = packets.pts[shown]
    if not len(shown) or times[0] == _NO_TIME or not np.diff(times).all():
        return None
    may_lose_frames = not packets.is_key[0] or times[0] < packets.pts[0]  # They refer to what was cut off.
    may_be_unordered = codec.reorder_depth and np.array_equal(shown, visible)  # Raw streams are muxed so.
    may_be_interlaced = getattr(codec, "field_order", math.inf) > _PROGRESSIVE  # PyAV 17 does not tell.
    if not (may_lose_frames or may_be_unordered or may_be_interlaced):
        return shown
    decoded, expected = _by_decoding(file, _TRIAL_PACKETS), shown[shown < _TRIAL_PACKETS]
    lost = len(expected) - len(decoded)
    return shown[lost:] if len(decoded) and lost >= 0 and np.array_equal(expected[lost:], decoded) else None


def _by_decoding(file: VideoFile, packet_count: int | None) -> NDArray[np.int64]:
    """Each frame's packet, or -1 where the decoder does not say."""
    with file.whole() as stream:
        frames = decode_all(stream, islice(packets_of(stream), packet_count))
        return np.fromiter((-1 if frame.pts is None else frame.pts for frame in frames), np.int64)


def _may_discard(codec: Any) -> bool:
    """Whether the standard forbids any frame to refer to one that is marked as not a reference.

    H.264's does. In HEVC the mark holds only within a temporal layer, so the header must count only one.
    """
    header = codec.extradata or b""
    if codec.name == "hevc":
        return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return bool(codec.name == "h264")


def _is_cut_short(file: VideoFile, stream: Any, format: str) -> bool:
    """Whether the header describes more than the file holds. A demuxer takes that for the video's end."""
    if format == "mov":
        return any(entry.pos + entry.size > file.info.size for entry in stream.index_entries[-1:])
    if format != "matroska":
        return False
    before, _, after = file.read_at(0, min(128, file.info.size)).partition(_MATROSKA_SEGMENT)
    # The segment's size comes next. Its first bit that is set says how many bytes it has.
    width = 9 - after[0].bit_length() if after else 9
    unknown = (1 << 7 * width) - 1  # As a live recording has it.
    size = int.from_bytes(after[:width], "big") & unknown
    return width < 9 and size != unknown and len(before) + 4 + width + size > file.info.size
