"""A job says how to make any batch. A request says which one."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..protocol.codec import Codec, Reducer
from ..protocol.messages import Encoded
from ..samplers.mix_epoch import MixEpoch, Told, index_text, mixes_in
from ..system.registry import quirks
from .reader import Reader, StageSettings


@dataclass(frozen=True)
class Job:
    """All that a worker needs to make batches: the dataset, and the loader's options that change results."""

    framework: str  # "numpy", "torch" or "mxnet": the library whose arrays the loader yields.
    dataset: Any  # The user's dataset. Compiling may replace it with a `Reader`.
    collate_fn: Callable[[Any], Any] | None = None  # None for the framework's default collation.
    amends_collation: bool = False  # Whether users' code has changed that default. Compiling sets it.
    batched: bool = True
    stream: bool = False
    drop_last: bool = False  # Only for a stream, whose batches no sampler makes.
    keeps_copies: bool = False  # Whether each copy of the dataset lives on into the next epoch.
    worker_init_fn: Callable[[int], None] | None = None
    batch_transform: Callable[[Any], Any] | None = None
    fuse: bool = True
    as_torch: bool = False  # Whether batch k goes to worker k mod N, which is seeded once, as under torch.
    seeded: bool = False  # Whether the loader has `seed=`, so that fused steps draw by position.
    always_seeded: bool = False  # Whether each batch has a seed even without `seed=`, as under Gluon.
    seed_stream: Callable[[int], None] | None = None  # Gives a stream the seed that all its copies share.
    on_error: str = "raise"
    cache: str | None = None
    cache_bytes: int | None = None
    scaled_decode: bool = False
    py_modules: tuple[Any, ...] = ()
    hooks_composes: bool = False  # Whether a Compose is compiled where code that runs as written calls it.
    defers: bool = False  # Whether a fused batch's last step is left to the trainer's GPU.
    gpu: StageSettings | None = None
    labelled_generators: tuple[Any, ...] = ()  # The job's own generators, which are seeded for each batch.
    origin: Any = None  # The compiler's record of what it made the reader from.

    def for_gpu_stage(self, memory_bytes: int, *, sends_uint8: bool = False) -> Job:
        """The part of the job that CPU workers do when a GPU stage finishes their batches."""
        transforms = self.batch_transform is not None
        stage = StageSettings(memory_bytes, sends_uint8 and not transforms, transforms)
        return replace(self, batch_transform=None, defers=self.defers or transforms, gpu=stage)

    def mixes_of_stream(self) -> dict[tuple[str, int], MixEpoch]:
        """The epoch of each Mix that a stream holds, by the attribute that leads to it and its number."""
        attributes = getattr(self.dataset, "__dict__", {}) if self.stream else {}
        return {
            (name, number): mix.mix_epoch
            for name, value in attributes.items()
            for number, mix in enumerate(mixes_in(value))
        }

    @property
    def has_stateful_workers(self) -> bool:
        """Whether a batch depends on what its worker did before, so that no other worker can make it."""
        return self.stream or self.as_torch

    @property
    def draws_by_position(self) -> bool:
        """Whether a step's draws follow from the sample's position, and not from the global generators."""
        return self.seeded or self.always_seeded

    def draw_key(self, key: int) -> int | None:
        """`key` if steps draw by position, and otherwise None."""
        return key if self.draws_by_position else None

    @property
    def is_plain_data(self) -> bool:
        """Whether the dataset is only a list, an array or the like, so reading it runs no users' code."""
        dataset = self.dataset
        return type(dataset) in (list, tuple, range, np.ndarray) or quirks.is_plain_tensor_dataset(dataset)

    @property
    def stacks_natively(self) -> bool:
        """Whether the reader writes whole batches, so that nothing is left to collate."""
        return isinstance(self.dataset, Reader) and self.dataset.stacks and self.collates_as_usual

    @property
    def collates_as_usual(self) -> bool:
        return self.batched and self.collate_fn is None and not self.amends_collation

    @property
    def runs_user_code(self) -> bool:
        """Whether this compiled job runs users' code, which may write files, so is unsafe to repeat."""
        has_functions = (
            self.collate_fn or self.amends_collation or self.worker_init_fn or self.batch_transform
        )
        return bool(has_functions) or not (self.stacks_natively or self.is_plain_data)


class BatchRequest(NamedTuple):
    """A request for one batch. The batch depends on nothing but this and the job."""

    epoch: int
    base_seed: int
    key: int  # The key of the epoch's random draws.
    position: int  # The position in the epoch of the batch's first sample.
    indices: Any  # One index if the job is not batched. For a stream, only their number matters.
    spares: Any = None  # The indices that may replace bad samples. None allows any row of the dataset.
    resume: Any = None  # For a stateful worker's new process: a `WorkerCheckpoint`, or a stream's `Resume`.
    on_cpu: bool = False  # Whether a GPU has declined this batch, so that the CPU must make all of it.
    shared_seed: int | None = None  # The argument of `Job.seed_stream`.
    traced: bool = False  # Whether to find where the batch's time goes, for `explain()`.
    mix_epoch: int | None = None  # The epoch of any Mix in the dataset. None leaves it to the Mix.
    # For each Mix that a stream holds, the trainer's last call of its `set_epoch`.
    stream_mixes: dict[tuple[str, int], Told | None] | None = None

    def holds_only_integers(self) -> bool:
        """Whether plain pickle can send the request, which is several times cheaper than a codec."""
        if self.spares is not None or self.resume is not None or type(self.indices) is not list:
            return False
        return set(map(type, self.indices)) == {int}


def encode_request(codec: Codec, request: BatchRequest, reducers: Sequence[Reducer], *extras: Any) -> bytes:
    """Pickle a request for its task. `decode_request` gives it back, with the `extras`."""
    if not any(extras) and request.holds_only_integers():
        return pickle.dumps((tuple(request), ()), protocol=5)
    return codec.encode((tuple(request), extras), reducers).pickle


def decode_request(codec: Codec, pickled: bytes) -> tuple[BatchRequest, tuple[Any, ...]]:
    fields, extras = codec.decode(Encoded(pickled, (), ()))
    return BatchRequest(*fields), extras


def describe_indices(job: Job, indices: Any) -> str:
    """Name a batch's samples, for an error message."""
    if job.stream:
        return "a batch of the stream"
    if not job.batched:
        return f"sample {index_text(indices)}"
    with suppress(TypeError):  # `__getitems__` takes anything: a slice, say.
        indices = list(indices.tolist() if hasattr(indices, "tolist") else indices)
    return f"samples {index_text(indices, most=64)}"
