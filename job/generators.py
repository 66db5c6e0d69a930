"""Random generators' states, by name and in JSON-safe form. MXNet's generator cannot be saved."""

from __future__ import annotations

import base64
import random
import struct
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .plain import as_text, from_plain, to_plain

States = dict[str, Any]

_PYTHON_WORDS = struct.Struct("<625I")


def global_generators() -> dict[str, Any]:
    torch = sys.modules.get("torch")
    return {"python": random, "numpy": np.random, **({"torch": torch.default_generator} if torch else {})}


def is_private_generator(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Generator):
        return value is not torch.default_generator
    if isinstance(value, np.random.RandomState):
        return value is not np.random.mtrand._rand
    return type(value) is random.Random or isinstance(value, np.random.Generator)


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: _state_of(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    for name in generators.keys() & states.keys():
        _set_state(generators[name], states[name])


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return to_plain(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, as_text(_PYTHON_WORDS.pack(*words)), gauss]
    if hasattr(generator, "manual_seed"):
        return as_text(generator.get_state().numpy().tobytes())
    return to_plain(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = from_plain(state)
    elif hasattr(generator, "getstate"):
        generator.setstate((state[0], _PYTHON_WORDS.unpack(base64.b64decode(state[1])), state[2]))
    elif hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    else:
        generator.set_state(from_plain(state))


class Borrowed:
    """Inside it, the global generators go on from saved states. Outside, the trainer's are untouched.

    One that is in its saved state already was restored by the trainer, and is used as it is.
    """

    def __init__(self, saved: States) -> None:
        self._generators = {
            name: generator
            for name, generator in global_generators().items()
            if name in saved and saved[name] != _state_of(generator)
        }
        self._set_aside = saved
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth and self._generators:
            self._swap()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth and self._generators:
            self._swap()

    def _swap(self) -> None:
        present = states_of(self._generators)
        set_states(self._generators, self._set_aside)
        self._set_aside = present
