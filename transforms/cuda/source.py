"""The kernel's source, and how it must be compiled and launched."""

from __future__ import annotations

from pathlib import Path

ENTRY = "render"
THREADS = 512  # To a block. The kernel's `__launch_bounds__` says the same.
# Fused multiply-adds would round differently from the CPU's kernels.
OPTIONS = ("--std=c++17", "--fmad=false")

_FILES = ("pass.cuh", "geometry.cuh", "colour.cuh", "warp.cuh", "gluon.cuh", "render.cu")


def kernel_source() -> str:
    """One text, since compiled kernels are cached by their text and an include's changes would be missed."""
    folder = Path(__file__).with_name("kernels")
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in _FILES)
