"""Finds a dataset's files and their labels, in class folders or in a list, for any kind of file."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Iterable
from itertools import compress, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..paths import PathTable
from ..storage.base import LocalStorage, Storage
from ..storage.locations import Location, StorageOptions, as_root, locate, locate_together, scheme_of
from ..storage.redaction import redacted
from .folder_scan import FileKind, Scanned, scan_local, scan_remote, visible
from .labels import checked_classes
from .list_columns import Columns
from .lists import FileList, read_list

_MAX_ODD_PATHS_TRIED = 20


class LabelledFiles(NamedTuple):
    """A dataset's samples, with one row for each. A list may name a file in several rows."""

    storage: Storage
    root: Path | str
    files: PathTable  # Absolute paths, or URLs.
    labels: NDArray[Any]  # All -1 if there are none.
    classes: list[str]
    transcripts: list[str] | None = None
    spans: NDArray[np.float64] | None = None  # Each start and end, in seconds. An open end is infinite.


def find_labelled_files(
    kind: FileKind,
    root: Location,
    classes: Iterable[str] | None,
    allow_empty: bool,
    extensions: str | Iterable[str],
    file_root: Location | None,
    columns: Columns,
    options: StorageOptions,
    *,
    as_transcripts: bool = False,
) -> LabelledFiles:
    """Read the folder or the list at `root`. The arguments mean what `ImageFolder`'s do.

    Call it from a constructor that is under `redacting_errors`, as its errors quote URLs.
    """
    storage, name = locate(root, options)
    names = None if classes is None else checked_classes(classes)
    endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions))
    if kind.usual_lists and storage.split_suffix(name)[1].lower() not in kind.list_suffixes:
        lists = [storage.join(name, each) for each in kind.usual_lists]
        name = next(compress(lists, storage.look_up_optional(lists)), name)
    suffix = storage.split_suffix(name)[1].lower()
    if suffix in kind.list_suffixes and not os.path.isdir(name):
        [read] = storage.read_files([name])
        listed = read_list(name, suffix, read(), names, columns, kind, as_transcripts=as_transcripts)
        storage, folder = _folder_of(name, listed, file_root, storage, options)
        if kind.completes_paths:
            folder, listed = _completed(storage, folder, listed, endings, kind)
        paths = [_resolve(storage, folder, path) for path in listed.paths]
        if isinstance(storage, LocalStorage):
            paths = [path if path.isascii() else _as_on_disk(path) for path in paths]
        _require_files(storage, name, listed, paths, endings, kind)
        described = listed.labels, listed.classes, listed.transcripts, listed.spans
        return LabelledFiles(storage, as_root(storage, folder), PathTable(paths), *described)
    if (file_root, *columns) != (None, None, None):
        raise ValueError(
            f"{kind.root_option} and the columns' names are for a list, but {name} does not end in "
            f"{', '.join(kind.list_suffixes)}"
        )
    names, groups = _scan(storage, name, names, endings, allow_empty, kind)
    numbers = np.arange(len(names), dtype=np.int64) if names else np.array([-1], np.int64)
    files, labels = (
        PathTable([path for each in groups for path in each]),
        numbers.repeat(list(map(len, groups))),
    )
    return LabelledFiles(storage, as_root(storage, name), files, labels, names)


def _scan(
    storage: Storage,
    folder: str,
    classes: list[str] | None,
    endings: tuple[str, ...],
    allow_empty: bool,
    kind: FileKind,
) -> Scanned:
    """Scan class folders. A flat folder gives no classes, and one group of files."""
    loose: list[str] = []
    if not kind.needs_labels and classes is None:
        [(folders, files)] = storage.list_folders([storage.join(folder, "")])
        loose = [storage.join(folder, name) for name in visible(files, endings)]
        if loose and not visible(folders):
            return [], [loose]
    if isinstance(storage, LocalStorage):
        names, groups = scan_local(Path(folder), classes, endings, kind)
    else:
        names, groups = scan_remote(storage, folder, classes, endings, kind)
    empty = [name for name, paths in zip(names, groups, strict=True) if not paths]
    if len(empty) == len(names):
        if loose:
            return [], [loose]
        where = f"any class folder of {folder}" if names else folder
        raise FileNotFoundError(
            f"no file ending in {', '.join(endings)} in {where}: "
            f"check the path, or pass extensions=[...]. {kind.layout_hint}"
        )
    if loose:
        warnings.warn(
            f"skipped {len(loose)} {kind.noun}s that lie beside the class folders, such as "
            f"{redacted(loose[0])}: move them into one, or pass classes=[...]",
            stacklevel=5,
        )
    if empty and not allow_empty:
        raise FileNotFoundError(
            f"no {kind.noun}s for the classes {empty} in {folder}: pass allow_empty=True to keep "
            "their labels, or classes=[...] to leave them out, which renumbers the classes after them"
        )
    return names, groups


