"""The `state_dict` of a user's sampler or stream, taken as often as is cheap."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Any

from .plain import to_plain

log = logging.getLogger("feedline")

_CHEAP_S = 0.002
_PAUSE_FACTOR = 20  # So that a costly state takes a twentieth of the time at most.


def has_own_state(owner: object) -> bool:
    """By its class: a wrapper that forwards unknown names has more state than what it wraps."""
    return all(callable(getattr(type(owner), name, None)) for name in ("state_dict", "load_state_dict"))


class OwnStates:
    def __init__(self) -> None:
        self._last_cost_s = 0.0
        self._due_at = 0.0
        self._unusable = False

    def take_if_due(self, owners: Mapping[str, Any]) -> dict[str, Any] | None:
        return self.take(owners) if owners and time.monotonic() >= self._due_at else None

    def take(self, owners: Mapping[str, Any]) -> dict[str, Any] | None:
        """Each owner's state in plain form. None leaves the place to be found by replay."""
        if self._unusable or not owners:
            return None
        began = time.thread_time()
        try:
            states = {name: to_plain(owner.state_dict()) for name, owner in owners.items()}
        except Exception as error:  # Loading must not depend on a method that only checkpoints need.
            self._unusable = True
            log.info("resuming will replay, as a state_dict() cannot be used: %r", error)
            return None
        # The lesser of two, as one may include an import or a garbage collection.
        cost_s = min(self._last_cost_s, latest_s := time.thread_time() - began)
        self._last_cost_s = latest_s
        if cost_s > _CHEAP_S:
            self._due_at = time.monotonic() + _PAUSE_FACTOR * cost_s
        return states
