"""Lightning saves and loads a loader's state unasked, and only its loop knows what has been trained on.

It ends an epoch by count, without seeing StopIteration, and reads one batch ahead of a loader with no length.
"""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_CALLERS = ("on_save_checkpoint", "_load_combined_loader_states")
_FRAMES = 8  # Room for subclasses and wrappers.


class LightningsView(NamedTuple):
    epoch_is_over: bool
    holds_a_batch: bool


def lightnings_view() -> LightningsView | None:
    """None unless Lightning's training loop is the caller."""
    if not any(name in sys.modules for name in _LOOPS):
        return None
    frame: Any = sys._getframe(1)
    for _ in range(_FRAMES):
        if frame is None:
            break
        if frame.f_globals.get("__name__") in _LOOPS and frame.f_code.co_name in _CALLERS:
            return _view_of(frame.f_locals.get("self"))
        frame = frame.f_back
    return None


def _view_of(loop: Any) -> LightningsView:
    progress = getattr(getattr(loop, "epoch_loop", None), "batch_progress", None)
    fetcher = getattr(loop, "_data_fetcher", None)  # It is gone once `fit` has returned.
    holds = (
        math.isinf(getattr(loop, "max_batches", 0)) if fetcher is None else getattr(fetcher, "batches", ())
    )
    return LightningsView(bool(getattr(progress, "is_last_batch", False)), bool(holds))
