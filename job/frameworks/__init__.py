"""The array frameworks that loaders yield and that users' code may use. Each is imported on demand."""

from __future__ import annotations

import functools
import importlib
import sys

from .base import Framework

# Each is also the name of its library's top module, and of its module here.
OPTIONAL = ("torch", "mxnet")


@functools.cache
def get(name: str) -> Framework:
    framework: Framework = importlib.import_module(f".{name}", __name__).FRAMEWORK
    return framework


def loaded() -> list[Framework]:
    """Those that something in this process has imported."""
    return [get(name) for name in OPTIONAL if sys.modules.get(name)]
