"""Keeps a session linked to each pool that the dispatcher lists."""

from __future__ import annotations

import errno
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from ..protocol import messages as m
from ..protocol.errors import MalformedMessageError, UnreachableError, VersionError
from .links import Link, Payload

log = logging.getLogger("feedline")

_RETRY_S = 1.0
# Lanes stay where they first land, so the quickest pool waits this long for the others.
_GATHER_S = 0.5
# Longer than the dispatcher takes to strike a dead pool off its list.
_GIVE_UP_S = 9.0


@dataclass
class _Entry:
    info: m.PoolInfo
    listed_at: float
    link: Link | None = None
    retry_at: float = 0.0
    failing_since: float | None = None
    failure: str = ""
    reported: bool = False


class PoolSet:
    def __init__(
        self,
        *,
        session: str,
        poller: zmq.Poller,
        open_link: Callable[[m.PoolInfo], Link],
        on_message: Callable[[Link, m.Message, Payload], None],
        on_reach: Callable[[tuple[str, ...], bool], None],
    ) -> None:
        """`on_reach` gets the attached pools whenever they change, and whether one was lost."""
        self.attached: tuple[tuple[m.PoolInfo, str], ...] = ()  # With the transport. Any thread may read it.
        self._session = session
        self._poller = poller
        self._open_link = open_link
        self._on_message = on_message
        self._on_reach = on_reach
        self._entries: dict[str, _Entry] = {}
        self._unannounced = False

    def update(self, pools: tuple[m.PoolInfo, ...]) -> None:
        for gone in self._entries.keys() - {pool.id for pool in pools}:
            self._unlink(self._entries.pop(gone))
        for pool in pools:
            self._entries.setdefault(pool.id, _Entry(pool, time.monotonic()))
        self.check()

    def serve(self, readable: dict[object, int]) -> None:
        for entry in self._entries.values():
            if entry.link is not None:
                try:
                    entry.link.return_slots()
                    if entry.link.pollable in readable:
                        self._read(entry, entry.link)
                except (OSError, MalformedMessageError) as error:
                    self._fail(entry, error)

    def check(self) -> None:
        now = time.monotonic()
        for entry in self._entries.values():
            try:
                if entry.link is not None:
                    entry.link.check()
                elif now >= entry.retry_at:
                    entry.link = self._open_link(entry.info)
                    self._poller.register(entry.link.pollable, zmq.POLLIN)
                    entry.link.send(m.Attach(self._session))
            except OSError as error:
                self._fail(entry, error)
            if self._is_hopeless(entry) and not entry.reported and self.attached:
                entry.reported = True
                log.warning("going on without %s", entry.failure)
        self._announce_newcomers()

    def hopeless(self) -> UnreachableError | None:
        """The error to give when pools exist and none can be used."""
        if not self._entries or not all(map(self._is_hopeless, self._entries.values())):
            return None
        return UnreachableError(f"cannot use {'; nor '.join(e.failure for e in self._entries.values())}")

    @staticmethod
    def _is_hopeless(entry: _Entry) -> bool:
        return entry.failing_since is not None and time.monotonic() - entry.failing_since > _GIVE_UP_S

    def _read(self, entry: _Entry, link: Link) -> None:
        for message, payload in link.receive():
            if not isinstance(message, m.Attached):
                self._on_message(link, message, payload)
            elif message.pool == entry.info.id:
                link.attached = True
                entry.failing_since, entry.reported = None, False
                self._unannounced = True
                self._announce_newcomers()
            else:
                raise UnreachableError("another pool answers at its address")

    def _fail(self, entry: _Entry, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise error  # This process's own trouble, which no other pool would cure.
        now = time.monotonic()
        entry.failure = f"the pool {entry.info.name}: {error}"
        entry.failing_since = -math.inf if isinstance(error, VersionError) else entry.failing_since or now
        entry.retry_at = now + _RETRY_S
        self._unlink(entry)

    def _unlink(self, entry: _Entry) -> None:
        link, entry.link = entry.link, None
        if link is not None:
            self._poller.unregister(link.pollable)
            link.close()
            if link.attached:
                self._announce(lost=True)

    def _announce_newcomers(self) -> None:
        attaching = (e for e in self._entries.values() if e.link and not e.link.attached)
        if self._unannounced and all(time.monotonic() - e.listed_at > _GATHER_S for e in attaching):
            self._announce(lost=False)

    def _announce(self, *, lost: bool) -> None:
        self._unannounced = False
        entries = self._entries.values()
        self.attached = tuple((e.info, e.link.transport) for e in entries if e.link and e.link.attached)
        self._on_reach(tuple(info.id for info, _ in self.attached), lost)
