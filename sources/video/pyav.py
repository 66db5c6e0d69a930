"""PyAV, which is optional. Only code that is about to read a video imports this module."""

import importlib
from typing import Any

try:
    av: Any = importlib.import_module("av")
except ImportError as error:
    raise ImportError(
        f'reading video needs PyAV, which the extra "video" installs: pip install ".[video]" ({error})'
    ) from error
