"""Registers the pool's shared memory as pinned, so that the GPU copies batches without the CPU's help."""

from __future__ import annotations

import logging
import weakref
from typing import NamedTuple

from ...protocol.memory import Mapping, Region, mapping_of
from ...transforms.program import Array
from . import driver
from .device import Device

log = logging.getLogger("feedline")


class _Pin(NamedTuple):
    mapping: weakref.ref[Mapping]
    region: Region  # The pages must stay mapped until they are unregistered.
    is_registered: bool


class Pins:
    """One for each device. A slot is registered at its first use, and stays so for as long as it lives."""

    def __init__(self, device: Device) -> None:
        self._cuda = device.cuda
        self._pins: dict[int, _Pin] = {}

    def cover(self, array: Array) -> None:
        """Other memory, and any that cannot be pinned, is still copied, through the driver's own buffer."""
        mapping = mapping_of(array)
        if mapping is None or mapping.address in self._pins:
            return
        register = self._cuda.functions["cuMemHostRegister_v2"]
        if status := register(mapping.address, mapping.size, driver.CU_MEMHOSTREGISTER_PORTABLE):
            log.info("a batch's memory is not pinned: %s", self._cuda.error("cuMemHostRegister", status))
        self._pins[mapping.address] = _Pin(weakref.ref(mapping), mapping.region, not status)

    def release_unused(self) -> None:
        for address in [address for address, pin in self._pins.items() if pin.mapping() is None]:
            pin = self._pins.pop(address)
            if pin.is_registered:
                self._cuda.call("cuMemHostUnregister", address)
