"""The random generators of a worker that is seeded once, whose batches each go on from the last."""

from __future__ import annotations

from typing import Any

from ...state.generators import (
    States,
    global_generators,
    raw_state_of,
    reseed,
    seeded_as_usual,
    set_states,
    states_of,
)
from ..owned_generators import OwnedGenerators
from ..seeding import derive

# Checkpoints store these prefixes: for generators that the job began with, and that it made on first use.
_OWNED, _LATE = "owned:", "late:"


class WorkerGenerators:
    """Saves and restores a worker's generators. Only those that have moved since seeding are saved."""

    def __init__(self) -> None:
        self._as_seeded: States = {}
        self._raw_as_seeded: dict[str, object] = {}
        self._owned: OwnedGenerators | None = None
        self._first_seed = 0
        self._set_by_init_fn: States = {}  # Global ones that `worker_init_fn` seeded in a way of its own.

    def note_seeding(self) -> None:
        self._note_as_seeded(global_generators())

    def _note_as_seeded(self, generators: dict[str, Any]) -> None:
        self._as_seeded |= states_of(generators)
        self._raw_as_seeded |= {name: raw_state_of(each) for name, each in generators.items()}

    def note_start(self, owned: OwnedGenerators, base_seed: int, worker: int) -> None:
        """Begin to follow the job's own generators too. Call it once `worker_init_fn` has run."""
        generators, seed = global_generators(), base_seed + worker
        self._set_by_init_fn = {
            name: state
            for name, state in self.moved().items()
            if not any(seeded_as_usual(generators[name], each) for each in (seed % 2**32, seed))
        }
        self._owned, self._first_seed = owned, base_seed
        self._note_as_seeded(self._owned_by_name())

    def keep_init_fns_seeds(self, base_seed: int) -> None:
        """After seeding a new pass, keep workers as alike or different as `worker_init_fn` made them."""
        generators = global_generators()
        if base_seed == self._first_seed:
            set_states(generators, self._set_by_init_fn)
            return
        for name, state in self._set_by_init_fn.items():
            reseed(generators[name], derive(base_seed, repr(state)))

    def moved(self) -> States:
        generators = (global_generators() | self._owned_by_name()).items()
        states = states_of({name: each for name, each in generators if self._may_have_moved(name, each)})
        return {name: state for name, state in states.items() if state != self._as_seeded.get(name)}

    def _may_have_moved(self, name: str, generator: Any) -> bool:
        """Most never do, and converting their states would take longer than making a small batch."""
        raw = self._raw_as_seeded.get(name)
        return raw is None or raw != raw_state_of(generator)

    def owned_states(self) -> States:
        """The states of all the job's own generators, which another trainer may have seeded differently."""
        return states_of(self._owned_by_name())

    def restore(self, moved: States, *, owned: bool = True) -> None:
        set_states(global_generators() | (self._owned_by_name() if owned else {}), self._as_seeded | moved)

    def is_missing_any_of(self, moved: States) -> bool:
        """Whether the job has yet to make, in this process, a generator that it had made in another."""
        return any(name.startswith(_LATE) for name in moved.keys() - self._owned_by_name().keys())

    def _owned_by_name(self) -> dict[str, Any]:
        if (owned := self._owned) is None:
            return {}
        return {
            (_LATE if name in owned.late else _OWNED) + name: each for name, each in owned.by_name.items()
        }
