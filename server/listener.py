"""The listening end of encrypted ZeroMQ connections. Only holders of the key get through."""

from __future__ import annotations

import hmac
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import zmq
from zmq.utils import z85

from ..protocol import wire
from ..protocol.connection import Context, Frames, new_socket, receive_frames, send_frames
from ..protocol.errors import MalformedMessageError, ServiceError, VersionError
from ..protocol.keys import Key
from ..protocol.messages import Message, Refused
from .loop import SocketWatcher

log = logging.getLogger("feedline.server")


class Listener:
    def __init__(
        self,
        endpoint: str,
        key: Key,
        on_message: Callable[[bytes, Message, Frames], None],
        *,
        unacknowledged_s: int = 0,
    ) -> None:
        """`unacknowledged_s` drops a vanished peer sooner, but also a paused one that is sent much."""
        self._on_message = on_message
        self._allowed = bytes(z85.decode(key.curve_public))
        with ExitStack() as stack:
            # A context of its own: it has its own ZAP handler, and its own thread to encrypt on.
            context: Context = stack.enter_context(zmq.Context())
            # Without this handler, CURVE would admit anyone who knows the public key.
            self._zap = stack.enter_context(context.socket(zmq.REP))
            self._zap.linger = 0
            self._zap.bind("inproc://zeromq.zap.01")
            stack.callback(SocketWatcher(self._zap, self._authenticate).close)

            self._socket = stack.enter_context(new_socket(context, zmq.ROUTER, endpoint))
            self._socket.curve_server = True
            self._socket.curve_secretkey = key.curve_secret
            self._socket.zap_domain = b"feedline"
            self._socket.tcp_maxrt = unacknowledged_s * 1000
            self._socket.router_mandatory = True
            self._socket.maxmsgsize = wire.MAX_MESSAGE_BYTES
            try:
                self._socket.bind(endpoint)
            except zmq.ZMQError as error:
                raise ServiceError(
                    f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}. "
                    "Choose another address with --bind"
                ) from error
            self._watcher = SocketWatcher(self._socket, self._read_one)
            stack.callback(self._watcher.close)
            self._resources = stack.pop_all()

    @property
    def port(self) -> int:
        return int(self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def send(self, peer: bytes, message: Message, frames: Iterable[bytes] = ()) -> bool:
        """Return False if the peer is gone."""
        self._watcher.recheck()
        frames = list(frames)
        try:
            self._socket.send(peer, zmq.SNDMORE | zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        send_frames(self._socket, message, frames)
        return True

    def _read_one(self) -> None:
        frames = receive_frames(self._socket)
        if frames is None:
            return
        peer = bytes(frames[0])
        try:
            message = wire.decode(frames[1])
        except (MalformedMessageError, VersionError) as error:
            log.warning("refused a peer: %s", error)
            self.send(peer, Refused(str(error)))
        else:
            self._on_message(peer, message, frames[2:])

    def _authenticate(self) -> None:
        version, request, _, address, _, mechanism, *credentials = self._zap.recv_multipart()
        allowed = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], self._allowed)
        if not allowed:
            log.warning("refused a connection from %r: wrong key", address.decode(errors="replace"))
        self._zap.send_multipart([version, request, b"200" if allowed else b"400", b"", b"", b""])

    def close(self) -> None:
        self._resources.close()
