"""Lightning saves and loads a loader's state unasked, and only its loop knows what has been trained on.

It ends an epoch by count, without seeing StopIteration. It reads one batch ahead of a loader with no length.
It leaves the state unloaded if the checkpoint is from an epoch's end. It has no hook for any of this, so the
loop is found among the callers. One whose attributes have changed is treated like any other caller.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_MAX_DEPTH = 24


class Consumed(NamedTuple):
    whole_epoch: bool = False
    all_but_one: bool = False


def consumed_by_lightning() -> Consumed:
    """Of the batches that were yielded, if it is Lightning that asks for the state."""
    loop = _calling_loop("on_save_checkpoint")
    progress = getattr(getattr(loop, "epoch_loop", None), "batch_progress", None)
    fetcher = getattr(loop, "_data_fetcher", None)  # It is gone once `fit` has returned.
    ahead = getattr(fetcher, "batches", ()) if fetcher else math.isinf(getattr(loop, "max_batches", 0))
    return Consumed(bool(getattr(progress, "is_last_batch", False)), bool(ahead))


def is_lightning_loading() -> bool:
    return _calling_loop("setup_data") is not None


def state_left_by_lightning(loader: object) -> Any:
    """The loader's state in the checkpoint that Lightning is resuming, if it has not loaded it."""
    loop = _calling_loop("setup_data")
    states = getattr(loop, "_combined_loader_states_to_load", None)
    if not states or not getattr(loop, "is_resuming", False):
        return None
    loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
    stateful = [each for each in loaders if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]
    if len(stateful) != len(states):
        return None
    return next((state for each, state in zip(stateful, states, strict=True) if each is loader), None)


def _calling_loop(method: str) -> Any:
    frame = sys._getframe(1) if any(name in sys.modules for name in _MODULES) else None
    for _ in range(_MAX_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _MODULES:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
