"""Finds the classes and images in a tree of folders, in torchvision's order."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

_FolderId = tuple[int, int]

LAYOUT_HINT = "ImageFolder expects root/<class>/<image>, with one folder for each class"


def find_classes(root: Path) -> list[str]:
    """The sorted names of the class folders."""
    enclosing = _ids_from_top(root)
    with os.scandir(root) as entries:
        folders = sorted(entry.name for entry in entries if _is_folder(entry))
    classes = [name for name in folders if not _is_hidden(name) and _id_of(root / name) not in enclosing]
    if not classes:
        raise FileNotFoundError(
            f"no class folders in {root}. {LAYOUT_HINT}: "
            "pass the folder above this one, or move the images into subfolders"
        )
    if classes != folders[: len(classes)]:
        warnings.warn(
            f"skipped {sorted(set(folders) - set(classes))} in {root}, being hidden or link loops. "
            "torchvision counts them as classes, so its labels differ: "
            "remove them, or pass classes=[...] to fix the labels",
            stacklevel=3,
        )
    return classes


def find_images(class_folder: Path, extensions: tuple[str, ...]) -> list[str]:
    """The paths of the images at any depth, sorted by folder and then by name. Extensions are lower case."""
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
