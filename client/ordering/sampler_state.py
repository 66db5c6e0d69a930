"""What decides an epoch's order besides the seed: samplers' epochs, own states and generators."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...samplers.mix_epoch import in_epoch
from ...samplers.sampling import SAMPLER, Sampling
from ...state.generators import States, global_generators, is_private_generator, set_states, states_of
from ...state.json_state import from_json, to_json
from ...state.own_state import OwnStates, has_own_state
from ...system.registry import quirks

_MAX_NESTING = 8


@dataclass(frozen=True)
class SamplerState:
    """The saved state of a loader's samplers."""

    told: int | None = None  # The last number that the loader's `set_epoch` passed on.
    epochs: dict[str, int] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    generators: States = field(default_factory=dict)
    rollover: list[Any] = field(default_factory=list)


def nested_samplers(source: Any, name: str = "sampler", depth: int = 0) -> dict[str, Any]:
    """`source` and the samplers that it wraps, outermost first, keyed by attribute path."""
    if source is None or depth > _MAX_NESTING:
        return {}
    found = {name: source}
    for inner in quirks.INNER_SAMPLER_NAMES:
        found |= nested_samplers(_attributes(source).get(inner), f"{name}.{inner}", depth + 1)
    return found


def _attributes(owner: object) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def tell_epoch(parts: Iterable[Any], epoch: int) -> None:
    for part in parts:
        if callable(tell := getattr(part, "set_epoch", None)):
            with in_epoch(epoch):
                tell(epoch)


class SamplerParts:
    """The user's samplers, dataset and generator, whose state a `SamplerState` saves and restores."""

    def __init__(
        self, sampling: Sampling, dataset: Any, generator: Any, *, seeded: bool, told: int | None
    ) -> None:
        self.sampling = sampling
        self._told = told
        samplers = nested_samplers(sampling.source)
        self._numbered = samplers | ({"dataset": dataset} if hasattr(type(dataset), "set_epoch") else {})
        stateful = [name for name, sampler in samplers.items() if has_own_state(sampler)]
        self.state_owners = {name: samplers[name] for name in stateful[:1]}  # The outermost saves all.
        self.own_states = OwnStates("sampler")
        owned = {
            f"{name}.{attribute}": value
            for name, sampler in samplers.items()
            for attribute, value in _attributes(sampler).items()
            if sampling.kind == SAMPLER or not seeded
        }
        if not seeded and all(value is not generator for value in owned.values()):
            owned["loader.generator"] = generator
        self._private = {name: value for name, value in owned.items() if is_private_generator(value)}
        self._seeded = seeded

    def generator_states(self, *, with_globals: bool) -> States:
        return states_of(self._private | (global_generators() if with_globals and not self._seeded else {}))

    def state(self, generators: States) -> SamplerState:
        epochs = {name: getattr(part, "epoch", None) for name, part in self._numbered.items()}
        return SamplerState(
            self._told,
            {name: epoch for name, epoch in epochs.items() if type(epoch) is int},
            self.own_states.take(self.state_owners, before_use=True) or {},
            generators,
            self._rollover(),
        )

    def _rollover(self) -> list[Any]:
        left = self.sampling.rollover.get() if self.sampling.rollover else []
        try:
            return [index.__index__() if hasattr(index, "__index__") else to_json(index) for index in left]
        except TypeError as error:
            self.own_states.error = (
                f"an index that was rolled over is {error}, which a checkpoint cannot hold"
            )
            return []

    def restore(self, state: SamplerState) -> None:
        """Restore everything but the global generators, which belong to the trainer."""
        if state.told is not None:
            tell_epoch(self._numbered.values(), state.told)
        for name, part in self._numbered.items():
            if name in state.epochs and getattr(part, "epoch", None) != state.epochs[name]:
                if hasattr(part, "set_epoch"):
                    part.set_epoch(state.epochs[name])
                elif "epoch" in _attributes(part):  # A count of its own passes.
                    part.epoch = state.epochs[name]
        set_states(self._private, state.generators)
        self.load_own_states(state.states)
        if self.sampling.rollover:
            self.sampling.rollover.set(from_json(state.rollover))

    def load_own_states(self, states: dict[str, Any]) -> None:
        for name in self.state_owners.keys() & states.keys():
            self.state_owners[name].load_state_dict(from_json(states[name]))
