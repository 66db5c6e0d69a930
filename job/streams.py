"""Reads one lane's copy of a stream (an IterableDataset)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .blame import blame_on
from .checksums import checksum_of_samples
from .datapipes import PipeSetup
from .own_state import has_own_state
from .plain import from_plain
from .scopes import draws_of, scope_of
from .seeding import derive
from .spec import Job, Order

if TYPE_CHECKING:
    from collections.abc import Iterator


class StreamReader:
    def __init__(self, job: Job, lane: int) -> None:
        self.items = 0  # Asked for in this pass.
        self.checksum: int | None = 0  # Of this pass's items. None once nothing will be checked against it.
        self._job = job
        self._lane = lane
        self._stream: Iterator[Any] | None = None
        self._loaded: Any = None  # The state that the dataset was given, until it has been read from.

    @property
    def ended(self) -> bool:
        return self._stream is None

    def state_owners(self) -> dict[str, Any]:
        """As in torchdata, the dataset may have a state, or its iterator, or both."""
        dataset = self._job.dataset
        owners = {"dataset": dataset, "iterator": None if self._stream is dataset else self._stream}
        return {name: owner for name, owner in owners.items() if has_own_state(owner)}

    def open(self, shared_seed: int | None, items: int = 0, states: dict[str, Any] | None = None) -> None:
        """Begin a pass, or go on after `items` from the states that were taken there."""
        self._stream, self.items, self.checksum = None, items, None if items else 0
        if shared_seed is not None and isinstance(self._job.worker_init_fn, PipeSetup):
            self._job.worker_init_fn.seed(shared_seed)
        if states and "dataset" in states:
            self._loaded = from_plain(states["dataset"])
            self._job.dataset.load_state_dict(self._loaded)
        self._stream = stream = iter(self._job.dataset)
        name = "dataset" if stream is self._job.dataset else "iterator"  # The former may just have rewound.
        if items and states and name in states:
            stream.load_state_dict(from_plain(states[name]))

    def read(self, order: Order) -> list[Any]:
        """Empty at the stream's end."""
        wanted = len(order.indices) if self._job.batched else 1
        begins = self.items == 0 and not self.ended
        samples = self._take(wanted, order.key)
        if self._loaded is not None and (samples or begins):
            self._forget_loaded()
            if not samples:  # The state was that of the last pass's end, and the stream went on from there.
                self._stream, self.items = iter(self._job.dataset), 0
                samples = self._take(wanted, order.key)
        if self.checksum is not None:
            self.checksum = checksum_of_samples(samples, self.checksum)
        return [] if self._job.drop_last and len(samples) < wanted else samples

    def _take(self, wanted: int, key: int) -> list[Any]:
        samples: list[Any] = []
        with scope_of(self._job, derive(key, "lane", self._lane), 0):
            draws = draws_of(self._job)
            while self._stream is not None and len(samples) < wanted:
                draws.positions, draws.calls = (self.items,), {}
                self.items += 1
                try:
                    samples.append(next(self._stream))
                except StopIteration:
                    self._stream = None
                except Exception as error:
                    blame_on(error, f"item {self.items - 1} of the stream")
                    raise
        return samples

    def _forget_loaded(self) -> None:
        """A Hugging Face stream would begin every later pass from it too."""
        if getattr(self._job.dataset, "_starting_state_dict", None) is self._loaded:
            self._job.dataset._starting_state_dict = None
        self._loaded = None
