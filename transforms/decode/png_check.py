"""Finds what Pillow lets pass in a PNG: it reads no checksum of pixels, and leaves missing rows blank."""

from __future__ import annotations

import struct
import zlib

from ..core.program import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEAD = struct.Struct(">I4s")
_HEADER = struct.Struct(">IIBBxxB")  # Width, height, bits a sample, colour type, interlacing.
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # In a pixel, by colour type.
_PALETTE = 3
# Each pass of an image: its first column and row, and its steps across and down.
_ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_ONE_PASS = ((0, 0, 1, 1),)


def is_png_without_metadata(data: bytes) -> bool:
    """Whether it has no EXIF data or text. Pillow would decode all its pixels to look for them."""
    if not data.startswith(_SIGNATURE):
        return False
    at = len(_SIGNATURE)
    while at + _CHUNK_HEAD.size <= len(data):
        size, kind = _CHUNK_HEAD.unpack_from(data, at)
        if kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            return False
        at += _CHUNK_HEAD.size + size + 4
    return True


def end_after_pixels(data: bytes, start: int) -> int | None:
    """Where the closing chunk's name ends, if the pixels begin at `start` and that chunk comes next."""
    at, has_pixels = len(_SIGNATURE), False
    while at + _CHUNK_HEAD.size <= len(data):
        size, kind = _CHUNK_HEAD.unpack_from(data, at)
        if has_pixels and kind != b"IDAT":
            return at + _CHUNK_HEAD.size if kind == b"IEND" else None
        if kind == b"IDAT" and not has_pixels and at + _CHUNK_HEAD.size != start:
            return None  # The image is a later one of several in the file.
        has_pixels = kind == b"IDAT"
        at += _CHUNK_HEAD.size + size + 4
    return None


def png_damage(data: bytes, pixels: Array) -> str | None:
    """What is wrong with a file that Pillow decoded to `pixels`. Only a suspect file is inflated again."""
    view, at = memoryview(data), len(_SIGNATURE)
    parts, sums_match, header_at = [], True, 0
    while at + _CHUNK_HEAD.size <= len(data):
        size, kind = _CHUNK_HEAD.unpack_from(data, at)
        start, end = at + _CHUNK_HEAD.size, at + _CHUNK_HEAD.size + size
        if kind == b"IDAT":
            parts.append(view[start:end])
            sums_match &= zlib.crc32(view[at + 4 : end]).to_bytes(4, "big") == data[end : end + 4]
        elif parts:
            break
        elif kind == b"IHDR":
            header_at = start
        at = end + 4

    width, height, depth, colour_type, interlaced = _HEADER.unpack_from(data, header_at)
    blank = pixels[-1, 0] if colour_type == _PALETTE else 0
    if sums_match and not interlaced and (pixels[-1] != blank).any():
        return None
    expected = 0
    for left, top, across, down in _ADAM7 if interlaced else _ONE_PASS:
        if columns := len(range(left, width, across)):
            row_bytes = 1 + (columns * _SAMPLES[colour_type] * depth + 7) // 8
            expected += len(range(top, height, down)) * row_bytes
    stream = zlib.decompressobj()
    try:
        found = len(stream.decompress(b"".join(parts), expected + 1))
    except zlib.error:
        return "its pixels do not match their checksum"
    if found < expected:
        return "its data ends early"
    # Some programs write wrong checksums for chunks. The stream's own, at its end, then decides.
    return None if sums_match or stream.eof else "its pixels do not match their checksum"
