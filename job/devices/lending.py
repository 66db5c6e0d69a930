"""Keeps a batch's device memory from being reused while the trainer's queued work may still read it.

A trainer drops a batch as soon as it has queued the last work that reads it, on whichever stream. The
memory is then held until an event, recorded on all streams, has passed. That event is only polled.
"""

from __future__ import annotations

import weakref
from collections import deque

from .device import Device, Event
from .libraries import Memory

# How many batches' dropped memory is held. A host that is further ahead of its GPU waits for the oldest.
_HELD_BATCHES = 8


class Lender:
    """One for each device. Its finalizers call nothing of CUDA's, so any thread may run them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._dropped: deque[Memory] = deque()
        self._waiting: deque[tuple[Event, list[Memory]]] = deque()
        self._most_dropped = 0  # 0 while no loader is there to poll, so that nothing is held for ever.
        self._freed_early = False

    def lend(self, memory: Memory) -> Memory:
        """The same bytes, to be the owner of all the trainer's views of them."""
        lent = Memory(memory.address)
        weakref.finalize(lent, self._take_back, memory).atexit = False
        return lent

    def _take_back(self, memory: Memory) -> None:
        if len(self._dropped) < self._most_dropped:
            self._dropped.append(memory)
        else:
            self._freed_early = True

    def reclaim(self, arrays_per_batch: int) -> None:
        """Free what no stream can be reading. Call it before allocating for a batch."""
        self._most_dropped = max(self._most_dropped, _HELD_BATCHES * arrays_per_batch)
        if dropped := [self._dropped.popleft() for _ in range(len(self._dropped))]:
            self._waiting.append((self._device.record_on_all_streams(), dropped))
        while self._waiting and (len(self._waiting) > _HELD_BATCHES or self._waiting[0][0].done()):
            self._waiting[0][0].wait()
            self._waiting.popleft()

    def guard_writes(self) -> None:
        """Call between allocating and writing, as the allocator may have given out what was freed early."""
        if self._freed_early:
            self._freed_early = False
            self._device.queue_wait(self._device.record_on_all_streams())

    def free_all(self) -> bool:
        """Give the allocator all that is held, as the last loader has gone or memory is short.

        Returns whether there was any.
        """
        self._most_dropped = 0
        if not (self._dropped or self._waiting):
            return False
        self._freed_early = True
        self._dropped, self._waiting = deque(), deque()
        return True
