"""The back ends' interface, and the choice between those that run on the CPU.

FEEDLINE_BACKEND and FEEDLINE_VECTOR_LEVEL override the choice. `cuda/images.py` is the third back end.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..core.program import Array, Kernel, Layout, Op
from ..decode.inputs import Inputs
from .reference import ReferenceImages, warp

try:
    from . import native
    from .native import _engine
except ImportError as error:
    _import_failure: str | None = str(error)
else:
    _import_failure = None


class Images(Protocol):
    """Images that a back end has opened far enough to know their sizes."""

    sizes: NDArray[np.int64]  # (images, 2): height, width.

    def render(self, ops: Sequence[Op], table: Array | None, layout: Layout, outs: Sequence[Array]) -> None:
        """Run `ops`, look each value up in `table` (channels, 256) and fill one of `outs` for each image.

        `outs` may be one array that holds the whole batch.
        """

    def erase(self, op: Op, outs: Sequence[Array], planar: bool, finish: Callable[[Array], Array]) -> None:
        """Overwrite patches of what was rendered. `finish` applies the later value steps to a patch."""


def open_images(inputs: Inputs) -> Images:
    level = vector_level()
    if level is None or inputs.channels not in (1, 3):
        return ReferenceImages(inputs)
    return native.NativeImages(inputs, level)


def gluon_rotate_kernel() -> Kernel:
    """The chosen back end's form of Gluon's rotation, which works on floats."""
    return warp.gluon_rotate if vector_level() is None else native.rotate_floats


def with_restarts(jpeg: bytes, spacing: int) -> bytes | None:
    """The same JPEG with a restart marker about every `spacing` bytes, or None if it cannot be made."""
    return None if vector_level() is None else _engine.with_restarts(jpeg, spacing)


def size_of_whole_jpeg(data: bytes | memoryview) -> tuple[int, int] | None:
    """The height and width of a JPEG that libjpeg is sure to decode without an error. It decodes nothing."""
    return None if _import_failure else native.size_of_whole_jpeg(data)


def shuffle(values: Array, seed: list[int]) -> None:
    """Shuffle flat integers in place, as `RandomState(seed)` does."""
    generator = np.random.RandomState(seed)
    if _import_failure or values.dtype != np.int32:
        generator.shuffle(values)
    else:
        _engine.shuffle(values, generator.get_state(legacy=False)["state"]["key"])


def scale_levels(levels: Array, out: Array, divides: bool) -> None:
    """Scale flat uint8 to float32 in [0, 1], by a quotient or by a product. It is only native."""
    _engine.scale_levels(levels, out, divides)


def normalise(values: Array, out: Array, means: list[float], deviations: list[float], run: int) -> None:
    """Normalise flat float32, whose channels take turns with `run` values each. It is only native."""
    _engine.normalise(values, out, means, deviations, run)


def missing_native_reason() -> str | None:
    """Why the native back end is not there and how to get it. None if it is there, or is not wanted."""
    if _import_failure is None or os.environ.get("FEEDLINE_BACKEND") == "reference":
        return None
    return (
        "Feedline's native image back end is missing, so images load several times slower. It needs a C++17 "
        "compiler, Python's headers and libjpeg-turbo 2.1 or later when Feedline is installed (Debian, "
        "Ubuntu: apt install g++ python3-dev libjpeg-dev; Fedora: dnf install gcc-c++ python3-devel "
        "libjpeg-turbo-devel; macOS: brew install jpeg-turbo). Install those, then install Feedline again "
        f"with pip's --force-reinstall --no-cache-dir. The import failed with: {_import_failure}"
    )


def missing_decoders_reason() -> str | None:
    """Which formats the native back end was built without, and how to get them. None if it has them all."""
    missing = [name for name in ("PNG", "WebP") if is_native() and name not in native.DECODERS]
    if not missing:
        return None
    return (
        f"Pillow decodes {' and '.join(missing)}, which is slower. Install the headers of libdeflate and "
        "libwebp (Debian, Ubuntu: apt install libdeflate-dev libwebp-dev; Fedora: dnf install "
        "libdeflate-devel libwebp-devel; macOS: brew install libdeflate webp), then install Feedline again "
        "with pip's --force-reinstall --no-cache-dir."
    )


def is_native() -> bool:
    return vector_level() is not None


def describe_backend() -> str:
    level = vector_level()
    if level is None:
        return "reference back end (NumPy and Pillow)"
    return f"native back end ({level}, {', '.join(native.DECODERS.values())})"


def vector_levels() -> tuple[str, ...]:
    """The levels that this build can run on this processor, best first."""
    return () if _import_failure else native.VECTOR_LEVELS


def vector_level() -> str | None:
    """The SIMD level at which native code runs, or None if the reference back end is in use."""
    backend = os.environ.get("FEEDLINE_BACKEND")
    if backend not in (None, "", "native", "reference"):
        raise ValueError(f"FEEDLINE_BACKEND must be 'native' or 'reference', not {backend!r}")
    if backend == "native" and _import_failure:
        raise RuntimeError(f"FEEDLINE_BACKEND is 'native', but: {missing_native_reason()}")
    if backend == "reference" or _import_failure:
        return None
    levels = vector_levels()
    level = os.environ.get("FEEDLINE_VECTOR_LEVEL") or levels[0]
    if level not in levels:
        raise ValueError(f"FEEDLINE_VECTOR_LEVEL is {level!r}, but this machine runs {' or '.join(levels)}")
    return level
