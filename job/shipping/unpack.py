"""The workers' side. Large arrays stay in the snapshot's pages, shared until someone writes to them."""

from __future__ import annotations

import gc
import io
import pickle

import numpy as np

from ...protocol.codec import Codec
from ...protocol.memory import Bytes, Mapping, align
from .. import frameworks
from ..spec import Job
from .pack import LENGTH_BYTES
from .surroundings import Surroundings


def preload(descriptor: int) -> None:
    surroundings, _ = _open(descriptor)
    surroundings.enter()
    surroundings.import_libraries()


def load(descriptor: int) -> tuple[Job, Codec]:
    surroundings, (pickles, *buffers) = _open(descriptor)
    surroundings.enter()
    for name in surroundings.frameworks:
        frameworks.get(name)
    unpickler = pickle.Unpickler(io.BytesIO(pickles.data), buffers=buffers)
    gc.disable()  # Millions of new objects would set off one useless collection after another.
    try:
        job, settings, shared_code = unpickler.load(), unpickler.load(), unpickler.load()
    finally:
        gc.enable()
    surroundings.apply_switches()
    for name, framework_settings in settings.items():
        frameworks.get(name).apply_settings(framework_settings)
    return job, Codec(shared_code)


def _open(descriptor: int) -> tuple[Surroundings, list[Bytes]]:
    memory = np.asarray(Mapping(descriptor, copy_on_write=True))
    end = LENGTH_BYTES + int.from_bytes(memory[:LENGTH_BYTES].tobytes(), "little")
    surroundings, sizes = pickle.loads(memory[LENGTH_BYTES:end].data)
    parts = []
    for size in sizes:
        parts.append(memory[align(end) : align(end) + size])
        end = align(end) + size
    return surroundings, parts
