"""The trainer's side: a snapshot of the job in shared memory, ready for any pool that asks."""

from __future__ import annotations

import hashlib
import os
import pickle
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from ...protocol import segments
from ...protocol.codec import Codec
from ...protocol.memory import align
from .. import frameworks
from ..spec import Job, Order
from .pickler import JobPickler
from .surroundings import Surroundings, split_modules
from .unpicklable import explain_failure

LENGTH_BYTES = 8
_COMPARED_BYTES = 1 << 18

_Chunk = bytes | memoryview


class Snapshot:
    def __init__(self, chunks: Sequence[_Chunk]) -> None:
        self.descriptor = segments.create_holding("job", chunks)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size = segments.size_of(self.descriptor)
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        self.digest = digest.hexdigest()

    def holds(self, chunks: Sequence[_Chunk]) -> bool:
        """Several times cheaper than hashing them."""
        if sum(map(len, chunks)) != self.size:
            return False
        offset = 0
        for chunk in chunks:
            for start in range(0, len(chunk), _COMPARED_BYTES):
                piece = bytes(chunk[start : start + _COMPARED_BYTES])
                if piece != os.pread(self.descriptor, len(piece), offset):
                    return False
                offset += len(piece)
        return True


@dataclass(frozen=True)
class Shipment:
    snapshot: Snapshot
    frameworks: tuple[str, ...]
    codec: Codec

    def encode_order(self, order: Order) -> bytes:
        reducers = [framework.reduce_in_batch for framework in frameworks.loaded()]
        return self.codec.encode(tuple(order), reducers).pickle


def pack(job: Job, *, private: bool, earlier: Snapshot | None = None) -> Shipment:
    """`private` says that the workers are this user's own, so they may see its environment."""
    pickles: list[_Chunk] = []
    pickler = JobPickler(lambda data: pickles.append(memoryview(data).cast("B")))
    try:
        pickler.dump(job)
    except Exception as error:
        raise explain_failure(job, error) from error
    if job.needs_framework:
        pickler.modules.add(job.framework)
    libraries = {name.partition(".")[0] for name in split_modules(pickler.modules)[0]}
    pickler.dump({name: frameworks.get(name).settings() for name in frameworks.OPTIONAL if name in libraries})
    shared_code = list(pickler.code_by_value)
    pickler.dump(shared_code)

    surroundings = Surroundings.capture(pickler.modules, private=private)
    chunks = _lay_out(surroundings, [pickles, *([buffer] for buffer in pickler.buffers)])
    snapshot = earlier if earlier is not None and earlier.holds(chunks) else Snapshot(chunks)
    return Shipment(snapshot, surroundings.frameworks, Codec(shared_code))


def _lay_out(surroundings: Surroundings, parts: Sequence[Sequence[_Chunk]]) -> list[_Chunk]:
    sizes = [sum(map(len, part)) for part in parts]
    preamble = pickle.dumps((surroundings, sizes))
    chunks: list[_Chunk] = [len(preamble).to_bytes(LENGTH_BYTES, "little"), preamble]
    end = LENGTH_BYTES + len(preamble)
    for part, size in zip(parts, sizes, strict=True):
        chunks += [bytes(align(end) - end), *part]
        end = align(end) + size
    return chunks
