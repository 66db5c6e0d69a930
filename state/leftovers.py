"""Finds what a pass leaves in a stream's attributes, such as a buffer or a count of passes.

With no workers, or persistent ones, the next epoch reads the same copy of the stream, and begins with those.
A `state_dict()` may leave them out, so small ones are saved beside it. The rest are listed as unsaved, which
makes a loader that resumes check the state by reading the last pass again.
"""

from __future__ import annotations

import io
import json
import logging
import operator
import types
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

from .checksums import UnreadableError, checksum_of_object
from .generators import is_private_generator, set_states, states_of
from .json_state import from_json, to_json
from .libraries import is_own_class
from .own_state import is_hugging_faces

_MAX_DEPTH = 3
_MAX_ATTRIBUTES = 2000
_MAX_SAVED_BYTES = 1 << 16
_NOT_DATA = type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger

_Fingerprint = tuple[int, ...]


class Leftovers:
    """Watches the attributes of one copy of a stream, a pass at a time."""

    def __init__(self, dataset: Any) -> None:
        self.changed: tuple[str, ...] = ()
        self._dataset = dataset
        self._at_start: dict[str, _Fingerprint] = {}

    def begin_pass(self, changed_before: Iterable[str]) -> None:
        """Earlier passes changed the attributes in `changed_before`."""
        self.changed = tuple(changed_before)
        self._at_start = {
            path: _fingerprint(value, self._at_start.get(path))
            for path, value in self._attributes(None).items()
        }

    def saved(self) -> dict[str, Any] | None:
        """The changed attributes in JSON-safe form. They may depend on each other, so it is all or None."""
        try:
            values = {path: operator.attrgetter(path)(self._dataset) for path in self.changed}
            if any(isinstance(each, Sized) and _length(each) > _MAX_SAVED_BYTES for each in values.values()):
                return None
            saved = {path: to_json(value) for path, value in values.items()}
        except (TypeError, AttributeError, RecursionError):
            return None
        return saved if len(json.dumps(saved)) <= _MAX_SAVED_BYTES else None

    def look(self, *, has_own_state: bool) -> tuple[str, ...]:
        """Bring `changed` up to date. Returns those attributes that may decide what the next pass gives."""
        now = {
            path: value
            for path, value in self._attributes(self._at_start).items()
            if _is_unfinished(value) or _differs(value, self._at_start.get(path))
        }
        self.changed = tuple(sorted({*self.changed, *now}))
        if has_own_state:
            return self.changed
        # A stream that has no state may still open files and fill caches, which a new copy does again.
        return tuple(path for path, value in now.items() if type(value) is int or _is_unfinished(value))

    def _attributes(self, at_start: dict[str, Any] | None) -> dict[str, Any]:
        """The attributes by dotted path. An object that the pass has made counts as a whole."""
        found: dict[str, Any] = {}
        owners = [("", self._dataset)]
        for prefix, owner in owners:
            for name, value in list(getattr(owner, "__dict__", {}).items())[:_MAX_ATTRIBUTES]:
                path = f"{prefix}{name}"
                if is_ignored(value):
                    continue
                found[path] = value
                is_open = path.count(".") < _MAX_DEPTH and len(found) < _MAX_ATTRIBUTES
                if (
                    is_open
                    and _has_attributes(value)
                    and (at_start is None or not _differs(value, at_start.get(path)))
                ):
                    owners.append((f"{path}.", value))
        return found


def restore_leftovers(dataset: Any, saved: dict[str, Any]) -> None:
    for path, plain in saved.items():
        parent, _, name = path.rpartition(".")
        owner = operator.attrgetter(parent)(dataset) if parent else dataset
        attributes, value = vars(owner), from_json(plain)
        if is_private_generator(value) and type(attributes.get(name)) is type(value):
            set_states({name: attributes[name]}, states_of({name: value}))  # Other objects may share it.
        else:
            attributes[name] = value


def is_ignored(value: Any) -> bool:
    """Whether it holds no state: Feedline's steps keep only caches, and Hugging Face streams begin afresh."""
    return is_own_class(type(value)) or isinstance(value, _NOT_DATA) or is_hugging_faces(value)


def _has_attributes(value: Any) -> bool:
    is_data = isinstance(value, dict | list | io.IOBase) or is_private_generator(value)
    return hasattr(value, "__dict__") and not is_data and not hasattr(type(value), "__array__")


def _differs(value: Any, earlier: _Fingerprint | None) -> bool:
    return _fingerprint(value, earlier) != earlier


def _fingerprint(value: Any, earlier: _Fingerprint | None) -> _Fingerprint:
    """A value that has no checksum counts by its identity and length.

    Such a value is not read again, since it takes long to find that a tokenizer's vocabulary is too large.
    """
    if _has_attributes(value) or isinstance(value, Iterator):
        return (id(value),)
    by_identity = id(value), _length(value)
    if earlier != by_identity:
        with suppress(UnreadableError):
            return (checksum_of_object(value),)
    return by_identity


def _length(value: Any) -> int:
    try:
        return operator.length_hint(value)
    except Exception:
        return 0


def _is_unfinished(value: Any) -> bool:
    """Whether it is an iterator that may have more to give."""
    if isinstance(value, types.GeneratorType):
        return value.gi_frame is not None
    is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return is_iterator and not hasattr(value, "__dict__") and operator.length_hint(value, 1) > 0
