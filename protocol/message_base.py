"""What all messages share."""

from __future__ import annotations

from dataclasses import MISSING, FrozenInstanceError, dataclass, fields
from typing import Any, ClassVar, NoReturn

from typing_extensions import dataclass_transform


@dataclass_transform(frozen_default=True)
class Message:
    """Subclasses are frozen dataclasses, known on the wire by their names.

    Their methods are written once, here: generating them would add a tenth to each process's start-up.
    """

    types: ClassVar[dict[str, type[Message]]] = {}
    _defaults: ClassVar[dict[str, Any]]  # For every field, in order. MISSING if it has none.

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or else `dataclass` works out a signature for it.
        kind: Any = dataclass(init=False, repr=False, eq=False)(cls)
        cls._defaults = {field.name: field.default for field in fields(kind)}
        Message.types[cls.__name__] = cls

    def __init__(self, *values: Any, **named: Any) -> None:
        attributes, defaults = vars(self), self._defaults
        attributes.update(zip(defaults, values, strict=False))
        if len(values) < len(defaults):
            for name in list(defaults)[len(values) :]:
                value = attributes[name] = named.pop(name, defaults[name])
                if value is MISSING:
                    raise TypeError(f"{type(self).__name__} needs its field {name}")
        if named or len(values) > len(defaults):
            raise TypeError(f"{type(self).__name__} has only the fields {list(defaults)}, once each")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({listed})"
