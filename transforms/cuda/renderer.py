"""Runs plans on a device, a batch a launch."""

from __future__ import annotations

import math
from contextlib import ExitStack

import numpy as np

from ..deferred import Deferred, stack_deferred
from ..inputs import Inputs
from ..plan import Allocate, Plan
from ..program import Array, Size
from ..randomness import Draws, normal_quantiles
from ..reference.erasing import erase_with_noise
from .device import Device, DeviceArray, Window
from .device_plan import DevicePlan
from .loading import Feeders, Sources
from .ops import add_ops, needed_windows
from .passes import Passes, columns
from .source import THREADS


class Renderer:
    """For one thread at a time. `threads` read files, and decode those that the device does not."""

    def __init__(self, device: Device, threads: int = 4) -> None:
        self.device = device
        self._feeders = Feeders(device, threads)

    def close(self) -> None:
        self._feeders.close()

    def decodes(self, jpeg: bytes, window: Window) -> bool:
        """Whether the device's decoder takes this part of this file."""
        with self.device.current():
            [decoded] = self._feeders.decoder.decode([jpeg], [window])
            self.device.synchronize()
        return decoded is not None

    def upload(self, array: Array) -> DeviceArray:
        """Queue a copy. `array` is free to change as soon as this returns."""
        is_strided = array.ndim >= 3 and not array.flags.c_contiguous
        channels_last = is_strided and np.moveaxis(array, -3, -1).flags.c_contiguous
        stored = np.moveaxis(array, -3, -1) if channels_last else array
        memory = self._feeders.staging.send(
            stored.nbytes, lambda buffer: np.copyto(buffer.view(stored.dtype).reshape(stored.shape), stored)
        )
        return DeviceArray(memory, stored.shape, stored.dtype, channels_last)

    def download(self, array: DeviceArray, allocate: Allocate) -> Array:
        """Wait for `array`, and copy it to `allocate`'s memory."""
        memory = allocate(array.nbytes)[: array.nbytes]
        if array.nbytes:
            self.device.copy_out(array.address, memory)
        stored = memory.view(array.dtype).reshape(array.stored_shape)
        return np.moveaxis(stored, -1, -3) if array.channels_last else stored

    def finish(self, deferred: Deferred) -> DeviceArray:
        """Send the pixels and queue their last steps, without waiting. The bits are those of the CPU's."""
        _, height, width, channels = deferred.pixels.shape
        tail, size = DevicePlan(deferred.tail.steps), (height, width)
        if not len(deferred.pixels) or tail.why_not_in_one_launch(size, channels):
            return self.upload(deferred.finish(_host_bytes))
        return self._launch(tail, Inputs(deferred.pixels, channels), deferred.draws.fork(), size)

    def stack(self, plan: Plan, inputs: Inputs, draws: Draws, size: Size | None = None) -> DeviceArray:
        """Like `plan.stack`, with the result on the device."""
        stacked = self._stack(plan, inputs, draws, _host_bytes, size)
        return stacked if isinstance(stacked, DeviceArray) else self.upload(stacked)

    def stack_on_host(
        self, plan: Plan, inputs: Inputs, draws: Draws, allocate: Allocate, size: Size | None = None
    ) -> Array:
        """`plan.stack`, with the device doing all of the work that it can."""
        stacked = self._stack(plan, inputs, draws, allocate, size)
        return self.download(stacked, allocate) if isinstance(stacked, DeviceArray) else stacked

    def _stack(
        self, plan: Plan, inputs: Inputs, draws: Draws, allocate: Allocate, size: Size | None
    ) -> DeviceArray | Array:
        """The result, wherever its last step ran."""
        shared = DevicePlan(plan.steps)
        if len(inputs) and shared.why_not_in_one_launch(size, inputs.channels) is None:
            return self._launch(shared, inputs, draws, size)
        if len(inputs) and shared.can_launch_head(size, inputs.channels):
            head = stack_deferred(shared, inputs, draws, _host_bytes, size, self.stack_on_host)
            assert isinstance(head, Deferred)
            _, height, width, channels = head.pixels.shape
            return head.tail.stack(Inputs(head.pixels, channels), draws, allocate, (height, width))
        return shared.stack(inputs, draws, allocate, size)

    def _launch(self, plan: DevicePlan, inputs: Inputs, draws: Draws, size: Size | None) -> DeviceArray:
        shape, table, planar = plan.result_form(size, inputs.channels)
        sources = Sources(inputs, self._feeders)
        program = plan.lower_pixels(inputs, sources.sizes, draws)
        ops = program.take_ops()
        windows = needed_windows(ops, [*program.sizes_before, program.sizes])

        memory = self.device.allocate(len(inputs) * math.prod(shape) * table.itemsize)
        batch = DeviceArray(memory, (len(inputs), *shape), table.dtype)
        with ExitStack() as held:
            passes = Passes(sources.load(windows[0], held), columns(*sources.sizes.T, inputs.channels))
            add_ops(passes, ops, windows)
            if (passes.shapes != ((*shape[1:], shape[0]) if planar else shape)).any():  # It would overrun.
                raise ValueError("the kernels made an image of another shape than their steps declared")
            tables = [self.upload(table)]  # Held until the launch is queued.
            passes.write(_views_of(batch, planar), tables[0].address, table.itemsize)
            for op, finish in plan.lower_patches(program):
                patches, values = op.parameters[:, :4], op.parameters[:, 4:]
                if op.kernel is not erase_with_noise:
                    passes.fill(op.active, patches, finish(values[None, :, : len(table)])[0].copy())
                elif op.active.any():
                    quantiles = normal_quantiles().repeat(len(table)).reshape(1, -1, len(table))
                    tables.append(self.upload(finish(quantiles)[0].T))
                    passes.fill_with_noise(
                        op.active, patches, values[:, 0], tables[-1].address, table.itemsize
                    )
            scratch = self.device.allocate(passes.scratch_bytes)
            arguments = self.upload(passes.placed(scratch.address).view(np.int64))
            self.device.launch(len(inputs), THREADS, arguments.address, arguments.shape[0])
        return batch.with_channels_last() if plan.interleaves else batch


def _views_of(batch: DeviceArray, planar: bool) -> Array:
    image, *steps = batch.strides
    return columns(batch.address + np.arange(batch.shape[0]) * image, *np.roll(steps, -1 if planar else 0))


def _host_bytes(nbytes: int) -> Array:
    return np.empty(nbytes, np.uint8)