def _folder_of(
    name: str, listed: FileList, file_root: Location | None, storage: Storage, options: StorageOptions
) -> tuple[Storage, str]:
    """The storage that holds a list's files, and the folder in which its relative paths start."""
    folder = storage.split_suffix(name)[0].rpartition("/")[0] or "/"
    if file_root is not None:
        storage, folder = locate(file_root, options)
    schemes = [scheme_of(path) if "://" in path else None for path in listed.paths]
    if not any(schemes):
        return storage, folder
    kinds = [(scheme or scheme_of(folder) or "").replace("https", "http") for scheme in schemes]
    if (odd := next((row for row, kind in enumerate(kinds) if kind != kinds[0]), None)) is not None:
        raise ValueError(
            f"{name}, line {listed.lines[odd]}: {listed.paths[odd]} is in another kind of storage than "
            f"{listed.paths[0]}. Make a dataset of each kind, and concatenate them"
        )
    # One URL is checked for each host or bucket. All web URLs share a storage, so one serves for them.
    hosts = {
        kinds[0] == "http" or path.split("/", 3)[2]: path
        for path, scheme in zip(listed.paths, schemes, strict=True)
        if scheme
    }
    if all(schemes):
        return locate_together(list(hosts.values()), options)[0], folder
    return locate_together([file_root or name, *hosts.values()], options)[0], folder


def _completed(
    storage: Storage, folder: str, listed: FileList, endings: tuple[str, ...], kind: FileKind
) -> tuple[str, FileList]:
    """The folder and the list with what published lists leave out, as a few of the files show it.

    Common Voice leaves out its folder `clips`, and LJSpeech also the ending. Kinetics names a whole video and
    a span, and its files are cut to that span already, and named for both.
    """
    count, spans = len(listed.paths), listed.spans

    def path_of(row: int, ending: str, is_cut: bool) -> str:
        path = listed.paths[row]
        if not ending or path.lower().endswith(endings):
            return path
        times = "".join(f"_{time:06.0f}" for time in spans[row]) if is_cut and spans is not None else ""
        return path + times + ending

    folders = [folder, *(storage.join(folder, each) for each in kind.usual_folders)]
    cuts = (False,) if spans is None else (True, False)
    for row in dict.fromkeys([0, count // 2, count - 1]):
        path = listed.paths[row]
        is_whole = "://" in path or path.lower().endswith(endings)
        tried = list(product(folders, [("", False), *(() if is_whole else product(endings, cuts))]))
        names = [_resolve(storage, each, path_of(row, *form)) for each, form in tried]
        if len(set(names)) == 1:
            break
        if found := next(compress(tried, storage.look_up_optional(names)), None):
            folder, (ending, is_cut) = found
            paths = [path_of(row, ending, is_cut) for row in range(count)]
            return folder, listed._replace(paths=paths, spans=None if is_cut else spans)
    return folder, listed


def _resolve(storage: Storage, folder: str, path: str) -> str:
    if "://" in path and scheme_of(path):
        return path
    path = path.removeprefix("file://")
    if isinstance(storage, LocalStorage) and path.startswith(("/", "~/")):
        return os.path.expanduser(path)
    return storage.join(folder, path.removeprefix("./").lstrip("/"))


def _as_on_disk(path: str) -> str:
    """The path in the Unicode form that is on disk. macOS accepts either form, but other systems do not."""
    forms = [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
    if set(forms) == {path}:
        return path
    return next(filter(os.path.lexists, [path, *forms]), path)


def _require_files(
    storage: Storage, name: str, listed: FileList, paths: list[str], endings: tuple[str, ...], kind: FileKind
) -> None:
    """Catch a wrong root, or a row of totals, at once. Other missing files fail when read."""
    spread = [0, len(paths) // 2, len(paths) - 1]
    odd = [row for row, path in enumerate(listed.paths) if not path.lower().endswith(endings)]
    odd = odd if len(odd) <= _MAX_ODD_PATHS_TRIED else []
    infos = storage.look_up([paths[row] for row in spread + odd])
    missing = [row for row, info in zip(odd, infos[len(spread) :], strict=True) if info is None]
    if not any(infos[: len(spread)]):
        row, fix = 0, f"if the paths start from another folder, pass {kind.root_option}="
    elif missing:
        row, fix = missing[0], "correct or remove that line"
    else:
        return
    raise FileNotFoundError(f"{name}, line {listed.lines[row]}: there is no file {paths[row]}: {fix}")
