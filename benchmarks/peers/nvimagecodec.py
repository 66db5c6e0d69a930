"""nvImageCodec's decoding alone. DALI decodes with this library, so it cannot be faster than this.

Whatever is not decoding is done beforehand: the files are in memory, their headers are parsed and the windows
are drawn. Chroma is not interpolated, which is faster and is DALI's default, though the pixels then differ
from libjpeg's.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from nvidia import nvimgcodec as codec

from .recipe import draw_window

NO_GPU = -99999  # NVIMGCODEC_DEVICE_CPU_ONLY, in place of a device's index.
PREPARED_BATCHES = 4  # Few, so that the warm-up has grown every buffer.


class Decoder:
    """One of the library's decoders, with its own threads, CUDA stream and batches of files."""

    def __init__(
        self,
        batches: list[list[Any]],
        threads: int,
        on_gpu: bool,
        *,
        hardware_share: float = 1.0,
        gpu_huffman: bool = False,
        reuse: bool = True,
    ) -> None:
        # The CPU's decoder comes last, for the files that the others refuse.
        backends = [codec.Backend(codec.BackendKind.CPU_ONLY)]
        self._stream = None
        if on_gpu:
            import cupy

            self._stream = cupy.cuda.Stream(non_blocking=True)
            backends.insert(0, codec.Backend(codec.BackendKind.HYBRID_CPU_GPU))
            if hardware_share:
                backends.insert(0, codec.Backend(codec.BackendKind.HW_GPU_ONLY, load_hint=hardware_share))
        options = ":fancy_upsampling=0"
        if gpu_huffman:  # By default, only images of over a million pixels get that.
            options += " nvjpeg_cuda_decoder:hybrid_huffman_threshold=0"
        self._decoder = codec.Decoder(0 if on_gpu else NO_GPU, threads, backends, options)
        self._parameters = codec.DecodeParams(apply_exif_orientation=False, color_spec=codec.ColorSpec.SRGB)
        self._batches = itertools.cycle(batches)
        self._reuse = reuse
        self._images: list[Any] | None = None

    def decode(self) -> list[Any]:
        """The next batch. With `reuse`, it overwrites the one before."""
        images = self._decoder.decode(
            next(self._batches),
            images=self._images,
            params=self._parameters,
            cuda_stream=self._stream.ptr if self._stream else 0,
        )
        if failed := sum(image is None for image in images):  # The library raises nothing.
            raise RuntimeError(f"nvImageCodec did not decode {failed} of a batch's {len(images)} files")
        self._images = images if self._reuse else None
        return images


def _window(file: Any) -> Any:
    left, top, width, height = draw_window(file.width, file.height)
    return file.get_sub_code_stream(region=codec.Region(top, left, top + height, left + width))


def batches(
    root: str,
    batch_size: int,
    threads: int,
    on_gpu: bool,
    *,
    windows: bool = True,
    decoders: int = 1,
    **setting: Any,
) -> Iterator[list[Any]]:
    """Batches without end. Several decoders share the threads, and hide each other's serial work."""
    contents = [path.read_bytes() for path in sorted(Path(root).glob("*/*")) if path.is_file()]
    files = []  # Kept for as long as their windows are in use.

    def prepare() -> list[Any]:
        batch = [codec.CodeStream(data) for data in random.choices(contents, k=batch_size)]
        files.extend(batch)
        return list(map(_window, batch)) if windows else batch

    team = [
        Decoder([prepare() for _ in range(PREPARED_BATCHES)], max(1, threads // decoders), on_gpu, **setting)
        for _ in range(decoders)
    ]
    with ThreadPoolExecutor(decoders) as executor:
        running = {executor.submit(decoder.decode): decoder for decoder in team}
        while True:
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                decoder, images = running.pop(done), done.result()
                running[executor.submit(decoder.decode)] = decoder
                yield images
