"""Packs a job in the trainer, as a snapshot in shared memory that is ready for any pool that asks."""

from __future__ import annotations

import gc
import hashlib
import os
import pickle
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ..job import frameworks
from ..job.spec import BatchRequest, Job, encode_request
from ..protocol.codec import Codec
from ..protocol.limits import check_job
from ..protocol.memory import Bytes, align
from ..state.bytecode import is_found_by_name
from ..system import shared_memory
from ..system.launchers import trainers_rank
from .bindings import Binding, Script, Unsent, hash_probe
from .deep_equal import outline
from .environment import Environment
from .memory import buffers
from .memory.buffers import Chunk
from .memory.mirror import SharedChanges
from .modules import named_sources, split_modules
from .pickler import JobPickler
from .settings import Settings
from .unpicklable import can_pickle, explain_failure

LENGTH_BYTES = 8
_COMPARED_BYTES = 1 << 18
_failed_before: set[str] = set()  # The labels of bindings that have once failed to pickle.


class Snapshot:
    """A packed job's bytes in shared memory, with their digest."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.descriptor = shared_memory.create_holding("job", map(memoryview, chunks))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.size = shared_memory.size_of(self.descriptor)
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        self.digest = digest.hexdigest()

    def holds(self, chunks: Sequence[Chunk]) -> bool:
        """Whether the snapshot has these bytes, which is several times cheaper than hashing them."""
        offset = 0
        for chunk in chunks:
            for start in range(0, len(chunk), _COMPARED_BYTES):
                piece = bytes(chunk[start : start + _COMPARED_BYTES])
                if piece != os.pread(self.descriptor, len(piece), offset):
                    return False
                offset += len(piece)
        return True


@dataclass(frozen=True)
class PackedJob:
    """A job's snapshot, with what the trainer must keep while workers run it."""

    snapshot: Snapshot
    frameworks: tuple[str, ...]
    codec: Codec
    shared_code: list[Any]  # The codec's own list. `index_classes` are added at its end.
    changes: SharedChanges | None  # Follows any shared memory of which workers have only copies.
    borrowed: list[Any]  # Objects that workers reach through the trainer, and that must stay alive.
    shared: list[Bytes]  # All the job's shared memory, whether workers map it or have copies.
    has_proxies: bool  # Whether the job holds proxies of a multiprocessing Manager.
    index_classes: list[type] = field(default_factory=list)

    @property
    def digest(self) -> str:
        return self.snapshot.digest

    def encode_request(self, request: BatchRequest) -> bytes:
        patches = self.changes.patches() if self.changes else []
        # The classes come last, when pickling the request has found them.
        reducers = [self._note_class, *frameworks.batch_reducers()]
        return encode_request(self.codec, request, reducers, patches, self.index_classes)

    def _note_class(self, value: Any) -> Any:
        """Note an index's class, which may come back in a batch. A copy would overwrite the trainer's own."""
        is_new_class = issubclass(type(value), type) and value not in self.index_classes
        if is_new_class and (value.__module__ == "__main__" or not is_found_by_name(value)):
            self.index_classes.append(value)
            self.shared_code.append(value)
        return NotImplemented

    def is_current(self) -> bool:
        """Whether workers that loaded this still see what the trainer has in shared memory."""
        return self.changes is None or self.changes.copies_are_current()


def pack(job: Job, *, private: bool, earlier: Snapshot | None = None) -> PackedJob:
    """Pack a job. `private` workers are this user's own, so they may see its environment and memory."""
    named, job = named_sources(job.py_modules), replace(job, py_modules=())
    with collection_paused():
        while True:
            pickles: list[Chunk] = []
            bindings = _BindingFilter(private)
            pickler = JobPickler(pickles.append, private=private, filter_bindings=bindings)
            try:
                try:
                    shared_code = _dump(job, pickler, private)
                except Exception as error:
                    if bindings.find_new_failures():
                        continue
                    raise explain_failure(job, error, private=private) from error
                environment = Environment.capture(pickler.modules, named, private=private)
                return _assemble(pickler, pickles, shared_code, environment, earlier)
            finally:
                pickler.release()


@contextmanager
def collection_paused() -> Iterator[None]:
    """Pause garbage collection, which millions of new objects would set off again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _BindingFilter:
    """Leaves out globals that cannot be pickled, such as locks. A worker makes its own on import."""

    def __init__(self, private: bool) -> None:
        self._private = private
        self._unchecked: list[Binding] = []

    def __call__(self, bindings: list[Binding]) -> list[Binding]:
        self._unchecked += [binding for binding in bindings if binding.label not in _failed_before]
        return [
            binding._replace(value=Unsent(outline(binding.value)))
            if binding.label in _failed_before and not can_pickle(binding.value, private=self._private)
            else binding
            for binding in bindings
        ]

    def find_new_failures(self) -> bool:
        found = {one.label for one in self._unchecked if not can_pickle(one.value, private=self._private)}
        _failed_before.update(found)
        return bool(found)


def _dump(job: Job, pickler: JobPickler, private: bool) -> list[Any]:
    """Write the pickles that `unpack.load` reads, and return the code that they carry by value."""
    pickler.dump(job)
    _dump_bindings(pickler)
    collates = not job.stacks_natively or getattr(job.dataset, "has_loose_fields", False)
    if collates or job.batch_transform is not None:  # Workers need the framework itself.
        pickler.modules.add(job.framework)
        if trainers_rank() is not None:
            pickler.modules.add("torch")
    libraries = {name.partition(".")[0] for name in split_modules(pickler.modules)[0]}
    by_framework = {
        name: frameworks.get(name).settings() for name in frameworks.OPTIONAL if name in libraries
    }
    pickler.dump((Settings.capture(libraries, private=private), by_framework))
    _dump_bindings(pickler)
    shared_code = list(pickler.code_by_value)
    hashing = pickler.scan.hashers, hash_probe() if pickler.scan.hashers else 0
    pickler.dump((shared_code, Script.capture(shared_code), hashing))
    return shared_code


def _dump_bindings(pickler: JobPickler) -> None:
    """Write bindings until none is left, as their values may lead to more. An empty list ends them."""
    while bindings := pickler.take_bindings():
        pickler.dump(bindings)
    pickler.dump([])


def _assemble(
    pickler: JobPickler,
    pickles: list[Chunk],
    shared_code: list[Any],
    environment: Environment,
    earlier: Snapshot | None,
) -> PackedJob:
    layout, copies, live, shared = buffers.lay_out(pickler.buffers, private=environment.private)
    parts: list[list[Chunk]] = [[memoryview(chunk).cast("B") for chunk in pickles], copies]
    sizes = [sum(map(len, part)) for part in parts]
    preamble = pickle.dumps((environment, layout, sizes))
    chunks: list[Chunk] = [len(preamble).to_bytes(LENGTH_BYTES, "little"), preamble]
    end = LENGTH_BYTES + len(preamble)
    for part, size in zip(parts, sizes, strict=True):
        chunks += [bytes(align(end) - end), *part]
        end = align(end) + size
    check_job(end)
    snapshot = earlier if earlier and earlier.size == end and earlier.holds(chunks) else Snapshot(chunks)
    offsets = [end - sizes[-1] + offset for offset, _ in layout.mirrored]
    return PackedJob(
        snapshot,
        environment.frameworks,
        Codec(shared_code),
        shared_code,
        changes=SharedChanges(live, snapshot.descriptor, offsets, pickler.blocks) if live else None,
        borrowed=[*pickler.proxies, *(buffer.obj for buffer in pickler.buffers if layout.windows)],
        shared=shared,
        has_proxies=bool(pickler.proxies),
    )
