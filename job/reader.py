"""The one interface through which a worker gets samples, whatever kind of data they are.

A user's dataset, a stream and a compiled dataset are all readers, and the service cannot tell them apart. To
add a kind of data, subclass `Reader` and return one from the dataset's `__feedline__` method.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..protocol.memory import Allocate, aligned_empty
from ..protocol.messages import Report

if TYPE_CHECKING:
    from .report import Note


@dataclass(frozen=True, slots=True)
class RowSelection:
    """The samples that a reader is asked for: a whole batch, or a part of one."""

    rows: Any  # What to read: the sampler's indices, or an int64 array of rows in a fused dataset's member.
    key: int | None  # The key of the epoch's random draws. With None, they come from global generators.
    positions: Sequence[int]  # Each sample's position in the epoch, which decides its draws.
    indices: Sequence[Any]  # The sampler's indices for the whole batch.
    slots: Sequence[int]  # Each sample's place in the batch. These are not slots of shared memory.
    reads: Any = None  # The reads that `Reader.started` has begun, if it has been called.

    @classmethod
    def whole(cls, indices: Any, key: int | None, positions: Sequence[int]) -> RowSelection:
        return cls(indices, key, positions, indices, range(len(positions)))

    def __len__(self) -> int:
        return len(self.positions)

    def index(self, at: int) -> Any:
        """The sampler's index for the sample `at`, counted in this selection. Errors name a sample by it."""
        return self.indices[self.slots[at]]

    def part(self, some: slice) -> RowSelection:
        reads = self.reads and self.reads[some]
        return RowSelection(
            self.rows[some], self.key, self.positions[some], self.indices, self.slots[some], reads
        )

    def one_by_one(self) -> Iterator[RowSelection]:
        return (self.part(slice(at, at + 1)) for at in range(len(self)))


@dataclass(frozen=True)
class StageSettings:
    """What a CPU worker needs to know of the GPU stage that finishes its batches."""

    memory_bytes: int
    sends_uint8: bool  # Whether the stage sends batches on as uint8, for the trainer to finish.
    transforms: bool  # Whether the stage runs a batch_transform, which the worker then does not have.


class Output(NamedTuple):
    """Where a reader is to write a batch, and how far it is to finish it."""

    allocate: Allocate = aligned_empty  # Returns a byte array in memory that goes to the trainer uncopied.
    defer: bool = False  # Whether a field may be a `Deferred`, whose last step is left to the trainer.
    gpu: StageSettings | None = None  # If set, a field may be left for this GPU stage to decode.


class Reader(ABC):
    """Reads one dataset, as separate samples or straight into a batch.

    Only `samples` is required. `stacks` and `batch` save collating, and `sources`, `with_sources` and
    `started` let Feedline cache the dataset's bytes and read them ahead.
    """

    reads_one_by_one: ClassVar[bool] = False  # Whether a batch may be put together from single reads.
    can_repeat: ClassVar[bool] = True  # Whether a read that failed may be tried again. A stream's may not.

    @abstractmethod
    def samples(self, selection: RowSelection) -> Sequence[Any]:
        """Read the selected samples, in the types that the user's dataset gives."""

    @property
    def stacks(self) -> bool:
        """Whether `batch` works. It may be repeated or killed, so it must run none of users' code."""
        return False

    @property
    def field_names(self) -> Sequence[str]:
        """If samples are dicts, the key of each array that `batch` gives."""
        return ()

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        """Read one array for each field, equal to the default collation of `samples`."""
        raise NotImplementedError

    @property
    def sources(self) -> Sequence[Any]:
        """The `ByteSource`s that the reader takes encoded samples from. Remote ones are read ahead."""
        return ()

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        """Return the same reader with `wrap(source, decoding)` for each source, which is how it is cached.

        `decoding` is None if the reader takes only encoded bytes. One that can also take decoded images from
        a cache passes its decoder and its number of channels.
        """
        return self

    def started(self, selection: RowSelection) -> RowSelection:
        """Begin reading, and return `selection` with its `reads`. The read-ahead thread may call it."""
        return selection

    @property
    def notes(self) -> Sequence[Note]:
        """Its lines in `explain()`, if there is more to say than its name."""
        return ()

    @property
    def draws_in_turn(self) -> bool:
        """Whether, with no key, `batch` draws from the global generators, so that order matters."""
        return False

    def feed_gpu(self) -> None:
        """Tell the reader that its batches will go to a GPU stage."""
        return

    def reported(self, report: Report, loaded: Sequence[Any]) -> Report:
        """Return `report` with the reader's own figures added. `loaded` is what `batch` gave, if it ran."""
        return report
