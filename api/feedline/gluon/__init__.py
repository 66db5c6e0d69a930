"""Feedline for MXNet's Gluon: `from feedline.gluon import DataLoader`.

Import this before `mxnet`, which by itself fails to import on NumPy 1.24 and later.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ..job.frameworks import mxnet_compat as _mxnet_compat

if TYPE_CHECKING:
    from ..client.gluon_loader import DataLoader

__all__ = ["DataLoader"]

_mxnet_compat.make_importable()


# Imported on first use, so that a worker that needs only the transforms loads only those.
def __getattr__(name: str) -> Any:
    if name == "DataLoader":
        return importlib.import_module("..client.gluon_loader", __name__).DataLoader
    if name == "transforms":
        return importlib.import_module(".transforms", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "transforms"]
