"""One loader's conversation with a service, on a thread that owns every socket.

The trainer's thread only queues commands and reads arrivals, so neither Ctrl-C nor a finalizer can
cut a message in two, and a long training step never looks like a dead trainer.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from queue import SimpleQueue

import zmq

from ..job.failures import fresh
from ..protocol import messages as m
from ..protocol.connection import Connection, Context
from ..protocol.errors import MalformedMessageError, ServiceError
from .links import Link, Payload, open_link
from .pool_set import PoolSet
from .run import LanesLostError, Run
from .targets import Target
from .worker_device import Backend

log = logging.getLogger("feedline")

_TICK_S = 0.1
_RECONNECT_S = 60.0
_MAX_FRUITLESS_CONNECTIONS = 5
_CLOSE_TIMEOUT_S = 2.0

_Command = Run | m.Task | m.Close | m.Goodbye


class Session:
    def __init__(self, target: Target, *, tcp: bool, backend: Backend) -> None:
        self.backend = backend
        self.id = secrets.token_hex(8)
        self._pid = os.getpid()
        self.failure: BaseException | None = None
        self.closed = False
        self._target = target
        self._runs: dict[str, Run] = {}
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._settled = threading.Event()  # The first connection has succeeded or failed.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._context: Context = zmq.Context()
        self._poller = zmq.Poller()
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        self._dispatcher: Connection | None = None
        self._lost_at: float | None = None
        self._fruitless_connections = 0
        self._pools = PoolSet(
            session=self.id,
            poller=self._poller,
            open_link=lambda pool: open_link(pool, target, self._context, tcp=tcp),
            on_message=self._on_pool_message,
            on_reach=self._on_reach,
        )
        self._thread = threading.Thread(target=self._main, name="feedline-session", daemon=True)
        self._thread.start()

    # For the trainer's threads

    @property
    def owned_here(self) -> bool:
        """False in a forked child, which has the sockets but not the thread."""
        return self._pid == os.getpid()

    @property
    def usable(self) -> bool:
        return self.failure is None and self.owned_here

    @property
    def pools(self) -> tuple[tuple[m.PoolInfo, str], ...]:
        """The attached pools, each with its transport."""
        return self._pools.attached

    def wait_until_connected(self) -> None:
        self._settled.wait()
        if self.failure is not None:
            raise fresh(self.failure)

    def post(self, *commands: _Command) -> None:
        """Safe in a finalizer. It does nothing in a forked child."""
        if self.owned_here:
            for command in commands:
                self._commands.put(command)
            with contextlib.suppress(OSError):  # Already awake, or finished.
                self._wake_writer.send(b"\0")

    def close(self) -> None:
        self.closed = True
        self.post(m.Goodbye())
        if self.owned_here and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_TIMEOUT_S)
        # Not on the session's thread, which may end while the trainer's is about to write.
        self._wake_writer.close()

    # The session's own thread

    def _main(self) -> None:
        failure: BaseException = RuntimeError("the loader was closed")
        try:
            self._serve()
        except BaseException as error:
            failure = error
        self.failure = failure
        self._settled.set()
        for run in self._runs.values():
            run.fail(failure)
        self._runs.clear()
        self._disconnect()
        self._context.term()
        self._wake_reader.close()

    def _serve(self) -> None:
        next_tick = 0.0
        while True:
            try:
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + _TICK_S
                    self._tick()
                readable = dict(self._poller.poll(int(_TICK_S * 1000)))
                self._pools.serve(readable)  # First, so that released slots are free for new tasks.
                if self._wake_reader.fileno() in readable and not self._obey():
                    return
                if self._dispatcher is not None and self._dispatcher.socket in readable:
                    self._read_dispatcher(self._dispatcher)
            except (ServiceError, MalformedMessageError) as error:
                self._recover(error)

    def _tick(self) -> None:
        if self._dispatcher is None:
            self._connect()
        else:
            self._target.check(self._dispatcher)
        self._pools.check()
        if error := self._pools.hopeless():
            for run in self._runs.values():
                run.fail(error)

    def _connect(self) -> None:
        self._dispatcher = self._target.connect(self._context)
        self._poller.register(self._dispatcher.socket, zmq.POLLIN)
        self._tell(m.Hello(self.id, f"{socket.gethostname()}/{self._pid}"))
        for run in self._runs.values():
            self._tell(run.spec)
        self._resubmit()

    def _disconnect(self) -> None:
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            dispatcher.send(m.Goodbye())
            self._poller.unregister(dispatcher.socket)
            dispatcher.close(flush=True)
        self._pools.update(())

    def _recover(self, error: Exception) -> None:
        """Dial again if there is work to save. A first failure is raised, being most likely a mistake."""
        if not self._settled.is_set() or not self._runs or self._target.retired:
            raise error
        if self._lost_at is None:
            self._lost_at = time.monotonic()
            self._fruitless_connections += 1
            log.warning("%s; connecting again", error)
        if (
            time.monotonic() - self._lost_at > _RECONNECT_S
            or self._fruitless_connections > _MAX_FRUITLESS_CONNECTIONS
        ):
            raise error
        for run in self._runs.values():
            if run.has_lanes:
                run.fail(LanesLostError(str(error)))
        self._disconnect()

    def _tell(self, message: m.Message) -> None:
        if self._dispatcher is not None:
            self._dispatcher.send(message)

    def _resubmit(self) -> None:
        """The dispatcher ignores the tasks that it still has. A lane's must never run twice."""
        for run in self._runs.values():
            if not run.has_lanes:
                for task in run.pending.values():
                    self._tell(task)

    def _obey(self) -> bool:
        self._wake_reader.recv(4096)
        while not self._commands.empty():
            command = self._commands.get()
            if isinstance(command, m.Task):
                run = self._runs.get(command.run)
                if run is not None and run.failure is None:
                    run.pending[command.number] = command
                    self._tell(command)
            elif isinstance(command, Run):
                self._runs[command.spec.run] = command
                self._tell(command.spec)
                if self._dispatcher is None and command.has_lanes:
                    command.fail(LanesLostError("the connection to the service was lost"))
            elif isinstance(command, m.Close):
                if run := self._runs.pop(command.run, None):
                    run.arrived.clear()
                self._tell(command)
            else:
                return False
        return True

    def _read_dispatcher(self, dispatcher: Connection) -> None:
        message, _ = dispatcher.receive() or (None, None)
        if isinstance(message, m.Pools):
            self._lost_at = None
            self._pools.update(self.backend.matching(message.pools))
            self._settled.set()
        elif isinstance(message, m.Abandoned) and (run := self._runs.get(message.run)):
            if message.number is None:
                run.fail(LanesLostError(message.reason, message.crashed))
            else:
                run.abandon(message.number, message.reason)

    def _on_reach(self, pools: tuple[str, ...], lost: bool) -> None:
        self._tell(m.Reach(pools))
        if lost:
            self._resubmit()
        for run in self._runs.values():
            run.notify()

    def _on_pool_message(self, link: Link, message: m.Message, payload: Payload) -> None:
        if isinstance(message, m.Batch) and (run := self._runs.get(message.run)):
            self._fruitless_connections = 0
            run.receive(message, payload)
        elif isinstance(message, m.Working) and (run := self._runs.get(message.run)):
            run.working = True
            run.notify()
        elif isinstance(message, m.NeedJob):
            for run in self._runs.values():
                if run.spec.digest == message.digest:
                    link.send_job(run.shipment.snapshot)
                    break
