"""A trainer's link to one pool, by which the job goes out and batches come in."""

from __future__ import annotations

import os
import socket
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..job.shipping.pack import Snapshot
from ..protocol import messages as m
from ..protocol import segments
from ..protocol.addresses import Address
from ..protocol.channel import Channel
from ..protocol.connection import ANSWER_TIMEOUT_S, Connection, Context, Frames, Socket
from ..protocol.errors import UnreachableError, VersionError
from ..protocol.launch import python_version
from ..protocol.memory import Bytes, aligned_empty
from .loans import Loan, Loans
from .targets import Target

Payload = Loan | Bytes | None


class Link(ABC):
    """Any method may raise OSError, after which the link is of no more use."""

    transport: str
    attached = False

    @property
    @abstractmethod
    def pollable(self) -> Socket | int: ...

    @abstractmethod
    def send(self, message: m.Message) -> None: ...

    @abstractmethod
    def send_job(self, snapshot: Snapshot) -> None: ...

    @abstractmethod
    def receive(self) -> Iterator[tuple[m.Message, Payload]]: ...

    @abstractmethod
    def check(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def return_slots(self) -> None:
        return


class LocalLink(Link):
    transport = "shared memory"

    def __init__(self, connected: socket.socket) -> None:
        self._channel = Channel(connected)
        self._loans = Loans()
        self._deadline = time.monotonic() + ANSWER_TIMEOUT_S

    @property
    def pollable(self) -> int:
        return self._channel.fileno()

    def send(self, message: m.Message) -> None:
        self._channel.send(message)

    def send_job(self, snapshot: Snapshot) -> None:
        self._channel.send(m.JobBytes(snapshot.digest), snapshot.descriptor)

    def receive(self) -> Iterator[tuple[m.Message, Payload]]:
        for message, descriptor in self._channel.receive() or ():
            loan = None
            if isinstance(message, m.Forget):
                self._loans.forget(message.slot)
            elif isinstance(message, m.Batch) and message.slot is not None and descriptor is not None:
                try:
                    loan = self._loans.borrow(message.slot, descriptor, message.result.value.extent)
                finally:
                    os.close(descriptor)
            yield message, loan

    def return_slots(self) -> None:
        while not self._loans.releases.empty():
            self._channel.send(self._loans.releases.get())

    def check(self) -> None:
        self._channel.flush()
        if not self.attached and time.monotonic() > self._deadline:
            raise UnreachableError("it does not answer")

    def close(self) -> None:
        self._channel.close()
        self._loans.close()


class RemoteLink(Link):
    transport = "encrypted TCP"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def pollable(self) -> Socket:
        return self._connection.socket

    def send(self, message: m.Message) -> None:
        self._connection.send(message)

    def send_job(self, snapshot: Snapshot) -> None:
        frames = segments.read_frames(snapshot.descriptor, snapshot.size)
        self._connection.send(m.JobBytes(snapshot.digest), frames)

    def receive(self) -> Iterator[tuple[m.Message, Payload]]:
        if received := self._connection.receive():
            message, frames = received
            yield message, _join(frames) if frames else None

    def check(self) -> None:
        try:
            self._connection.check()
        except UnreachableError:
            raise UnreachableError(
                f"nothing answers at {self._connection.endpoint}. Trainers connect to each pool directly: "
                "open its port, and start it with --advertise HOST if that address is wrong"
            ) from None

    def close(self) -> None:
        self._connection.close()


def _join(frames: Frames) -> Bytes:
    """Received frames are not aligned, so they are copied even when there is only one."""
    memory = aligned_empty(sum(map(len, frames)))
    offset = 0
    for frame in frames:
        memory[offset : offset + len(frame)] = frame
        offset += len(frame)
    return memory


def open_link(pool: m.PoolInfo, target: Target, context: Context, *, tcp: bool) -> Link:
    if pool.python != python_version():
        raise VersionError(
            f"it runs Python {pool.python} and the trainer {python_version()}, "
            "and pickled code does not work across versions"
        )
    if not tcp and (connected := _connect_locally(pool.local_path)):
        return LocalLink(connected)
    if not pool.port:
        raise UnreachableError("its socket is gone")
    return RemoteLink(Connection(context, str(Address(pool.host or target.host, pool.port)), target.key))


def _connect_locally(path: bytes) -> socket.socket | None:
    """Success here is what it means to be on the pool's machine."""
    if os.name != "posix":
        return None
    candidate = socket.socket(socket.AF_UNIX)
    try:
        # This socket takes no key, so it is trusted only in a folder that is this user's alone.
        folder = os.lstat(os.path.dirname(path))
        if folder.st_uid == os.geteuid() and stat.S_IMODE(folder.st_mode) == 0o700:
            candidate.setblocking(False)
            candidate.connect(path)
            return candidate
    except OSError:
        pass
    candidate.close()
    return None
