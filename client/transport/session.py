"""The thread that talks to a service for one loader, and owns every socket.

The trainer's thread queues commands and reads arrivals, so neither Ctrl-C nor a finalizer can cut a message
in two, and a long training step never looks like a dead trainer.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue

import zmq

from ...job.failures import fresh
from ...protocol import messages as m
from ...protocol.channel import NO_SIGPIPE, is_socket_failure
from ...protocol.connection import PULSE_S, Connection, Context, is_readable
from ...protocol.errors import MalformedMessageError, ServiceError
from ...protocol.parts import Frame
from ...protocol.worker_status import GRACE_S
from ...system.descriptors import TO_START, explained, require_spare
from ..devices.worker_device import WorkerDevice
from .dialling import SocketDialler
from .endpoints import Endpoint
from .run import Run
from .session_state import Command, SessionState

log = logging.getLogger("feedline")

_TICK_S = 0.1
_QUIET_TICK_S = 1.25 * PULSE_S  # So that the dispatcher's pulse is all that wakes the thread.
_RECONNECT_S = 60.0
_MAX_FRUITLESS_CONNECTIONS = 5
_MAX_FAILED_STARTS = 4  # Of a private pool, in a row.
_CLOSE_TIMEOUT_S = 2.0
_KILL_S = 0.5  # For a pool to kill the workers that outstay their grace period, and to say so.
_MESSAGES_PER_TURN = 256
_MAX_SOCKETS = 1 << 14  # Each pool takes three, and ZeroMQ's own limit is 1,023.


def _reconnect_timeout_s() -> float:
    text = os.environ.get("FEEDLINE_RECONNECT_TIMEOUT") or _RECONNECT_S
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ValueError(f"FEEDLINE_RECONNECT_TIMEOUT must be a number of seconds, or inf, not {text!r}")


class Session:
    """One loader's connection to a service. Other threads may read `state`, but never change it."""

    def __init__(self, endpoint: Endpoint, worker_device: WorkerDevice) -> None:
        require_spare(TO_START, "the trainer")
        self._reconnect_s = _reconnect_timeout_s()
        self.worker_device = worker_device
        self.id = secrets.token_hex(8)
        self._pid = os.getpid()
        self.failure: BaseException | None = None
        self.closed = False
        self._endpoint = endpoint
        self._commands: SimpleQueue[Command | m.Goodbye] = SimpleQueue()
        self._settled = threading.Event()  # The first connection has succeeded or failed.
        self._wakeup = _WakeupSocket()
        self._context: Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup.descriptor, zmq.POLLIN)
        self._dispatcher: Connection | None = None
        self._lost_at: float | None = None
        self._fruitless_connections = self._answers_when_lost = self._failed_starts = 0
        self._dialler = SocketDialler(self.id, endpoint, self._context, self._poller, self._send)
        self.state = SessionState(self.id, worker_device, self._dialler, time.monotonic)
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

    def wait_until_connected(self) -> None:
        self._settled.wait()
        if self.failure is not None:
            raise fresh(self.failure)

    def post(self, command: Command | m.Goodbye) -> None:
        """Queue a command for the session's thread. Safe in a finalizer, and a no-op in a fork."""
        if self.owned_here:
            self._commands.put(command)
            self._wakeup.wake()

    def close_run(self, run: Run) -> None:
        """End a run. As under torch, this waits while users' code finishes its samples and cleans up."""
        self.post(m.Close(run.spec.run))
        can_answer = self.usable and threading.current_thread() is not self._thread
        if run.spec.runs_user_code and can_answer and not sys.is_finalizing():
            run.ended.wait(GRACE_S + _KILL_S)

    def close(self) -> None:
        self.closed = True
        self.post(m.Goodbye())
        if self.owned_here and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_TIMEOUT_S)
        self._wakeup.close_writer()

    # The session's own thread

    def _main(self) -> None:
        failure: BaseException = RuntimeError("the loader was closed")
        try:
            self._serve()
        except BaseException as error:
            failure = explained(error, "the trainer")
        self.failure = failure
        self._settled.set()
        self.state.end(failure)
        self._hang_up()
        self._context.term()
        self._wakeup.close_reader()

    def _serve(self) -> None:
        next_tick = 0.0
        while True:
            try:
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + _TICK_S
                    self._tick()
                self.state.flush()
                timeout_s = _QUIET_TICK_S if self.state.is_quiet() or self._is_dormant else _TICK_S
                readable = dict(self._poller.poll(int(timeout_s * 1000)))
                self.state.pools.return_slots()  # First, so that they are free for new tasks.
                for link in [link for each in readable if (link := self._dialler.by_socket.get(each))]:
                    self.state.pools.read(link)
                if self._wakeup.descriptor in readable and not self._take_commands():
                    return
                if self._dispatcher is not None and self._dispatcher.socket in readable:
                    self._read_dispatcher(self._dispatcher)
                elif self._dispatcher is not None and self._dispatcher.monitor in readable:
                    self._endpoint.check(self._dispatcher)
            except (ServiceError, MalformedMessageError) as error:
                self._recover(error)

    @property
    def _is_dormant(self) -> bool:
        """Whether a private pool has died between epochs. It is restarted only when there is work."""
        is_idle = self._settled.is_set() and not self.state.has_runs
        return self._dispatcher is None and self._endpoint.restarts and is_idle

    def _tick(self) -> None:
        if self._is_dormant:
            return
        if self._dispatcher is None:
            self._dispatcher = self._endpoint.connect(self._context)
            self._poller.register(self._dispatcher.socket, zmq.POLLIN)
            self._poller.register(self._dispatcher.monitor, zmq.POLLIN)
            self.state.connect(self._send)
        else:
            self._endpoint.check(self._dispatcher)
        self.state.tick()

    def _send(self, message: m.Message, frames: Sequence[Frame]) -> None:
        if self._dispatcher is not None:
            self._dispatcher.send(message, frames)

    def _hang_up(self) -> None:
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher is not None:
            self._poller.unregister(dispatcher.socket)
            self._poller.unregister(dispatcher.monitor)
            dispatcher.close(flush=True)

    def _recover(self, error: Exception) -> None:
        """Dial again if there is work to save. A service's first failure is raised, as a likely mistake."""
        has_work = self._settled.is_set() and self.state.has_runs
        require_spare(1, "the trainer")  # Without one, ZeroMQ cannot dial, and does not say why.
        if self._endpoint.retired or not (has_work or self._endpoint.restarts):
            raise error
        if self._endpoint.restarts and self._dispatcher is not None and self._dispatcher.heard_at is None:
            self._failed_starts += 1
            if self._dispatcher.silent_s >= _RECONNECT_S:  # It is stuck, not dead.
                raise error
            if self._failed_starts >= _MAX_FAILED_STARTS:
                raise ServiceError(f"{error}. It died at each of {self._failed_starts} starts") from error
        if has_work:
            self._count_loss(error)
        self.state.disconnect(str(error))
        self._hang_up()

    def _count_loss(self, error: Exception) -> None:
        """Raise `error` once dialling again is of no more use."""
        if self._lost_at is None:
            self._lost_at = time.monotonic()
            answers = self.state.answers + self.state.trials.findings
            fruitless = self.state.has_pending_tasks and answers == self._answers_when_lost
            self._fruitless_connections = self._fruitless_connections + 1 if fruitless else 1
            self._answers_when_lost = answers
            log.warning("%s; connecting again", error)
        if (
            time.monotonic() - self._lost_at >= self._reconnect_s
            or self._fruitless_connections > _MAX_FRUITLESS_CONNECTIONS
        ):
            raise error

    def _take_commands(self) -> bool:
        self._wakeup.drain()
        while not self._commands.empty():
            command = self._commands.get()
            if isinstance(command, m.Goodbye):
                return False
            self.state.on_command(command)
        return True

    def _read_dispatcher(self, dispatcher: Connection) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not is_readable(dispatcher.socket) or not (received := dispatcher.receive()):
                return
            self.state.on_dispatcher_message(*received)
            if isinstance(received[0], m.Pools):
                self._lost_at, self._failed_starts = None, 0
                self._settled.set()


class _WakeupSocket:
    """Wakes a thread from `poll`. Each side closes its own end, as a closed descriptor may be reused."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.descriptor = self._reader.fileno()

    def wake(self) -> None:
        """Make `descriptor` readable until `drain`. Safe in a finalizer."""
        try:
            self._writer.send(b"\0", NO_SIGPIPE)
        except OSError as error:
            if not is_socket_failure(error):  # Otherwise the socket is full, or its reader has closed.
                raise

    def drain(self) -> None:
        try:
            self._reader.recv(4096)
        except OSError as error:
            if not is_socket_failure(error):
                raise

    def close_writer(self) -> None:
        self._writer.close()

    def close_reader(self) -> None:
        self._reader.close()
