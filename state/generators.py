"""Saves, restores and seeds random generators, with states in JSON-safe form. MXNet's cannot be saved."""

from __future__ import annotations

import base64
import random
import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..system.registry import quirks
from .json_state import as_text, from_json, to_json

States = dict[str, Any]

_PYTHON_WORDS = struct.Struct("<625I")


def global_generators() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {"python": random, "numpy": np.random, **({"torch": torch.default_generator} if torch else {})}


def is_private_generator(value: object) -> bool:
    """Whether `value` is a random generator, and not one of the global ones."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        return value is not torch.default_generator
    if isinstance(value, np.random.RandomState):
        return value is not quirks.global_random_state()
    return type(value) is random.Random or isinstance(value, np.random.Generator)


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    for name in generators.keys() & states.keys():
        _set_state(generators[name], states[name])


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return to_json(_bits_of(generator).state)
    if hasattr(generator, "getstate"):
        version, words, gauss = random.Random.getstate(_pythons(generator))
        return [version, as_text(_PYTHON_WORDS.pack(*words)), gauss]
    if hasattr(generator, "manual_seed"):
        return as_text(generator.get_state().numpy().tobytes())
    return to_json(generator.get_state(legacy=False))


def raw_state_of(generator: Any) -> object:
    """A value that is equal for equal states only, and is far quicker to get than `state_of`, or else None.

    For `np.random` it leaves out any spare normal number, so compare it only with that of a fresh seeding.
    """
    if generator is np.random:
        return quirks.global_random_words()
    if hasattr(generator, "getstate"):
        return random.Random.getstate(_pythons(generator))
    return generator.get_state().numpy().tobytes() if hasattr(generator, "manual_seed") else None


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        _bits_of(generator).state = from_json(state)
    elif hasattr(generator, "getstate"):
        words = _PYTHON_WORDS.unpack(base64.b64decode(state[1]))
        random.Random.setstate(_pythons(generator), (state[0], words, state[2]))
    elif hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    else:
        generator.set_state(from_json(state))


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _pythons(generator: Any) -> Any:
    """The object that holds the state of a `random.Random`, or of the `random` module."""
    return vars(random)["_inst"] if generator is random else generator


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator in place, as other objects may refer to it."""
    if generator is np.random:
        generator = quirks.global_random_state()
    if hasattr(generator, "getstate"):
        generator.seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        set_seed_sequence(generator, np.random.SeedSequence(seed))
    elif not isinstance(generator, np.random.RandomState):
        generator.manual_seed(seed)
    else:  # Its own `seed` would forget how it was first seeded, and suits only one kind of bit generator.
        bits = type(quirks.bit_generator_of(generator))(seed)
        generator.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})


def set_seed_sequence(bits: Any, sequence: Any) -> None:
    """Seed a bit generator. `spawn` uses the sequence and not the state, and only this call replaces that."""
    type(bits).__init__(bits, sequence)


def seeded_as_usual(generator: Any, seed: int) -> bool:
    """Whether the generator is in the state that its library's usual seeding with `seed` gives."""
    if generator is np.random or isinstance(generator, np.random.RandomState):
        usual: Any = np.random.RandomState(seed % 2**32)
    elif isinstance(generator, np.random.BitGenerator):
        usual = type(generator)(seed)
    elif hasattr(generator, "getstate"):
        usual = random.Random(seed)
    else:
        usual = sys.modules["torch"].Generator().manual_seed(seed)
    return bool(state_of(generator) == state_of(usual))


def given_seed(generator: Any) -> str | None:
    """Text that stands for a generator's seed, or else its state. None if the system seeded it."""
    if hasattr(generator, "initial_seed"):
        return f"torch {generator.initial_seed()}"
    if isinstance(generator, random.Random):
        return None if _has_system_seed(generator) else str(state_of(generator))
    bits = quirks.bit_generator_of(generator)
    if not isinstance(sequence := quirks.seed_sequence_of(bits), np.random.SeedSequence):
        return str(state_of(generator))
    if isinstance(sequence.entropy, int) and sequence.entropy >> 96:  # NumPy takes 128 bits from the system.
        return None
    return f"{type(bits).__name__} {sequence.generate_state(4).tolist()}"


def _has_system_seed(generator: random.Random) -> bool:
    """Whether the system's entropy seeded a Python generator. Once it has drawn, the answer is False.

    Python seeds MT19937 by repeating a key over its 624 words, and takes a key of 624 words from the system.
    This undoes the two passes of that seeding, and sees whether the key repeats.
    """
    *words, drawn = random.Random.getstate(generator)[1]
    if drawn != len(words) or words[0] != 0x80000000:
        return False

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & 0xFFFFFFFF

    first_pass = [
        (words[at] + at) & 0xFFFFFFFF ^ mixed(words[at - 1], 1566083941) for at in range(len(words))
    ]
    key, before = set(), 19650218
    for at in range(1, len(words)):
        before = (mixed(before, 1812433253) + at) & 0xFFFFFFFF
        key.add((first_pass[at] - (before ^ mixed(first_pass[at - 1], 1664525))) & 0xFFFFFFFF)
    return len(key) > len(words) // 2


class Borrowed:
    """A context in which the global generators go on from saved states. Outside it they are the trainer's.

    A generator that is already in its saved state was restored by the trainer, and is used as it is.
    """

    def __init__(self, saved: States) -> None:
        self._set_aside = unlike_the_globals(saved)  # Inside the context, these are the trainer's states.
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth and self._set_aside:
            self._swap()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth and self._set_aside:
            self._swap()

    def _swap(self) -> None:
        generators = {name: each for name, each in global_generators().items() if name in self._set_aside}
        present = states_of(generators)
        set_states(generators, self._set_aside)
        self._set_aside = present


def unlike_the_globals(states: States) -> States:
    """Those of `states` that the global generators are not in."""
    now = states_of(global_generators()) if states else {}
    return {name: state for name, state in states.items() if now.get(name, state) != state}
