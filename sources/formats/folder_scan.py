"""Finds the classes and files in a tree of folders, in torchvision's order."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..storage.base import MAX_DEPTH, Storage
from ..storage.redaction import redacted

_FolderId = tuple[int, int]

# The class names in label order, and the paths of each one's files.
Scanned = tuple[list[str], list[list[str]]]


class FileKind(NamedTuple):
    """The kind of file that a dataset holds: how to tell one, and what its folders and lists may be like."""

    dataset: str  # The name of the dataset's class.
    noun: str  # What messages call one file.
    root_option: str  # The dataset's keyword for the folder in which a list's paths start.
    extensions: tuple[str, ...]  # The usual endings, in lower case.
    list_suffixes: tuple[str, ...] = (".lst", ".csv", ".tsv", ".txt", ".jsonl", ".json")
    column_words: tuple[str, ...] = ()  # With "video", a column `video` or `video_path` holds the paths.
    usual_lists: tuple[str, ...] = ()  # A folder that holds one of these is read by that list.
    usual_folders: tuple[str, ...] = ()  # Subfolders in which a list's files are looked for too.
    completes_paths: bool = False  # Whether a list's paths may lack their ending, or a usual subfolder.
    has_spans: bool = False  # Whether a list may give a start and an end, in seconds.
    has_transcripts: bool = False  # Whether a list may give a text in place of a label.
    needs_labels: bool = True  # If not, a flat folder or a list of paths will do, and every label is -1.

    def matches(self, path: str) -> bool:
        return path.lower().endswith(self.extensions)

    @property
    def layout_hint(self) -> str:
        flat = "" if self.needs_labels else f"a folder of {self.noun}s, or "
        return f"{self.dataset} expects {flat}root/<class>/<{self.noun}>, with one folder for each class"


IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
IMAGES = FileKind("ImageFolder", "image", "image_root", IMAGE_EXTENSIONS, (".lst", ".csv", ".tsv", ".txt"))


def scan_local(root: Path, classes: list[str] | None, extensions: tuple[str, ...], kind: FileKind) -> Scanned:
    """Scan a local folder. `extensions` must be in lower case."""
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist: check the path. {kind.layout_hint}")
    if not root.is_dir():
        fix = "if it is an archive, unpack it. TarShards reads .tar, RecordIO .rec, and Table .parquet"
        raise NotADirectoryError(
            f"{root} is a file: {'name a folder' if root.name.lower().endswith(extensions) else fix}. "
            f"{kind.layout_hint}, or a list that ends in {', '.join(kind.list_suffixes)}"
        )
    names = classes or _choose_classes(root, *_local_folders(root), kind)
    return names, [_find_files(root / name, extensions) if (root / name).is_dir() else [] for name in names]


def scan_remote(
    storage: Storage,
    root: str,
    classes: list[str] | None,
    extensions: tuple[str, ...],
    kind: FileKind,
) -> Scanned:
    """Scan a remote folder, listing all the folders of one depth at once."""
    if classes is None:
        [(folders, files)] = storage.list_folders([storage.join(root, "")])
        if not folders and not files:
            raise FileNotFoundError(
                f"{root} does not exist, or cannot be listed: check the URL. {kind.layout_hint}"
            )
        classes = _choose_classes(root, sorted(set(folders)), set(), kind)
    found: list[list[tuple[str, list[str]]]] = [[] for _ in classes]
    level = list(enumerate(classes))
    for _ in range(MAX_DEPTH):
        listings = storage.list_folders([storage.join(root, f"{folder}/") for _, folder in level])
        deeper = []
        for (label, folder), (folders, files) in zip(level, listings, strict=True):
            found[label].append((folder, visible(files, extensions)))
            deeper += [(label, f"{folder}/{name}") for name in visible(folders)]
        if not (level := deeper):
            return classes, [
                [storage.join(root, f"{folder}/{name}") for folder, names in sorted(each) for name in names]
                for each in found
            ]
    raise OSError(f"{storage.join(root, level[0][1])} is {MAX_DEPTH} folders deep: is it a link loop?")


def visible(names: Iterable[str], extensions: tuple[str, ...] = ("",)) -> list[str]:
    """The names that are not hidden and have one of these endings, sorted."""
    return sorted({name for name in names if name.lower().endswith(extensions) and not _is_hidden(name)})


def _local_folders(root: Path) -> tuple[list[str], set[str]]:
    """The sorted names of the folders in `root`, and those of them that lead back to an enclosing one."""
    enclosing = _ids_from_top(root)
    with os.scandir(root) as entries:
        folders = sorted(entry.name for entry in entries if _is_folder(entry))
    return folders, {name for name in folders if not _is_hidden(name) and _id_of(root / name) in enclosing}


def _choose_classes(root: Path | str, folders: list[str], loops: set[str], kind: FileKind) -> list[str]:
    classes = [name for name in folders if not _is_hidden(name) and name not in loops]
    if not classes and kind.needs_labels:
        raise FileNotFoundError(
            f"no class folders in {root}. {kind.layout_hint}: "
            f"pass the folder above this one, or move the {kind.noun}s into subfolders"
        )
    if classes != folders[: len(classes)]:
        warnings.warn(
            f"skipped {sorted(set(folders) - set(classes))} in {redacted(str(root))}, "
            "being hidden or link loops. torchvision counts them as classes, so its labels differ: "
            "remove them, or pass classes=[...] to fix the labels",
            stacklevel=7,
        )
    return classes


def _find_files(class_folder: Path, extensions: tuple[str, ...]) -> list[str]:
    """The paths of the files at any depth, sorted by folder and then by name."""
    listings = sorted(_walk(os.fspath(class_folder), _ids_from_top(class_folder.parent)))
    return [path for _, paths in listings for path in sorted(paths) if path.lower().endswith(extensions)]


def _walk(folder: str, enclosing: frozenset[_FolderId]) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files. Links are followed, unless they lead back to an enclosing folder."""
    identity = _id_of(folder)
    if identity in enclosing:
        return
    files: list[str] = []
    subfolders: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_hidden(entry.name):
                (subfolders if _is_folder(entry) else files).append(entry.path)
    yield folder, files
    for subfolder in subfolders:
        yield from _walk(subfolder, enclosing | {identity})


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"  # Finder puts that folder in the zip files it makes.


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A broken link counts as a file, so that reading it says what is missing.
        return False


def _id_of(folder: str | Path) -> _FolderId:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _ids_from_top(folder: Path) -> frozenset[_FolderId]:
    real = folder.resolve()
    return frozenset(map(_id_of, [real, *real.parents]))
