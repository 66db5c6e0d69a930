"""Lends the trainer's thread the link to a pool on its own machine, so that a batch wakes no other thread.

The session's thread lends it only while it sleeps. Anything but a plain batch is left for that thread.
An exception in the middle of a step, such as Ctrl-C, costs the link: the tasks are then sent again.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from collections.abc import Callable

from ..protocol import messages as m
from ..protocol.errors import MalformedMessageError
from .conversation import Conversation
from .links import LocalLink
from .run import Run


class Shortcut:
    def __init__(self, talk: Conversation, wake_session: Callable[[], None]) -> None:
        self._talk = talk
        self._wake_session = wake_session
        self._lock = threading.Lock()  # Held by the trainer for each step, and by the session to recall.
        self._run: Run | None = None
        self._link: LocalLink | None = None
        self._is_open = self._in_step = False
        self._fault: Exception | None = None
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_number = self._bell.fileno()  # `close` may come before the session's thread has ended.
        self._bell.setblocking(False)
        self._bell_pull.setblocking(False)

    # For the session's thread

    def lend(self, way: tuple[Run, LocalLink] | None) -> None:
        """Call before each sleep. Whoever waits looks again, as batches may now come another way."""
        earlier = self._run
        self._run, self._link = way or (None, None)
        if earlier is not None and earlier is not self._run:
            earlier.shortcut = None
        if way is not None:
            run, link = way
            self._poll = select.poll()
            for watched in (link.fileno(), self._bell_number):
                self._poll.register(watched, select.POLLIN)
            self._is_open, run.shortcut = True, self
            run.notify()
        if earlier is not None:
            with contextlib.suppress(OSError):
                self._bell_pull.send(b"\0")

    def recall(self) -> None:
        """Call on waking, before anything else touches the conversation."""
        with self._lock:
            self._is_open = False
        fault, self._fault = self._fault, None
        if self._in_step:
            self._in_step = False
            fault = fault or InterruptedError("the trainer was interrupted as it used the link")
        if self._link is not None and fault is not None:
            self._talk.pools.drop(self._link, fault)
        elif self._link is not None:
            self._talk.pools.read(self._link)

    # For the trainer's thread

    def submit(self, task: m.Task) -> bool:
        """Returns whether it took the task."""
        with self._lock:
            link, run = self._link, self._run
            if not self._is_open or self._in_step or not link or not run or run.spec.run != task.run:
                return False
            if not link.can_carry(task) or not self._talk.has_room(run):
                return False
            self._in_step = True
            try:
                self._talk.submit_by(link, task)
                self._in_step = False
            except OSError as error:
                self._fault = error
            if self._in_step or link.is_backed_up:
                self._hand_back()
            return True

    def wait(self, run: Run, timeout_s: float) -> bool:
        """Sleep until the pool or the session has news, and take it. Returns False if the way is shut."""
        if self._in_step:
            self._hand_back()
        if not self._is_open or self._run is not run:
            return False
        for descriptor, _ in self._poll.poll(timeout_s * 1000):
            if descriptor != self._bell_number:
                self._read(run)
            else:
                with contextlib.suppress(OSError):
                    self._bell.recv(4096)
        return True

    def _read(self, run: Run) -> None:
        with self._lock:
            link = self._link
            if not self._is_open or self._in_step or link is None or self._run is not run:
                return
            self._in_step = True
            try:
                for message, payload in link.unpack(link.read_once()):
                    if link.unread or not self._talk.take_plain(link, message, payload):
                        link.unread.append((message, payload))
                self._in_step = False
            except (OSError, MalformedMessageError) as error:
                self._fault = error
            if self._in_step or link.unread:
                self._hand_back()

    def _hand_back(self) -> None:
        self._is_open = False
        self._wake_session()

    def close(self) -> None:
        self._bell.close()
        self._bell_pull.close()
