"""Checks that a WAV, Ogg or MP3 file is whole, by the sizes in its headers.

libsndfile takes a WAV or Ogg file that was cut for a shorter one, and stops where it guesses that an MP3
ends. FLAC needs no check here, as it has a length and checksums that the decoder uses.
"""

from __future__ import annotations

import re
import struct
import zlib
from functools import lru_cache
from typing import NamedTuple

Bytes = bytes | memoryview

WAV_MARKS = b"RIFF", b"RIFX", b"RF64"
# A program that writes to a pipe cannot know the size, and gives one at or just below 2 or 4 GiB.
_PLACEHOLDER_MARGIN = 8192
_AFTER_AUDIO = re.compile(rb"\0*\Z|.?(?:[\w ]{4}|ID3|TAG)", re.DOTALL)  # Padding, another chunk or a tag.
_MOST_JUNK_BYTES = 4096

_OGG_PAGE = struct.Struct("<4sxB8x4x4xIB")  # The mark, flags, checksum and number of segments.
_FIRST_PAGE, _LAST_PAGE = 2, 4
_OPUS_MARK = b"OpusHead"
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),  # In MPEG-1.
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = {3: (44100, 48000, 32000, 0), 2: (22050, 24000, 16000, 0), 0: (11025, 12000, 8000, 0)}
_SIDE_BYTES, _MONO = {1152: (32, 17), 576: (17, 9)}, 3  # By a frame's samples, for stereo and for mono.
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_ZEROS = re.compile(rb"\0*")
_XING = re.compile(rb"(?:Xing|Info)...(.)(....)(....)", re.DOTALL)  # Flags, frames and bytes.
_XING_WITHIN, _ID3V1_BYTES, _FRAMES_AS_PROOF = 54, 128, 3


class Stream(NamedTuple):
    """What to give the decoder."""

    data: Bytes
    size: int = 0  # If larger than the data, zeros are to follow it.
    length: int | None = None  # The samples in each channel, if the decoder could only guess.


class _Frame(NamedTuple):
    size: int
    samples: int
    rate: int


def checked_stream(data: Bytes) -> Stream:
    """Raise a ValueError if the file shows that it is cut or damaged."""
    if data[:4] in WAV_MARKS:
        _check_wav(data)
    elif data[:4] == b"OggS":
        _check_ogg(data)
    elif first := _frame_at(data, start := _after_tags(data, 0)):
        return _mp3_stream(data, start, first)
    elif data[start : start + 1] == b"\xff":
        raise ValueError("it is damaged, or is not WAV, FLAC, MP3 or Ogg, but another kind of MPEG audio")
    return Stream(data)


def stream_in_head(head: Bytes, size: int) -> Stream | None:
    """A stand-in for a file of `size` bytes that has its length, if the file's first bytes state that."""
    start = _after_tags(head, 0)
    if head[start : start + 4] == b"fLaC":
        return Stream(head)
    frames, stated_size = _xing_at(head, start) or (0, 0)
    is_one_mp3 = frames and 0 <= size - start - stated_size <= _ID3V1_BYTES  # No file has been joined to it.
    return Stream(head[start:], size - start) if is_one_mp3 or head[:4] in WAV_MARKS else None


def _check_wav(data: Bytes) -> None:
    chunk, at, long_size = struct.Struct(">4sI" if data[:4] == b"RIFX" else "<4sI"), 12, 0
    while at + chunk.size <= len(data):
        name, size = chunk.unpack_from(data, at)
        at += chunk.size
        if name == b"ds64":
            long_size = int.from_bytes(data[at + 8 : at + 16], "little")
        elif name == b"data":
            size = long_size or (size if -size % 2**31 > _PLACEHOLDER_MARGIN else 0)
            if at + size > len(data):
                raise ValueError(f"it is cut short, with {len(data) - at:,} of its {size:,} bytes of audio")
            # A recorder that is killed leaves the size of its first write.
            if size and len(data) - at - size > _MOST_JUNK_BYTES and not _AFTER_AUDIO.match(data, at + size):
                raise ValueError(f"it is damaged: its header counts only the first {size:,} bytes of audio")
            return
        at += size + size % 2


