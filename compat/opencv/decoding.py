"""Shortcuts for `cv2.imread` and `cv2.imdecode` of baseline JPEGs.

OpenCV decodes with libjpeg-turbo, whose pixels the native decoder gives sooner. It keeps every file that is
damaged or unusual, so its partial images, its None and its errors stay what they were.
"""

from __future__ import annotations

import functools
import inspect
import os
import stat
import sys
from dataclasses import dataclass
from pathlib import PosixPath
from typing import Any

import numpy as np

from ...transforms.backends.choice import open_images
from ...transforms.core.program import Array, Layout
from ...transforms.decode.inputs import Decoder, Encoded, Inputs
from ...transforms.decode.orientation import UPRIGHT, upright
from ...transforms.decode.pillow_decode import warning_limit
from .trials import Declined, Trials, are_identical, noise

# OpenCV's IMREAD_ flags.
_UNCHANGED, _GREY, _BGR, _IGNORE_ORIENTATION, _RGB = -1, 0, 1, 128, 256
_FLAGS = {_UNCHANGED, *(colour | turn for colour in (_GREY, _BGR, _RGB) for turn in (0, _IGNORE_ORIENTATION))}
# With any of these set, OpenCV may refuse an image that is sound.
_SIZE_LIMITS = [f"OPENCV_IO_MAX_IMAGE_{name}" for name in ("WIDTH", "HEIGHT", "PIXELS")]

_FEWEST_BYTES = 8 << 10  # With a smaller file, the shortcut's own Python costs more than it saves.
_START = b"\xff\xd8\xff"
_BASELINE_FRAMES, _APP1, _SCAN = (0xC0, 0xC1), 0xE1, 0xDA
_OTHER_SEGMENTS = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # Tables, comments and applications' data.
# The components' sampling factors, a byte for each, as OpenCV's encoder takes them too.
_ONE_COMPONENT = 0
_SAMPLINGS = {0x111111, 0x211111, 0x221111, 0x121111, 0x411111}

USUAL_CASES = [(sampling, _BGR) for sampling in (0x111111, 0x211111, 0x221111, _ONE_COMPONENT)]


def imread(trials: Trials, filename: str | PosixPath, flags: int = _BGR) -> Array:
    if type(filename) is not str and not (type(filename) is PosixPath and _takes_path_objects()):
        raise Declined
    if not str(filename).lower().endswith((".jpg", ".jpeg")):  # So that other files are not opened twice.
        raise Declined
    try:
        path = str(filename).encode()
        status = os.stat(path)  # To open a pipe would disturb its writer.
        if not stat.S_ISREG(status.st_mode) or status.st_size < _FEWEST_BYTES:
            raise Declined
        with open(path, "rb", buffering=0) as file:
            data = file.readall()
    except (OSError, ValueError):
        raise Declined from None
    return _checked_decode(trials, data, flags)


def imdecode(trials: Trials, buf: Array, flags: int) -> Array:
    is_bytes = type(buf) is np.ndarray and buf.dtype == np.uint8 and buf.ndim == 1 and buf.flags.c_contiguous
    if not is_bytes or buf.size < _FEWEST_BYTES or buf[: len(_START)].tobytes() != _START:
        raise Declined
    return _checked_decode(trials, buf.tobytes(), flags)


def _checked_decode(trials: Trials, data: bytes, flags: int) -> Array:
    if type(flags) is not int or flags not in _FLAGS or not _is_usual_opencv(flags):
        raise Declined
    header = _header_of(data)
    trials.require(header.sampling, flags)
    return _decode(data, header, flags)


@dataclass(frozen=True)
class _Header:
    sampling: int
    metadata: bytes  # The APP1 segments, where EXIF is kept.


