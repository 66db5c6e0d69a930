"""Feedline: a streaming data-loading service for model training.

`feedline.torch.DataLoader` yields tensors. `feedline.DataLoader` yields NumPy arrays.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client.numpy_loader import DataLoader
    from .job.frameworks.numpy import default_collate
    from .job.worker_info import get_worker_info
    from .protocol.errors import ServiceError

__all__ = ["DataLoader", "ServiceError", "default_collate", "get_worker_info"]

# Imported on first use, so that a dispatcher or a worker loads only what it runs.
_HOMES = {
    "DataLoader": ".client.numpy_loader",
    "ServiceError": ".protocol.errors",
    "default_collate": ".job.frameworks.numpy",
    "get_worker_info": ".job.worker_info",
}
_SUBMODULES = ("sources", "transforms")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name in _SUBMODULES or name == "ray":  # Not listed: looking at it would fail without Ray.
        return importlib.import_module(f".{name}", __name__)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