def _check_ogg(data: Bytes) -> None:
    at = flags = 0
    while data[at : at + 4] == b"OggS" and at + _OGG_PAGE.size <= len(data):
        has_begun = at and flags != _FIRST_PAGE  # Streams that play together all begin before any goes on.
        _, flags, checksum, segments = _OGG_PAGE.unpack_from(data, at)
        if has_begun and flags & _FIRST_PAGE:
            raise ValueError("it holds several streams, end to end: encode it again as one")
        body = at + _OGG_PAGE.size + segments
        end = body + sum(data[body - segments : body])
        if end > len(data) or _ogg_checksum(data[at:end]) != checksum:
            break
        at = end
    else:
        if flags & _LAST_PAGE and b"OggS" not in bytes(data[at:]):
            return
        if at == len(data) and _OPUS_MARK in bytes(data[:64]):  # Android marks no page as the last.
            return
    raise ValueError(f"it is cut short or damaged at byte {at:,}")


def _ogg_checksum(page: Bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order and none inverted, over a page without it."""
    mirrored = b"".join([page[:22], bytes(4), page[26:]]).translate(_MIRRORED)
    return int(f"{zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF:032b}"[::-1], 2)


def _mp3_stream(data: Bytes, start: int, first: _Frame) -> Stream:
    """Count the frames. The first may be a Xing header, which states how many follow it."""
    at = end = start
    count = 0
    while frame := _frame_at(data, at) or _frame_at(data, at := _after_tags(data, at)):
        if frame.rate != first.rate:
            raise ValueError(f"it is damaged, or its sample rate changes, at byte {at:,}")
        at = end = at + frame.size
        count += 1
    if any(_begins_frames(data, found.start()) for found in _SYNC.finditer(data, at)):
        raise ValueError(f"it is damaged at byte {end:,}")
    stated, _ = _xing_at(data, start) or (None, 0)
    if end > len(data) or (stated and count - 1 < stated):
        raise ValueError(f"it is cut short or damaged at byte {min(end, len(data)):,}")
    if stated == count - 1:
        return Stream(data[start:end])
    if stated is not None:  # Files were joined end to end, or the header is of no use.
        start, count = _after_tags(data, start + first.size), count - 1
    # The decoder takes every frame to be as large as the first. More bytes make it guess a length that is
    # long enough, and it is stopped before it reaches them.
    return Stream(
        data[start:end], (count + 1) * ((_frame_at(data, start) or first).size + 1), count * first.samples
    )


def _xing_at(data: Bytes, start: int) -> tuple[int, int] | None:
    """The frames and bytes that a Xing header states. Each is 0 if it is absent or would be ignored."""
    frame, found = _frame_at(data, start), _XING.search(data, start, start + _XING_WITHIN)
    if not (frame and found):
        return None
    # It must follow the frame's header and its side information, which must be blank after any checksum.
    offset = 4 + _SIDE_BYTES[frame.samples][data[start + 3] >> 6 == _MONO]
    if found.start() != start + offset or any(data[start + 6 : found.start()]) or not found[1][0] & 1:
        return 0, 0
    return int.from_bytes(found[2], "big"), int.from_bytes(found[3], "big") if found[1][0] & 2 else 0


def _after_tags(data: Bytes, at: int) -> int:
    """Skip ID3 tags, and the zeros with which some programs follow one."""
    while True:
        if data[at : at + 3] == b"TAG":
            at += _ID3V1_BYTES
        elif data[at : at + 3] == b"ID3" and len(header := data[at : at + 10]) == 10:
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
            at += size + (20 if header[5] & 0x10 else 10)
            at += len(zeros[0]) if (zeros := _ZEROS.match(data, at)) else 0
        else:
            return at


def _begins_frames(data: Bytes, at: int) -> bool:
    """Whether several frames follow one another here. Other bytes often look like one."""
    for _ in range(_FRAMES_AS_PROOF):
        if not (frame := _frame_at(data, at)):
            return False
        if (at := at + frame.size) == len(data):
            break
    return True


def _frame_at(data: Bytes, at: int) -> _Frame | None:
    return _frame(data[at + 1], data[at + 2]) if at + 2 < len(data) and data[at] == 0xFF else None


@lru_cache(256)
def _frame(second: int, third: int) -> _Frame | None:
    """The Layer III frame whose header has these bytes after its first."""
    version = second >> 3 & 3
    if second & 0xE6 != 0xE2 or version not in _RATES:
        return None
    kilobits, rate = _KILOBITS[version == 3][third >> 4], _RATES[version][third >> 2 & 3]
    if not kilobits or not rate:
        return None
    samples = 1152 if version == 3 else 576
    return _Frame(samples * kilobits * 125 // rate + (third >> 1 & 1), samples, rate)
