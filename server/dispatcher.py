"""The scheduler's shell: it moves messages, and notices peers that are gone."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from ..protocol import messages as m
from ..protocol.connection import OWN_PAUSE_S, Frames
from ..protocol.keys import Key
from .listener import Listener
from .loop import Ticker
from .scheduler import Peer, Scheduler

log = logging.getLogger("feedline.server")

PING_INTERVAL_S = 1.0
POOL_SILENCE_S = 7.0
_TRAINER_VANISHED_S = 20

_OWN_POOL: Peer = b"own pool"


class Dispatcher:
    def __init__(self, endpoint: str, key: Key) -> None:
        self._scheduler = Scheduler()
        self._pools_heard_at: dict[Peer, float] = {}
        self._own_pool: Callable[[m.Message], None] | None = None
        self._loop = asyncio.get_running_loop()
        self.listener = Listener(endpoint, key, self._on_message, unacknowledged_s=_TRAINER_VANISHED_S)
        self._looked_at = time.monotonic()
        self._ticker = Ticker(PING_INTERVAL_S, self._look_for_the_gone)

    def connect_own_pool(self, deliver: Callable[[m.Message], None]) -> Callable[[m.Message], None]:
        """Link a pool in this process without a socket. Returns the function that it sends with."""
        self._own_pool = deliver
        return lambda message: self._handle(_OWN_POOL, message)

    def _on_message(self, peer: Peer, message: m.Message, _: Frames) -> None:
        self._handle(peer, message)
        if self._scheduler.is_pool(peer):
            self._pools_heard_at[peer] = time.monotonic()
        if isinstance(message, m.Register):
            log.info("pool %r joined with %d workers", message.pool.name, message.pool.workers)
        elif isinstance(message, m.Hello):
            log.info("trainer %r connected", message.name)

    def _handle(self, peer: Peer, message: m.Message) -> None:
        outbox = deque(self._scheduler.handle(peer, message))
        while outbox:
            peer, message = outbox.popleft()
            if peer == _OWN_POOL and self._own_pool is not None:
                self._loop.call_soon(self._own_pool, message)
            elif not self.listener.send(peer, message):
                outbox.extend(self._scheduler.handle(peer, m.Goodbye()))

    def _look_for_the_gone(self) -> None:
        # A trainer may stall for as long as it likes, so only a closed connection counts against it.
        for peer in self._scheduler.peers:
            if peer != _OWN_POOL and not self.listener.send(peer, m.Ping()):
                self._handle(peer, m.Goodbye())
        now = time.monotonic()
        if now - self._looked_at > OWN_PAUSE_S:
            self._pools_heard_at = dict.fromkeys(self._pools_heard_at, now)
        self._looked_at = now
        for peer, heard_at in list(self._pools_heard_at.items()):
            if now - heard_at > POOL_SILENCE_S:
                self._handle(peer, m.Goodbye())
            if not self._scheduler.is_pool(peer):
                log.info("a pool is gone; its tasks go to the others")
                del self._pools_heard_at[peer]

    def close(self) -> None:
        self._ticker.close()
        self.listener.close()
