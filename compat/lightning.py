"""Reads from Lightning's fit loop how many of a loader's batches have been trained on.

Lightning saves and loads a loader's state by itself, and the loader alone would get its place wrong:

- Lightning ends an epoch by count, without seeing StopIteration.
- It reads one batch ahead of a loader that has no length.
- It does not load the state if the checkpoint is from an epoch's end.

Lightning has no hook for any of this, so its loop is found on the call stack. If the loop cannot be found or
has changed, a warning says so, and a state that is saved then is marked as inexact.
"""

from __future__ import annotations

import math
import sys
import types
from typing import Any

from ..job.registry import Consumed
from ..state.bytecode import names_in
from .warning import warn

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
_MAX_DEPTH = 24
_UNKNOWN_PROGRESS = "Feedline could not tell how far the release of Lightning that saved it had trained"


def consumed_by_lightning() -> Consumed:
    """How many of the yielded batches have been trained on, if it is Lightning that asks for the state."""
    loop = _calling_loop("on_save_checkpoint")
    if loop is not None:
        try:
            fetcher = loop._data_fetcher  # It is gone once `fit` has returned.
            ahead = math.isinf(loop.max_batches) if fetcher is None else fetcher.batches
            return Consumed(bool(loop.epoch_loop.batch_progress.is_last_batch), bool(ahead))
        except Exception as error:  # Training and its checkpoints must not depend on this.
            _warn(repr(error))
        return Consumed(inexact=_UNKNOWN_PROGRESS)
    if _is_called_by_lightning():
        _warn("its fit loop is not among the callers")
        return Consumed(inexact=_UNKNOWN_PROGRESS)
    return Consumed()


def is_lightning_loading() -> bool:
    return _calling_loop("setup_data") is not None


def state_left_by_lightning(loader: object) -> Any:
    """The loader's state in the checkpoint that Lightning is resuming, if it has not loaded it."""
    if _is_called_by_lightning() and not _has_known_loop():
        _warn("its fit loop is not laid out as Feedline expects")
    loop = _calling_loop("setup_data")
    if loop is not None:
        try:
            states = getattr(loop, "_combined_loader_states_to_load", ())  # Older releases save none.
            if states and loop.is_resuming:
                stateful = [each for each in loop._combined_loader.flattened if _is_stateful(each)]
                if len(stateful) == len(states):
                    return dict(zip(map(id, stateful), states, strict=True)).get(id(loader))
        except Exception as error:
            _warn(repr(error))
    return None


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _warn(cause: str) -> None:
    warn(
        f"Feedline cannot tell how far this release of Lightning has trained ({cause}), "
        "so resuming from the middle of an epoch will need trust_state=True"
    )


def _is_called_by_lightning() -> bool:
    """Whether the nearest caller outside Feedline is Lightning."""
    frame: types.FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == __name__.partition(".")[0]:
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(_PACKAGES)


def _has_known_loop() -> bool:
    """Whether Lightning's fit loop has the methods and the attribute that resuming relies on."""
    loops = (getattr(sys.modules.get(name), "_FitLoop", None) for name in _MODULES)
    return any(
        hasattr(loop, "setup_data")
        and hasattr(loop, "on_save_checkpoint")
        and "_combined_loader_states_to_load" in names_in(vars(loop)["__init__"].__code__).attributes
        for loop in loops
    )


def _calling_loop(method: str) -> Any:
    frame = sys._getframe(1) if any(name in sys.modules for name in _MODULES) else None
    for _ in range(_MAX_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _MODULES:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
