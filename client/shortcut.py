"""Lends the trainer's thread the link to a pool on its own machine, so that a batch wakes no other thread.

The session's thread lends it only while it sleeps. Anything but a plain batch is left for that thread.
A *step* is one read or write by the trainer. An exception in the middle of one, such as Ctrl-C, may have
cut a message in two, so the link is then opened anew and the unanswered tasks are sent again.
"""

from __future__ import annotations

import select
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..protocol import messages as m
from ..protocol.channel import is_socket_failure
from ..protocol.errors import MalformedMessageError
from .bell import Bell
from .conversation import Conversation
from .links import LocalLink
from .run import Run


class _Way(NamedTuple):
    run: Run
    link: LocalLink
    poll: select.poll  # Of the link and the bell.


class Shortcut:
    def __init__(self, talk: Conversation, wake_session: Callable[[], None]) -> None:
        self._talk = talk
        self._wake_session = wake_session
        self._lock = threading.Lock()  # Held by the trainer for each step, and by the session to recall.
        self._lent: _Way | None = None  # Only the session's thread uses this.
        self._open: _Way | None = None  # The same, for as long as the trainer may use it.
        self._in_step = False  # Left set by a step that did not finish.
        self._fault: Exception | None = None  # The link's own, if that is why.
        self._bell = Bell()  # The session rings it for the trainer.

    # For the session's thread

    def lend(self, run: Run | None, link: LocalLink | None) -> None:
        """Call before each sleep. Whoever waits looks again, as batches may now come another way."""
        earlier, self._lent = self._lent, None
        if earlier is not None:
            earlier.run.shortcut = None
        if run is not None and link is not None:
            poll = select.poll()
            for descriptor in (link.fileno(), self._bell.descriptor):
                poll.register(descriptor, select.POLLIN)
            self._open = self._lent = _Way(run, link, poll)
            run.shortcut = self
            run.notify()
        if earlier is not None:
            self._bell.ring()

    def recall(self) -> None:
        """Call on waking, before anything else touches the conversation."""
        with self._lock:
            self._open = None
        if self._lent is None:
            return
        pools, link, fault, was_cut_short = self._talk.pools, self._lent.link, self._fault, self._in_step
        self._fault, self._in_step = None, False
        if fault is not None:
            pools.drop(link, fault)
        elif was_cut_short:
            pools.reopen(link)
        else:
            pools.read(link)

    def end(self) -> None:
        self.lend(None, None)
        self._bell.stop_ringing()

    # For the trainer's thread

    def submit(self, task: m.Task) -> bool:
        """Returns whether it took the task."""
        with self._lock:
            way = self._open
            if way is None or self._in_step or way.run.spec.run != task.run:
                return False
            if not way.link.can_carry(task) or not self._talk.has_room(way.run):
                return False
            self._in_step = True
            try:
                self._talk.submit_by(way.link, task)
            except OSError as error:
                self._fail(error)
                return True
            self._in_step = False
            if way.link.is_backed_up:
                self._hand_back()
            return True

    def wait(self, run: Run, timeout_s: float) -> bool:
        """Sleep until the pool or the session has news, and take it. Returns False if the way is shut."""
        if self._in_step:
            self._wake_session()
            return False
        way = self._open
        if way is None or way.run is not run:
            return False
        for descriptor, _ in way.poll.poll(timeout_s * 1000):
            if descriptor == self._bell.descriptor:
                self._bell.silence()
            else:
                self._read(way)
        return True

    def _read(self, way: _Way) -> None:
        with self._lock:
            if way is not self._open or self._in_step:
                return
            link, self._in_step = way.link, True
            try:
                for message, payload in link.unpack(link.read_once()):
                    if link.unread or not self._talk.take_plain(link, message, payload):
                        link.unread.append((message, payload))
            except (OSError, MalformedMessageError) as error:
                self._fail(error)
                return
            self._in_step = False
            if link.unread:
                self._hand_back()

    def _fail(self, error: OSError | MalformedMessageError) -> None:
        if isinstance(error, OSError) and not is_socket_failure(error):
            raise error
        self._fault = error
        self._hand_back()

    def _hand_back(self) -> None:
        self._open = None
        self._wake_session()

    def close(self) -> None:
        self._bell.stop_listening()
