"""Ties an exception to the sample that raised it, without changing its type or arguments."""

from __future__ import annotations

from ..samplers.mix_epoch import index_text

_ATTRIBUTE = "_feedline_culprit"
_NOTE = "It was raised while loading"


def blame(error: BaseException, index: object, name: str | None = None) -> None:
    """Record that `error` came from the sample at `index`, stored as `name` (a file, say)."""
    blame_on(error, f"sample {index_text(index)}" + (f" ({name!r})" if name else ""))


def blame_on(error: BaseException, culprit: str) -> None:
    """Record what was being loaded when `error` was raised. The innermost record wins, as the most exact."""
    vars(error).setdefault(_ATTRIBUTE, culprit)  # Not setattr, which frozen classes refuse.


def culprit_of(error: BaseException) -> str | None:
    return vars(error).get(_ATTRIBUTE)


def take_culprit(error: BaseException) -> str | None:
    """Remove and return the record, as the same exception may be raised again for another sample."""
    culprit: str | None = vars(error).pop(_ATTRIBUTE, None)
    return culprit


def note_culprit(error: Exception) -> None:
    """Turn the record into the exception's one such note. Python 3.10 and frozen classes lack `add_note`."""
    if culprit := take_culprit(error):
        notes = [note for note in vars(error).get("__notes__", ()) if not str(note).startswith(_NOTE)]
        vars(error)["__notes__"] = [*notes, f"{_NOTE} {culprit}."]


class StrayStopError(RuntimeError):
    """Takes the place of a StopIteration from users' code, which would end the trainer's loop in silence."""

    @classmethod
    def at(cls, culprit: object) -> StrayStopError:
        return cls(f"StopIteration was raised while loading {culprit}")