def _header_of(data: bytes) -> _Header:
    """Read the segments before the first scan, and decline all but a plain baseline file."""
    if not data.startswith(_START):
        raise Declined
    at, frames, metadata = 2, [], []
    while data[at : at + 1] == b"\xff" and at + 4 <= len(data) and (marker := data[at + 1]) != _SCAN:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if marker in _BASELINE_FRAMES:
            frames.append(data[at + 4 : end])
        elif marker == _APP1:
            metadata.append(data[at:end])
        elif marker not in _OTHER_SEGMENTS:
            raise Declined
        at = end
    if data[at : at + 2] != bytes([0xFF, _SCAN]) or len(frames) != 1:
        raise Declined
    frame = frames[0]
    factors = frame[7::3]
    sampling = _ONE_COMPONENT if len(factors) == 1 else int.from_bytes(factors, "big")
    pixels = int.from_bytes(frame[1:3], "big") * int.from_bytes(frame[3:5], "big")
    # A back end gives Pillow's warning for a large image, and OpenCV gives none.
    if (len(factors) != 1 and sampling not in _SAMPLINGS) or pixels > warning_limit():
        raise Declined
    return _Header(sampling, b"".join(metadata))


@dataclass(frozen=True)
class _Strict(Decoder):
    """Turns an image as it is told, and declines whatever native code does."""

    turn: int = UPRIGHT

    def orientation(self, data: Encoded) -> int:
        return self.turn

    def decode(self, data: bytes, damage: str) -> Array:
        raise Declined


class _StrictInBgr(_Strict):
    blue_first = True


def _decode(data: bytes, header: _Header, flags: int) -> Array:
    if flags == _UNCHANGED:
        colour = _GREY if header.sampling == _ONE_COMPONENT else _BGR
    else:
        colour = flags & ~_IGNORE_ORIENTATION
    channels = 1 if colour == _GREY else 3
    decoder = (_StrictInBgr if colour == _BGR else _Strict)(_orientation(header.metadata, flags))
    images = open_images(Inputs([data], channels, decoder))
    height, width = images.sizes[0].tolist()
    pixels = np.empty((height, width) if colour == _GREY else (height, width, 3), np.uint8)
    images.render((), None, Layout.HWC, [pixels.reshape(height, width, channels)])
    return pixels


def _orientation(metadata: bytes, flags: int) -> int:
    """EXIF's code for the turn that OpenCV makes.

    Readers of EXIF disagree on odd metadata. So OpenCV decodes a tiny file that has the same, and the result
    shows what it did.
    """
    if not metadata:
        return UPRIGHT
    file, turns = _probe()
    try:
        pixels = _opencv_decode(file[:2] + metadata + file[2:], flags)
        return turns[np.atleast_3d(pixels)[..., 0].tobytes()]
    except Exception:
        raise Declined from None


@functools.cache
def _probe() -> tuple[bytes, dict[bytes, int]]:
    """A tiny grey JPEG, and for its pixels after each turn, that turn's code."""
    file = _cv2().imencode(".jpg", noise(8, 8))[1].tobytes()
    pixels = _opencv_decode(file, _GREY)
    return file, {upright(pixels, code).tobytes(): code for code in range(1, 9)}


def decodes_alike(original: object, sampling: int, flags: int) -> bool:
    """The trial. It has no file to read, but `imread` and `imdecode` share their decoder."""
    cv2 = _cv2()
    if sampling == _ONE_COMPONENT:
        _, encoded = cv2.imencode(".jpg", noise(21, 37))
    else:
        _, encoded = cv2.imencode(".jpg", noise(21, 37, 3), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling])
    data = encoded.tobytes()
    header = _header_of(data)
    is_as_asked = header.sampling == sampling
    return is_as_asked and are_identical(_decode(data, header, flags), _opencv_decode(data, flags))


def _opencv_decode(data: bytes, flags: int) -> Array:
    pixels: Array = inspect.unwrap(_cv2().imdecode)(np.frombuffer(data, np.uint8), flags)
    return pixels


@functools.cache  # OpenCV too reads its limits only once.
def _is_usual_opencv(flags: int) -> bool:
    """Whether this release can make the trial's files and knows `flags`, and has its own limits of size."""
    cv2 = _cv2()
    knows_flags = flags < _RGB or hasattr(cv2, "IMREAD_COLOR_RGB")
    is_limited = any(name in os.environ for name in _SIZE_LIMITS)
    return hasattr(cv2, "IMWRITE_JPEG_SAMPLING_FACTOR") and knows_flags and not is_limited


@functools.cache
def _takes_path_objects() -> bool:
    try:
        _cv2().haveImageWriter(PosixPath("image.jpg"))  # It looks only at the name.
    except Exception:
        return False
    return True


def _cv2() -> Any:
    return sys.modules["cv2"]
