"""A worker's exception, carried so that the trainer can raise one of the same type.

The text always arrives. The type, arguments and attributes are pickled apart, as any may fail.
"""

from __future__ import annotations

import contextlib
import os
import socket
import traceback
from dataclasses import dataclass
from typing import Any

from ..protocol.codec import Codec
from ..protocol.messages import Encoded
from .blame import culprit_of


class WorkerTraceback(Exception):
    """The cause of an exception whose own text has no room for the worker's traceback."""


class _Unquoted(str):
    """KeyError shows the repr of its argument, which would put the traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Failure:
    text: str
    kind: bytes | None
    attributes: bytes | None
    whole: bytes | None
    errno: int | None

    @classmethod
    def of(cls, error: BaseException, worker: int, codec: Codec) -> Failure:
        def pickled(value: Any) -> bytes | None:
            try:
                return codec.encode(value).pickle
            except Exception:
                return None

        culprit = culprit_of(error)
        text = (
            f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
            f"It was raised{f' while loading {culprit},' if culprit else ''} "
            f"on {socket.gethostname()} (pid {os.getpid()}).\n"
            f"Original {''.join(traceback.format_exception(error))}"
        )
        attributes = {name: value for name, value in vars(error).items() if name != "__notes__"}
        errno = error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None
        return cls(text, pickled(type(error)), pickled(attributes), pickled(error), errno)

    def rebuild(self, codec: Codec) -> BaseException:
        def unpickled(data: bytes | None) -> Any:
            try:
                return None if data is None else codec.decode(Encoded(data, (), ()))
            except Exception:
                return None

        retold = self._retell(unpickled(self.kind), unpickled(self.attributes) or {})
        if retold is not None and self.text in str(retold):
            return retold
        error = unpickled(self.whole)
        if not isinstance(error, BaseException):
            error = retold
        if error is None:
            return RuntimeError(self.text)
        error.__cause__ = WorkerTraceback(self.text)
        return error  # type: ignore[no-any-return]

    def _retell(self, kind: Any, attributes: dict[str, Any]) -> BaseException | None:
        """An instance whose one argument is the text, whatever the constructor asks for."""
        with contextlib.suppress(Exception):
            error: BaseException = kind.__new__(kind)
            error.args = (_Unquoted(self.text),)
            vars(error).update(attributes)
            if isinstance(error, OSError):
                error.errno = self.errno
            str(error)
            return error
        return None
