"""Gets a batch's pixels onto a device: decoded there where that can be done, and otherwise sent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..backend import Images, open_images
from ..inputs import Decoder, Encoded, Gathered, Inputs, TorchvisionDecoder
from ..orientation import UPRIGHT
from ..program import Array, Layout, Op
from ..reference.geometry import crop
from .device import Device, Memory, WindowDecoder
from .jpeg_header import plain_jpeg_size
from .passes import columns, packed_views, whole, within
from .staging import Staging

_Item = TypeVar("_Item")

# Interpolated chroma depends on the next sample, up to 4 pixels away, which a window's edge may lack.
_MARGIN = 4


class Feeders:
    """What loading keeps from batch to batch. Threads and the decoder start when they are first needed."""

    def __init__(self, device: Device, threads: int) -> None:
        self.device, self.staging = device, Staging(device)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "feedline-reader")

    @cached_property
    def decoder(self) -> WindowDecoder:
        return self.device.open_decoder(self._threads)

    def each(self, function: Callable[[_Item], object], items: Sequence[_Item], in_parallel: bool) -> None:
        """Raises the earliest item's error, and only when no thread is still at work."""

        def run(share: Sequence[_Item]) -> None:
            for item in share:
                function(item)

        if not in_parallel or self._threads == 1 or len(items) < 2:
            return run(items)
        step = -(-len(items) // self._threads)
        futures = [
            self._pool.submit(run, items[start : start + step]) for start in range(0, len(items), step)
        ]
        wait(futures)
        for future in futures:
            future.result()

    def close(self) -> None:
        self._pool.shutdown()
        self.staging.close()
        vars(self).pop("decoder", None)


class Sources:
    """A batch's images, opened far enough to know their sizes."""

    def __init__(self, inputs: Inputs, feeders: Feeders) -> None:
        self._inputs, self._feeders = inputs, feeders
        self._in_parallel = type(inputs.decoder) in (Decoder, TorchvisionDecoder)  # MXNet is not thread-safe.
        self._jpegs: dict[int, bytes] = {}  # By row: those to offer to the device's decoder.
        self._on_host: list[tuple[slice, Images]] = []
        self._memory: list[Memory] = []  # Held for the kernel.
        self.sizes = np.empty((len(inputs), 2), np.int64)
        if isinstance(inputs.items, np.ndarray):
            self.sizes[:] = inputs.items.shape[1:3]
        elif isinstance(inputs.items, Gathered):
            self.sizes[:] = inputs.items.images.shape[1:3]
        else:
            feeders.each(self._open, range(len(inputs)), self._in_parallel)

    def load(self, windows: Array, held: ExitStack) -> Array:
        """Views on the device of these parts of the images. They last until this object and `held` are gone.

        The decoder's memory counts against the device's limit until then.
        """
        items, channels = self._inputs.items, self._inputs.channels
        if isinstance(items, np.ndarray):
            memory = self._feeders.staging.send(
                items.nbytes, lambda buffer: np.copyto(buffer.reshape(items.shape), items)
            )
            self._memory.append(memory)
            addresses = memory.address + np.arange(len(items)) * items[0].nbytes
            return packed_views(addresses, whole(self.sizes), channels)
        if isinstance(items, Gathered):
            self._on_host.append((slice(0, len(items)), open_images(self._inputs)))
            return self._send(windows, np.ones(len(items), np.bool_))

        wider = within(windows + _MARGIN * np.array([-1, -1, 2, 2]), self.sizes)
        addresses = self._decode(wider, held)
        views, missing = packed_views(addresses, wider, channels), addresses == 0
        refused = [row for row in sorted(self._jpegs) if missing[row]]
        self._feeders.each(lambda row: self._open_on_host(row, self._jpegs[row]), refused, self._in_parallel)
        return np.where(missing[:, None], self._send(windows, missing), views) if missing.any() else views

    def _open(self, row: int) -> None:
        item = self._inputs.read(row)
        if isinstance(item, Encoded) and self._inputs.channels == 3:
            data = bytes(item)
            if (size := plain_jpeg_size(data)) and self._inputs.decoder.orientation(data) == UPRIGHT:
                self._jpegs[row], self.sizes[row] = data, size
                return
        self.sizes[row] = self._open_on_host(row, item).sizes[0]

    def _open_on_host(self, row: int, item: Encoded | Array) -> Images:
        images = open_images(replace(self._inputs, items=[item], first_row=self._inputs.first_row + row))
        self._on_host.append((slice(row, row + 1), images))
        return images

    def _decode(self, windows: Array, held: ExitStack) -> Array:
        """The address of each image's window, or 0 where the device's decoder has not made it."""
        addresses, device = np.zeros(len(windows), np.int64), self._feeders.device
        rows = sorted(self._jpegs)
        if not rows:
            return addresses
        held.enter_context(device.set_aside(3 * int(windows[rows, 2:].prod(axis=1).sum())))
        held.callback(self._memory.clear)
        held.callback(device.synchronize)  # The decoder may free its memory without regard to the stream.
        files = [self._jpegs[row] for row in rows]
        for row, memory in zip(
            rows, self._feeders.decoder.decode(files, windows[rows].tolist()), strict=True
        ):
            if memory is not None:
                self._memory.append(memory)
                addresses[row] = memory.address
        return addresses

    def _send(self, windows: Array, on_host: Array) -> Array:
        """Crop the host's images straight into the buffer that is sent. Returns their views."""
        shapes = columns(windows[:, 2], windows[:, 3], self._inputs.channels)
        nbytes = shapes.prod(axis=1) * on_host
        starts = nbytes.cumsum() - nbytes

        def fill(buffer: Array) -> None:
            def render(group: tuple[slice, Images]) -> None:
                rows, images = group
                places = zip(starts[rows].tolist(), shapes[rows].tolist(), strict=True)
                outs = [np.ndarray(shape, np.uint8, buffer, start) for start, shape in places]
                images.render(
                    [Op(crop, windows[rows].astype(np.float64), on_host[rows])], None, Layout.HWC, outs
                )

            groups = sorted(self._on_host, key=lambda group: group[0].start)
            self._feeders.each(render, groups, self._in_parallel)

        self._memory.append(self._feeders.staging.send(int(nbytes.sum()), fill))
        return packed_views(self._memory[-1].address + starts, windows, self._inputs.channels)
