"""Decodes windows of a batch of JPEGs with nvImageCodec."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .device import DeviceError, DeviceMemoryError, Memory, Window

CPU_ONLY = -99999  # In place of a device's index. The results are then in the host's memory.
# Interpolate chroma, as libjpeg does. Before 13.2 nvJPEG may then get a window's outermost pixels wrong, and
# is kept from windows unless the second is set. The loader asks for a margin, so those are never read.
_OPTIONS = ":fancy_upsampling=1 :enable_roi_fancy_upsampling=1"
_OUT_OF_MEMORY = re.compile(r"CUDA Runtime failure:? '#2\b")  # cudaErrorMemoryAllocation, in both wordings.


@dataclass(frozen=True, slots=True)
class _Decoded:
    address: int
    image: Any  # Owns the memory.


class NvImageCodec:
    def __init__(self, index: int, stream: int, threads: int) -> None:
        self._stream = stream
        self._interface = "__array_interface__" if index == CPU_ONLY else "__cuda_array_interface__"
        try:
            codec = self._codec = importlib.import_module("nvidia.nvimgcodec")
            # Not its CPU decoder beside a GPU: what a GPU refuses must follow Feedline's rules for odd files.
            kinds = ["CPU_ONLY"] if index == CPU_ONLY else ["HW_GPU_ONLY", "GPU_ONLY", "HYBRID_CPU_GPU"]
            self._decoder = codec.Decoder(
                device_id=index,
                max_num_cpu_threads=min(threads, os.cpu_count() or 1),  # It complains of more.
                backends=[codec.Backend(getattr(codec.BackendKind, kind)) for kind in kinds],
                options=_OPTIONS,
            )
        except (ImportError, OSError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise DeviceError(
                f"CUDA cannot decode images, since nvImageCodec does not start ({cause}): "
                "install feedline[cuda12] or feedline[cuda13]"
            ) from error
        self._parameters = codec.DecodeParams(apply_exif_orientation=False, color_spec=codec.ColorSpec.SRGB)

    def decode(self, files: Sequence[bytes], windows: Sequence[Window]) -> list[Memory | None]:
        results: list[Memory | None] = [None] * len(files)
        rows, parents, streams = [], [], []
        for row, (data, (top, left, height, width)) in enumerate(zip(files, windows, strict=True)):
            try:
                parents.append(self._codec.CodeStream(data))  # Kept for as long as its part is in use.
                region = self._codec.Region(top, left, top + height, left + width)
                streams.append(parents[-1].get_sub_code_stream(region=region))
            except RuntimeError:  # It cannot parse the file.
                continue
            rows.append(row)
        if streams:
            try:
                images = self._decoder.decode(streams, params=self._parameters, cuda_stream=self._stream)
            except RuntimeError as error:
                if not _OUT_OF_MEMORY.search(str(error)):
                    raise
                nbytes = sum(3 * height * width for _, _, height, width in windows)
                raise DeviceMemoryError.of("the device that decodes", nbytes, None) from error
            for row, image in zip(rows, images, strict=True):
                if image is not None:
                    results[row] = self._packed(image, *windows[row][2:])
        return results

    def _packed(self, image: Any, height: int, width: int) -> Memory | None:
        """The kernel trusts the layout, so an image with any other counts as refused."""
        layout = getattr(image, self._interface)
        is_packed = layout.get("strides") in (None, (3 * width, 3, 1))
        if not is_packed or tuple(layout["shape"]) != (height, width, 3) or layout["typestr"][1:] != "u1":
            return None
        return _Decoded(layout["data"][0], image)
