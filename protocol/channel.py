"""Messages, each with at most one file descriptor, over a Unix stream socket."""

from __future__ import annotations

import array
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Iterable

from ..system.forking import drop_in_forks
from . import wire
from .errors import MalformedMessageError
from .limits import MAX_MESSAGE_BYTES
from .messages import Message

_HEADER = struct.Struct("<I?")  # The message's length, and whether a descriptor belongs to it.
_READ_BYTES = 1 << 16
_ANCILLARY_BYTES = 96  # Room for 16 descriptors and their header.
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # A trainer may have made that signal fatal again.

Received = tuple[Message, int | None]


def is_socket_failure(error: OSError) -> bool:
    """Whether the socket itself raised `error`, and not a signal handler, as with an alarm's timeout."""
    is_from_kernel = type(error) is OSError and error.errno is not None
    return is_from_kernel or isinstance(error, ConnectionError | BlockingIOError)


class Channel:
    """One end of a Unix socket. If the socket does not block, its owner calls `flush` when it can write."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._unread = bytearray()
        self._descriptors: deque[int] = deque()
        self._unsent: deque[tuple[memoryview, int | None]] = deque()
        drop_in_forks(self)

    def drop_inherited(self) -> None:
        self.socket.close()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message, descriptor: int | None = None) -> bool:
        """Send a message, and return whether nothing is left unsent. The caller keeps its `descriptor`."""
        body = wire.encode(message)
        data = memoryview(_HEADER.pack(len(body), descriptor is not None) + body)
        self._unsent.append((data, None if descriptor is None else os.dup(descriptor)))
        return self.flush()

    def send_together(self, messages: Iterable[Message]) -> bool:
        """Send several messages in one write, which wakes the peer only once."""
        data = bytearray()
        for message in messages:
            body = wire.encode(message)
            data += _HEADER.pack(len(body), False) + body
        self._unsent.append((memoryview(data), None))
        return self.flush()

    def flush(self) -> bool:
        while self._unsent:
            data, descriptor = self._unsent[0]
            try:
                if descriptor is None:
                    sent = self.socket.send(data, NO_SIGPIPE)
                else:
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])
                    sent = self.socket.sendmsg([data], [rights], NO_SIGPIPE)  # `send_fds` drops its flags.
                    os.close(descriptor)
            except BlockingIOError:
                return False
            if sent == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = (data[sent:], None)
        return True

    def receive(self) -> list[Received] | None:
        """Read once: the messages that are now whole, whose descriptors the caller owns, or None if idle."""
        try:
            data, ancillary, flags, _ = self.socket.recvmsg(_READ_BYTES, _ANCILLARY_BYTES)
        except BlockingIOError:
            return None
        for _, _, payload in ancillary:
            for descriptor in array.array("i", payload):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        if flags and flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))  # A descriptor could not be received.
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        self._unread += data
        return self._parse()

    def _parse(self) -> list[Received]:
        received: list[Received] = []
        while len(self._unread) >= _HEADER.size:
            length, has_descriptor = _HEADER.unpack_from(self._unread)
            if length > MAX_MESSAGE_BYTES:
                raise MalformedMessageError(f"a message is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
            end = _HEADER.size + length
            if len(self._unread) < end:
                break
            if has_descriptor and not self._descriptors:
                raise MalformedMessageError("a message lacks the descriptor that it announces")
            message = wire.decode(self._unread[_HEADER.size : end])
            del self._unread[:end]
            received.append((message, self._descriptors.popleft() if has_descriptor else None))
        return received

    def close(self) -> None:
        self.socket.close()
        for descriptor in [*self._descriptors, *(unsent for _, unsent in self._unsent)]:
            if descriptor is not None:
                os.close(descriptor)
        self._descriptors.clear()
        self._unsent.clear()
