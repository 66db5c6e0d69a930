"""A video's bytes, in memory or in storage, as PyAV reads them.

FFmpeg opens nothing itself. So a video is read as any other file is, and no descriptor stays open for a fork
to share.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..storage.base import FileInfo, LocalStorage, ReadAt, Storage
from ..storage.redaction import redacted
from .pyav import av

_Result = TypeVar("_Result")

_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 1 << 17, 1 << 20
_AMPLE_BYTES = 1 << 29  # More than one frame, or one packet, ever takes.
_NO_OTHER_FILES = {"protocol_whitelist": "none"}  # A playlist would name files and URLs of its own choosing.
# FFmpeg otherwise decodes the first frames of every stream, only to describe it.
_NO_PROBING = {"probesize": "32", "codec_whitelist": "none"}


class Damaged(Exception):
    """The video cannot be decoded. `VideoFile.guarded` adds its name."""


@dataclass(eq=False)
class VideoFile:
    """One version of one video."""

    name: str  # For messages.
    identity: tuple[str, str]  # The storage and the path, or a digest of the content.
    info: FileInfo
    read_at: ReadAt
    scan: Callable[[], AbstractContextManager[ReadAt]]  # For reading it from its start to its end.
    read_bytes: int = _LOCAL_READ_BYTES
    failure: BaseException | None = None  # The error of a read, which FFmpeg was told is the file's end.

    @classmethod
    def in_memory(cls, data: bytes | memoryview, name: str) -> VideoFile:
        def read_at(offset: int, size: int) -> bytes:
            return bytes(data[offset : offset + size])

        identity = "", hashlib.sha256(data).hexdigest()
        return cls(name, identity, FileInfo(len(data), "content"), read_at, lambda: nullcontext(read_at))

    @classmethod
    def stored(cls, storage: Storage, path: str) -> VideoFile:
        [info] = storage.look_up([path])
        if info is None:
            raise FileNotFoundError(f"there is no file {redacted(path)}")
        storage = storage.with_versions({path: info})
        read_at, scan = partial(storage.read_range, path), partial(storage.scan, path, info.size)
        read_bytes = _LOCAL_READ_BYTES if isinstance(storage, LocalStorage) else _REMOTE_READ_BYTES
        return cls(redacted(path), (storage.identity, path), info, read_at, scan, read_bytes)

    def open(self, read_at: ReadAt | None = None, *, known_format: str | None = None) -> Any:
        """Open the video's stream. `known_format` is for a container whose header says all that is needed."""
        container = av.open(
            _Cursor(self, read_at or self.read_at),
            "r",
            format=known_format,
            options=_NO_OTHER_FILES | (_NO_PROBING if known_format else {}),
            buffer_size=self.read_bytes,
            metadata_errors="ignore",
        )
        cover = av.stream.Disposition.attached_pic
        stream = next((each for each in container.streams.video if not each.disposition & cover), None)
        if stream is None or stream.codec_context is None:
            container.close()
            raise Damaged("it has no video stream" if stream is None else "PyAV has no decoder for it")
        codec = stream.codec_context
        codec.thread_count = 1  # Workers fill the cores already, and threads do not survive a fork.
        if codec.name == "hevc":  # The other decoders report damage unasked.
            codec.options = {"err_detect": "explode"}
        return stream

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The video's stream, to be read once from its start."""
        with self.scan() as read_at:
            stream = self.open(read_at)
            with stream.container:
                yield stream

    def guarded(self, work: Callable[[], _Result]) -> _Result:
        """Run `work`. It raises the storage's error if a read has failed, and names a damaged file."""
        try:
            if not self.info.size:
                raise Damaged("the file is empty")
            result, reason = work(), None
        except av.error.MemoryError:
            np.empty(_AMPLE_BYTES, np.uint8)  # If the machine is short of memory, this raises that.
            reason = "it asks for more memory than any video needs"
        except av.FFmpegError as error:
            reason = error.strerror
        except Damaged as error:
            reason = str(error)
        # Neither is chained to FFmpeg's error, whose number may look like a passing fault of storage.
        self.raise_failure()
        if reason is not None:
            raise OSError(f"cannot decode {self.name}: {reason}")
        return result

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure


def packets_of(stream: Any) -> Iterator[Any]:
    """The stream's packets from where its container stands. An empty one would end the decoding."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


class _Cursor:
    """A place in a file, with the methods that PyAV calls."""

    def __init__(self, file: VideoFile, read_at: ReadAt) -> None:
        self._file, self._read_at, self._offset = file, read_at, 0

    def read(self, size: int) -> bytes:
        size = min(size, self._file.info.size - self._offset)
        if size <= 0 or self._file.failure is not None:
            return b""
        try:
            data = self._read_at(self._offset, size)
        except BaseException as error:  # FFmpeg would try again, and PyAV would lose a Ctrl-C.
            self._file.failure = error
            return b""
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._file.info.size}[whence]
        self._offset = max(start + offset, 0)
        return self._offset

    def tell(self) -> int:
        return self._offset
