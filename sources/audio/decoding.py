"""Turns encoded audio into a waveform or a duration. libsndfile decodes, and soxr resamples."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ...transforms.log_mel import SAMPLE_RATE, LogMel
from ..dataset import first_step
from .framing import Bytes, Stream, checked_stream, stream_in_head

AUDIO_EXTENSIONS = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")

Waveform = NDArray[np.float32]
Span = tuple[float, float]  # A start and an end in seconds. An infinite end is the file's.

_VALUES_AT_ONCE = 1 << 21  # A damaged header may claim any length, so memory is taken as audio arrives.
_UNKNOWN_LENGTH = 1 << 62  # libsndfile gives more than this for a FLAC file that was written to a pipe.
_MOST_UPSAMPLING = 256  # Beyond this the rate is taken for damage, as the waveform could fill the memory.
_ROUNDING_S = 0.1  # A span may pass the file's end by this much.
_RUN_UP_S = 2  # A lossy frame depends on earlier ones, so decoding starts this long before a span.


def checked_sample_rate(sample_rate: object, transform: object) -> int:
    """The rate of the waveforms that `transform` is to be given."""
    if not isinstance(sample_rate, int | np.integer) or sample_rate < 1:
        raise ValueError(f"sample_rate must be a positive integer, in Hz, but got {sample_rate!r}")
    if isinstance(first_step(transform), LogMel) and sample_rate != SAMPLE_RATE:
        raise ValueError(
            f"LogMel needs audio at {SAMPLE_RATE} Hz, but sample_rate={sample_rate} resamples it to another "
            "rate: leave that argument out, whatever rate the files have"
        )
    return int(sample_rate)


def decode_audio(data: Bytes, sample_rate: int, span: Span | None = None) -> Waveform:
    """The mean of the channels, as float32 at `sample_rate`.

    A file that is empty, cut or damaged raises a ValueError, to which the caller adds the file's name.
    """
    stream = _checked(data)
    with _in_a_file(stream) as file:
        return _waveform(file, stream.length, sample_rate, span)


def decode_audio_file(path: str, sample_rate: int, span: Span | None = None) -> Waveform:
    """Like `decode_audio`, for a local file. Of a long WAV or FLAC file it reads little but the span."""
    with open(path, "rb", buffering=0) as file:
        is_empty = not os.fstat(file.fileno()).st_size
        data = memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        stream = _checked(data)
        with file if stream.data is data else _in_a_file(stream) as chosen:
            return _waveform(chosen, stream.length, sample_rate, span)


def audio_duration(data: Bytes) -> float:
    """The length in seconds, from the file's headers. It decodes only a FLAC file that does not state one."""
    stream = _checked(data)
    with _in_a_file(stream) as file, _decoder(file) as sound:
        length = sound.frames if stream.length is None else stream.length
        if length > _UNKNOWN_LENGTH:
            length = sum(map(len, _blocks(sound, length)))
        return float(length / sound.samplerate)


def duration_in_head(head: Bytes, size: int) -> float | None:
    """The length in seconds of a file of `size` bytes, or None if its first bytes do not tell."""
    if stream := stream_in_head(head, size):
        with suppress(ValueError), _in_a_file(stream) as file, _decoder(file) as sound:
            if 0 < sound.frames < _UNKNOWN_LENGTH:
                return float(sound.frames / sound.samplerate)
    return None


@cache
def audio_libraries() -> tuple[Any, Any]:
    """soundfile's class of open files, and soxr. A dataset calls this early, so that forks inherit them."""
    try:
        import soundfile
        import soxr
    except (ImportError, OSError) as error:  # It is an OSError if soundfile finds no libsndfile.
        raise ImportError(f"cannot read audio: {error}: install Feedline with its `audio` extra") from error

    class Decoder(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Keep soundfile from seeking after each read, which disturbs an MP3, and may fail at the end."""
            return False

    return Decoder, soxr


def _checked(data: Bytes) -> Stream:
    if not len(data):
        raise ValueError("it is empty")
    return checked_stream(data)


@contextmanager
def _in_a_file(stream: Stream) -> Iterator[IO[bytes]]:
    """A file in memory. libsndfile would read a Python object through callbacks, which swallow Ctrl-C."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("audio"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(stream.data)
        file.truncate(max(stream.size, len(stream.data)))
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        yield file


@contextmanager
def _decoder(file: IO[bytes]) -> Iterator[Any]:
    decoder_class, _ = audio_libraries()
    try:
        # libsndfile gets a descriptor of its own, as it may close one that it fails to open.
        with decoder_class(os.dup(file.fileno())) as sound:
            yield sound
    except RuntimeError as error:
        reason = str(getattr(error, "error_string", error)).removeprefix("Error : ").rstrip(".")
        raise ValueError(f"it is damaged, or is not WAV, FLAC, MP3 or Ogg ({reason})") from None


def _waveform(file: IO[bytes], length: int | None, sample_rate: int, span: Span | None) -> Waveform:
    with _decoder(file) as sound:
        rate, length = sound.samplerate, sound.frames if length is None else length
        if rate * _MOST_UPSAMPLING < sample_rate:
            raise ValueError(f"its rate of {rate} Hz is too low to resample to {sample_rate} Hz")
        start, end = _bounds(span, length, rate) if span else (0, length)
        is_lossy = sound.format in ("MP3", "OGG")
        first = max(start - _RUN_UP_S * rate * is_lossy, 0)
        if first:
            sound.seek(first)
        blocks = list(map(_mono, _blocks(sound, end - first)))
        may_overflow = sound.subtype in ("FLOAT", "DOUBLE")
    reached = first + sum(map(len, blocks))
    if reached <= start:
        raise ValueError("it holds no audio")
    if reached < end < _UNKNOWN_LENGTH:
        raise ValueError(f"it is cut short or damaged: it ends at {reached / rate:.3f} of {end / rate:.3f} s")
    waveform = (blocks[0] if len(blocks) == 1 else np.concatenate(blocks))[start - first :]
    if may_overflow and not np.isfinite(waveform).all():
        raise ValueError("it holds values that are not finite")
    return waveform if rate == sample_rate else audio_libraries()[1].resample(waveform, rate, sample_rate)


def _bounds(span: Span, length: int, rate: int) -> tuple[int, int]:
    start, end = span
    if start * rate >= length or length / rate + _ROUNDING_S < end < math.inf:
        raise ValueError(f"it lasts {length / rate:.3f} s, and so has no span from {start:g} to {end:g} s")
    return round(start * rate), length if end * rate > length else round(end * rate)


def _blocks(sound: Any, count: int) -> Iterator[Waveform]:
    """Up to `count` samples of each channel, in blocks of (samples, channels)."""
    while count > 0:
        block = sound.read(min(count, _VALUES_AT_ONCE // sound.channels), "float32", always_2d=True)
        if not len(block):
            return
        count -= len(block)
        yield block


def _mono(block: Waveform) -> Waveform:
    first, *others = block.T  # NumPy's own mean is many times slower along so short an axis.
    mono: Waveform = sum(others, first) / np.float32(len(others) + 1) if others else first
    return mono
