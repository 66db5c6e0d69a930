"""Resolves what a user names (a path, a URL, a pattern or several) to a storage and the files in it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..paths import absolute_root
from .base import FileInfo, Found, Listing, LocalStorage, Storage
from .redaction import redacted

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
# Takes a folder and its listing. It gives the names of the files that the folder stands for, in order.
ChooseFiles = Callable[[Storage, str, Listing], list[str]]

_SCHEME = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]*)://")
_BRACES = re.compile(r"\{((\d+)\.\.(\d+)|[^{}]*,[^{}]*)\}")
_MAX_FILES = 1_000_000


def scheme_of(location: str) -> str | None:
    found = _SCHEME.match(location)
    return found[1].lower() if found and found[1] != "file" else None


def locate(location: Location, options: StorageOptions) -> tuple[Storage, str]:
    """The storage that holds `location`, and its name there, which survives a change of working folder."""
    name = os.fsdecode(location)
    scheme = scheme_of(name)
    if scheme is None:
        return LocalStorage(), os.fspath(absolute_root(name.removeprefix("file://")))
    try:
        return _locate_remote(name, scheme, {"use_listings_cache": False, **(options or {})})
    except ImportError as error:
        is_in_extra = error.name in ("fsspec", "aiohttp", "yarl")
        advice = ": install Feedline with its `s3` extra" if is_in_extra else ""
        raise ImportError(f"cannot read {redacted(name)}: {error}{advice}") from error


def _locate_remote(name: str, scheme: str, settings: dict[str, Any]) -> tuple[Storage, str]:
    import fsspec

    from .remote import RemoteStorage

    # These file systems then run on Feedline's event loop, and leave nothing for a fork to close at its exit.
    on_own_loop = {**settings, "asynchronous": True}
    if scheme in ("http", "https"):
        from .web import WebClient, WebStorage

        return WebStorage(fsspec.url_to_fs(name, **on_own_loop)[0], WebClient), name
    if scheme in ("s3", "s3a"):
        from .s3 import S3Client, with_s3_defaults

        return RemoteStorage(fsspec.url_to_fs(name, **with_s3_defaults(on_own_loop))[0], S3Client), name
    filesystem, path = fsspec.url_to_fs(name, **settings)
    if scheme == "hf":
        from .hub import HubClient

        return RemoteStorage(filesystem, HubClient), name
    return RemoteStorage(filesystem), path if "::" in name else name


def locate_together(locations: Sequence[Location], options: StorageOptions) -> tuple[Storage, list[str]]:
    """Locate files that must share one storage. In another host or archive, a name means another file."""
    storages, names = zip(*(locate(each, options) for each in locations), strict=True)
    for location, storage in zip(locations, storages, strict=True):
        if storage.identity != storages[0].identity:
            raise ValueError(
                f"{os.fsdecode(location)} is in another storage than {os.fsdecode(locations[0])}, "
                "and a dataset's files must all be in one"
            )
    return storages[0], list(names)


def as_root(storage: Storage, name: str) -> Path | str:
    return Path(name) if isinstance(storage, LocalStorage) else name


def find_files(
    patterns: Location | Iterable[Location],
    suffix: str,
    options: StorageOptions,
    choose: ChooseFiles | None = None,
) -> Found:
    """The files named, in the order of the patterns and their braces, and each glob's matches sorted.

    A folder stands for the files in it that end in `suffix`, or for those that `choose` gives.
    """
    given = list(map(os.fsdecode, [patterns] if isinstance(patterns, str | os.PathLike) else patterns))
    if not given:
        raise ValueError("expected at least one path or URL")
    storage, located = locate_together(given, options)
    files: list[str] = []
    infos: list[FileInfo] = []
    for pattern in located:
        names = list(islice(expand_braces(pattern), _MAX_FILES + 1))
        if len(names) > _MAX_FILES:
            raise ValueError(f"{pattern} stands for more than {_MAX_FILES:,} files")
        for name, info in zip(names, storage.look_up(names), strict=True):
            matches = {name: info} if info else _matches(storage, name, suffix, choose)
            files += matches.keys()
            infos += matches.values()
    if first := next((file for file, info in zip(files, infos, strict=True) if info.size), None):
        storage.require_ranges(first)
    return Found(storage.with_versions(dict(zip(files, infos, strict=True))), tuple(files), infos)


def _matches(storage: Storage, name: str, suffix: str, choose: ChooseFiles | None) -> dict[str, FileInfo]:
    is_pattern = storage.is_pattern(name)
    [listing] = storage.list_folders([storage.join(name, "")])
    if choose:
        names = choose(storage, name, listing)
    else:
        files = {file for file in listing[1] if file.lower().endswith(suffix) and file[0] != "."}
        names = sorted(storage.join(name, file) for file in files)
    names = names or sorted(set(storage.glob(name) if is_pattern else ()))
    infos = storage.look_up(names)
    matches = {each: info for each, info in zip(names, infos, strict=True) if info}
    if broken := next((each for each in names if each not in matches and os.path.islink(each)), None):
        raise FileNotFoundError(f"{broken} is a link to no file")
    if not matches:
        fault = "matches no file" if is_pattern else f"is neither a file nor a folder with {suffix} files"
        raise FileNotFoundError(f"{name} {fault}: check the path")
    return matches


def expand_braces(pattern: str, seen: set[str] | None = None) -> Iterator[str]:
    """Expand `{008..010}` and `{train,val}` as a shell does. It leaves out the names in `seen`."""
    seen = set() if seen is None else seen
    found = _BRACES.search(pattern)
    if found is None:
        if pattern not in seen:  # Inner braces go first, which repeats the other choices of the outer ones.
            seen.add(pattern)
            yield pattern
        return
    choices: Iterable[str] = found[1].split(",")
    if found[2]:
        ends = found[2], found[3]
        width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
        first, last = map(int, ends)
        step = 1 if first <= last else -1
        choices = (f"{number:0{width}}" for number in range(first, last + step, step))
    for choice in choices:
        yield from expand_braces(pattern[: found.start()] + choice + pattern[found.end() :], seen)
