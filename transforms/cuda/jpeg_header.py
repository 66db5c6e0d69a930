"""Picks out the files that a GPU may decode."""

from __future__ import annotations

from ..pillow_decode import pixel_limit
from ..program import Size

_FRAMES = (0xC0, 0xC1, 0xC2)  # Baseline, extended and progressive, with Huffman codes.
_HUFFMAN_TABLES, _SCAN, _ADOBE = 0xC4, 0xDA, 0xEE


def plain_jpeg_size(data: bytes) -> Size | None:
    """The size of a whole 8-bit grey or YCbCr JPEG with nothing odd about it, and None for all else.

    Decoders disagree about the rest, and a GPU's may make up what a truncated file lacks, so those are left
    to the CPU's rules.
    """
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    at, frame, has_tables, says_rgb = 2, b"", False, False
    while at + 4 <= len(data) and data[at] == 0xFF and 0xC0 <= data[at + 1] < 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _SCAN:
            return _frame_size(frame, says_rgb) if has_tables else None
        if marker in _FRAMES:
            frame = data[at + 4 : end]
        elif marker == _HUFFMAN_TABLES:
            has_tables = True
        elif marker == _ADOBE and data.startswith(b"Adobe", at + 4):
            says_rgb = data[at + 15 : at + 16] != b"\x01"
        at = end
    return None


def _frame_size(frame: bytes, says_rgb: bool) -> Size | None:
    if len(frame) < 6 or frame[0] != 8 or frame[5] not in (1, 3):
        return None
    if frame[5] == 3 and (says_rgb or frame[6::3] == b"RGB"):
        return None
    height, width = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
    return (height, width) if 0 < height * width <= pixel_limit() else None
