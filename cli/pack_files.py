"""The files that `feedline pack` and `feedline tokenize` write. A result appears only when it is whole."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from ..sources.formats.recordio import CLASSES_SUFFIX, RecordWriter, encode_classes
from ..sources.storage.locations import scheme_of


def checked_destination(destination: str, overwrite: bool) -> Path:
    path = Path(destination).expanduser()
    if scheme_of(destination):
        raise ValueError(f"DEST must be on this machine: pack to a file, and copy that to {destination}")
    if path.suffix != ".rec":
        raise ValueError(f"DEST must end in .rec, but is {destination}")
    _require_free(_with_companions(path), overwrite)
    return path


def _require_free(paths: Sequence[Path], overwrite: bool) -> None:
    for each in paths:
        if each.is_dir():
            raise IsADirectoryError(f"{each} is a folder: choose another DEST")
        if os.path.lexists(each) and not overwrite:
            raise FileExistsError(f"{each} exists: choose another DEST, or pass --overwrite")


@contextmanager
def record_files(path: Path, classes: Sequence[str]) -> Iterator[RecordWriter]:
    path.parent.mkdir(parents=True, exist_ok=True)
    paths = _with_companions(path)
    with ExitStack() as stack:
        records, index, names = files = [stack.enter_context(_unfinished(each, "pack")) for each in paths]
        yield RecordWriter(records, index)
        names.write(encode_classes(classes))
        _sync(files)
        path.unlink(missing_ok=True)  # So that old records are never seen with the new index.
        for each in reversed(paths):
            os.replace(_partial(each), each)


def token_paths(destination: str) -> list[Path]:
    """The `.bin` and the `.idx` for `destination`, which is a folder, their prefix or the name of either."""
    path = Path(destination).expanduser()
    if scheme_of(destination):
        raise ValueError("DEST must be on this machine: write the files here, and copy them")
    if path.is_dir() or destination.endswith(os.sep):
        path /= "tokens"
    stem = path.stem if path.suffix in (".bin", ".idx") else path.name
    return [path.with_name(f"{stem}.bin"), path.with_name(f"{stem}.idx")]


@contextmanager
def token_files(paths: Sequence[Path], overwrite: bool) -> Iterator[list[BinaryIO]]:
    """Open a `.bin` and its `.idx`, which take the place of an older pair if all goes well.

    Two files cannot be replaced at once. So the `.bin` goes first and comes last, and is never seen with
    another's index or with none. The older pair is kept aside until then, even if the process is killed.
    """
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        files = [stack.enter_context(_unfinished(each, "tokenize")) for each in paths]
        _settle(paths)
        _require_free(paths, overwrite)
        yield files
        _sync(files)
        stack.callback(_settle, paths)
        for each in filter(os.path.lexists, paths):
            os.replace(each, _aside(each))
        for each in reversed(paths):
            os.replace(_partial(each), each)


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.replaced")


def _settle(paths: Sequence[Path]) -> None:
    """Remove the files that were put aside, or put them back if the new ones did not all arrive."""
    has_arrived = os.path.lexists(paths[0])
    for each in reversed(paths):
        if has_arrived:
            _aside(each).unlink(missing_ok=True)
        elif os.path.lexists(_aside(each)):
            os.replace(_aside(each), each)


def _sync(files: Sequence[BinaryIO]) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())


def _with_companions(path: Path) -> list[Path]:
    return [path, path.with_suffix(".idx"), path.with_name(path.stem + CLASSES_SUFFIX)]


def _partial(path: Path) -> Path:
    """The name of an unfinished file. It is fixed, so that the next run takes over what a killed one left."""
    return path.with_name(f"{path.name}.partial")


@contextmanager
def _unfinished(path: Path, command: str) -> Iterator[BinaryIO]:
    partial = _partial(path)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
        if not (_lock(file) and _is_at(file, partial)):
            raise OSError(
                f"another `feedline {command}` is writing {path}: wait for it, or choose another DEST"
            )
        try:
            file.truncate()
            yield file
        finally:
            if _is_at(file, partial):
                partial.unlink()


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some network file systems have no locks.
    return True


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
