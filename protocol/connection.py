"""The dialling end of an encrypted ZeroMQ connection, which says why when it fails."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

import zmq
from zmq.utils.monitor import parse_monitor_message

from ..system.forking import drop_in_forks
from . import wire
from .errors import AuthenticationError, ServiceError, UnreachableError, VersionError
from .keys import Key
from .messages import Message, Refused
from .parts import Frame

ANSWER_TIMEOUT_S = 6.0
PULSE_S = 1.0  # How often dispatchers and pools show that they are alive.
POOL_SILENCE_S = 7.0
DISPATCHER_SILENCE_S = 10.0
_KEEPALIVE_S, _KEEPALIVE_PROBES = 5, 3
OWN_PAUSE_S = 3.0  # After so long a gap between checks, a silence may be this process's own.
_GOODBYE_MS = 200
_HANDSHAKE_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# Arithmetic on pyzmq's enums is slow.
_EVENTS, _POLLIN, _MORE, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.NOBLOCK)

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]
Frames = list[memoryview]


def new_socket(context: Context, kind: int, endpoint: str) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in endpoint
    # Trainers' limits on tasks in flight bound the queues. A high-water mark would drop messages or block.
    socket.sndhwm = socket.rcvhwm = 0
    # The kernel notices a vanished machine. ZeroMQ's heartbeats would drop a paused trainer too.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = _KEEPALIVE_S
    socket.tcp_keepalive_cnt = _KEEPALIVE_PROBES
    return socket


def is_readable(socket: Socket) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def send_frames(socket: Socket, encoded: bytes, frames: Sequence[Frame]) -> None:
    """Send one message. Its frames must be ready, as a failure between two would glue it to the next."""
    socket.send(encoded, _MORE if frames else 0)
    for left, frame in enumerate(frames, 1 - len(frames)):
        # Lending a frame wakes a thread of pyzmq's, which costs more than copying what was just read.
        socket.send(frame, _MORE if left else 0, copy=type(frame) is bytes)


def receive_frames(socket: Socket) -> Frames | None:
    try:
        frame = socket.recv(_NOBLOCK, copy=False)
    except zmq.Again:
        return None
    frames = [frame.buffer]
    while frame.more:
        frame = socket.recv(copy=False)
        frames.append(frame.buffer)
    return frames


class Connection:
    """A connection to a dispatcher or a pool. It is never resumed, as they forget a peer that drops.

    ZeroMQ would dial again and send what is queued, to be refused as a stranger's. To forestall that,
    call `check` as soon as `monitor` is readable.
    """

    def __init__(
        self,
        context: Context,
        endpoint: str,
        key: Key,
        *,
        timeout_s: float = ANSWER_TIMEOUT_S,
        dial_timeout_s: float | None = None,
    ) -> None:
        """`timeout_s` is for the first answer. `dial_timeout_s` gives up sooner on a port that is shut."""
        self.endpoint = endpoint
        self.heard_at: float | None = None
        self._key = key
        self._timeout_s = timeout_s
        self._dial_timeout_s = dial_timeout_s or timeout_s
        self._listening_since = self._checked_at = time.monotonic()
        self._accepted = False
        self._secured = self._dropped = False
        self._descriptor: tuple[int, int] | None = None  # ZeroMQ's own, with its inode.
        drop_in_forks(self)
        self.socket = new_socket(context, zmq.DEALER, endpoint)
        self.socket.curve_secretkey = key.curve_secret
        self.socket.curve_publickey = self.socket.curve_serverkey = key.curve_public
        self.socket.sndtimeo = 0
        self.socket.reconnect_ivl = 10
        self.socket.reconnect_ivl_max = 20 if endpoint.startswith("ipc") else 250
        self.monitor = self.socket.get_monitor_socket(
            zmq.EVENT_CONNECTED
            | zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_DISCONNECTED
            | _HANDSHAKE_FAILURES,
            addr=f"inproc://monitor-{id(self)}-{time.monotonic_ns()}",
        )
        try:
            self.socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise UnreachableError(f"cannot connect to {endpoint}: {error}") from error

    def drop_inherited(self) -> None:
        """Close the descriptor directly. A fork has none of ZeroMQ's threads, so it cannot use the socket."""
        with contextlib.suppress(OSError):
            if self._descriptor is not None and os.fstat(self._descriptor[0]).st_ino == self._descriptor[1]:
                os.close(self._descriptor[0])

    @property
    def silent_s(self) -> float:
        """How long the far side had been silent at the last `check`, not counting this process's pauses."""
        return self._checked_at - max(self.heard_at or 0, self._listening_since)

    def send(self, message: Message, frames: Sequence[Frame] = ()) -> None:
        # The queue has no limit, so only a connection that ZeroMQ has ended refuses a message.
        with contextlib.suppress(zmq.Again):  # The next `check` says why it ended.
            send_frames(self.socket, wire.encode(message), frames)

    def receive(self) -> tuple[Message, Frames] | None:
        frames = receive_frames(self.socket)
        if frames is None:
            return None
        self.heard_at = time.monotonic()
        try:
            message = wire.decode(frames[0])
        except VersionError as error:
            raise VersionError(f"cannot use the Feedline server at {self.endpoint}: {error}") from None
        if isinstance(message, Refused):
            raise ServiceError(f"the Feedline server at {self.endpoint} refused: {message.reason}")
        return message, frames[1:]

    def check(self, silence_s: float | None = None) -> None:
        """Raise if the connection failed or dropped, or if the far side is silent for too long."""
        while is_readable(self.monitor):
            report = parse_monitor_message(self.monitor.recv_multipart())
            event = report["event"]
            if event == zmq.EVENT_CONNECTED:
                self._accepted = True
                with contextlib.suppress(OSError):
                    self._descriptor = report["value"], os.fstat(report["value"]).st_ino
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._secured = True
            elif self._secured:
                self._dropped = True
                raise UnreachableError(f"the connection to {self.endpoint} was lost")
            else:
                raise AuthenticationError(
                    self._key.missing
                    or f"the server at {self.endpoint} did not accept the key from {self._key.origin}. "
                    "Use a copy of the key file that `feedline serve` names when it starts, "
                    "and check that the port is Feedline's"
                )
        now = time.monotonic()
        if now - self._checked_at > OWN_PAUSE_S:
            self._listening_since = now
        self._checked_at = now
        first_limit_s = self._timeout_s if self._accepted else self._dial_timeout_s
        limit_s = first_limit_s if self.heard_at is None else silence_s
        if limit_s is None or self.silent_s < limit_s or is_readable(self.socket):
            return
        if self.heard_at is not None:
            raise UnreachableError(
                f"{self.endpoint} has been silent for {limit_s:.0f} s: it is frozen, or the network is down"
            )
        if self._accepted:
            raise UnreachableError(
                f"{self.endpoint} took the connection but has not answered for {limit_s:.0f} s: "
                "it is frozen, out of file descriptors (its log would say so), or not a Feedline server"
            )
        raise UnreachableError(
            f"no Feedline server at {self.endpoint}: start one with `feedline serve`, or check the address"
        )

    def ask(self, question: Message) -> Message:
        """Send the first message and wait for its answer."""
        self.send(question)
        while (answer := self.receive()) is None:
            self.check()
            self.socket.poll(50)
        return answer[0]

    def close(self, *, flush: bool = False) -> None:
        self._descriptor = None
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(_GOODBYE_MS if flush and self._secured and not self._dropped else 0)
