"""How a pool reaches trainers: by descriptors on this machine, by ZeroMQ frames from any other."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from ..protocol import messages as m
from ..protocol import segments
from ..protocol.connection import Frames
from ..protocol.keys import Key
from .listener import Listener
from .loop import AsyncChannel, Ticker
from .slots import Slot, Slots

log = logging.getLogger("feedline.server")

_PING_INTERVAL_S = 1.0


class Events(Protocol):
    def on_attach(self, outlet: Outlet, session: str) -> None: ...
    def on_detach(self, outlet: Outlet) -> None: ...
    def on_job(self, digest: str, job: int | OSError) -> None: ...
    def on_slot_dropped(self, outlet: Outlet, slot_id: int) -> None: ...


class Outlet(ABC):
    """One trainer's link to this pool."""

    def __init__(self, events: Events) -> None:
        self.slots = Slots(lambda slot_id: events.on_slot_dropped(self, slot_id))

    @abstractmethod
    def send(self, message: m.Message) -> None: ...

    @abstractmethod
    def deliver(self, task: m.Task, result: m.Result, slot: Slot) -> None:
        """Send the result, and take over its slot."""


class _LocalOutlet(Outlet):
    def __init__(self, connected: socket.socket, events: Events, on_lost: Callable[[Outlet], None]) -> None:
        super().__init__(events)
        self._events = events
        self.channel = AsyncChannel(connected, self._on_message, lambda: on_lost(self))

    def _on_message(self, message: m.Message, descriptor: int | None) -> None:
        if isinstance(message, m.Release):
            self.slots.release(message.slot, reusable=message.reusable)
        elif isinstance(message, m.Attach):
            self._events.on_attach(self, message.session)
        elif isinstance(message, m.JobBytes) and descriptor is not None:
            self._events.on_job(message.digest, descriptor)

    def send(self, message: m.Message) -> None:
        self.channel.send(message)

    def deliver(self, task: m.Task, result: m.Result, slot: Slot) -> None:
        if result.value.sizes and not self.channel.closed:
            self.channel.send(m.Batch(task.run, task.number, result, slot.id), slot.descriptor)
            self.slots.lend(slot)
        else:
            self.slots.put_back(slot)
            self.channel.send(m.Batch(task.run, task.number, result, None))


class _RemoteOutlet(Outlet):
    def __init__(self, listener: Listener, peer: bytes, events: Events) -> None:
        super().__init__(events)
        self._listener = listener
        self._peer = peer

    def send(self, message: m.Message) -> None:
        self._listener.send(self._peer, message)

    def deliver(self, task: m.Task, result: m.Result, slot: Slot) -> None:
        frames = segments.read_frames(slot.descriptor, result.value.extent)
        self._listener.send(self._peer, m.Batch(task.run, task.number, result, None), frames)
        self.slots.put_back(slot)


class Outlets:
    """Accepts trainers on a Unix socket in `folder` and, if given one, on a TCP endpoint."""

    def __init__(self, folder: str, endpoint: str | None, key: Key, events: Events) -> None:
        self._events = events
        self._local: set[Outlet] = set()
        self._remote: dict[bytes, Outlet] = {}
        self.local_path = os.path.join(folder, "pool")
        self.port = 0
        self._loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            self._unix = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._unix.bind(self.local_path)
            self._unix.listen(socket.SOMAXCONN)
            self._unix.setblocking(False)
            self._loop.add_reader(self._unix.fileno(), self._accept)
            stack.callback(self._loop.remove_reader, self._unix.fileno())
            if endpoint is not None:
                self._listener = Listener(endpoint, key, self._on_remote_message)
                stack.callback(self._listener.close)
                self.port = self._listener.port
            stack.callback(Ticker(_PING_INTERVAL_S, self._tick).close)
            self._resources = stack.pop_all()

    def is_local(self, outlet: Outlet) -> bool:
        return outlet in self._local

    def _accept(self) -> None:
        try:
            connected, _ = self._unix.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot take another trainer: %s", error)
            self._loop.remove_reader(self._unix.fileno())  # Until the next tick.
            return
        self._local.add(_LocalOutlet(connected, self._events, self._detach))

    def _on_remote_message(self, peer: bytes, message: m.Message, frames: Frames) -> None:
        if isinstance(message, m.Attach) and peer not in self._remote:
            self._remote[peer] = _RemoteOutlet(self._listener, peer, self._events)
            self._events.on_attach(self._remote[peer], message.session)
        elif isinstance(message, m.JobBytes) and peer in self._remote:
            # Gigabytes take long enough to copy that the dispatcher would give this pool up.
            copy = self._loop.run_in_executor(None, segments.create_holding, "job", frames)
            copy.add_done_callback(functools.partial(self._on_job_copied, message.digest))
        elif isinstance(message, m.Goodbye) and peer in self._remote:
            self._detach(self._remote.pop(peer))
        else:
            self._listener.send(peer, m.Refused("this is a pool's port: use the dispatcher's address"))

    def _on_job_copied(self, digest: str, copy: asyncio.Future[int]) -> None:
        try:
            self._events.on_job(digest, copy.result())
        except OSError as error:
            self._events.on_job(digest, error)

    def _tick(self) -> None:
        self._loop.add_reader(self._unix.fileno(), self._accept)
        for peer in [peer for peer in self._remote if not self._listener.send(peer, m.Ping())]:
            self._detach(self._remote.pop(peer))
        for outlet in [*self._local, *self._remote.values()]:
            outlet.slots.expire()

    def _detach(self, outlet: Outlet) -> None:
        self._local.discard(outlet)
        self._events.on_detach(outlet)
        outlet.slots.close()

    def close(self) -> None:
        self._resources.close()
