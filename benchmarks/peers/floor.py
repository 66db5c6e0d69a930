"""Builds and runs `floor.c`: the least that a loader which decodes with libjpeg-turbo must do."""

from __future__ import annotations

import os
import random
import shlex
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .recipe import Job, draw_window

TITLE = "Floor: libjpeg-turbo, decoding only"
_CHECKED_WINDOWS = 32
_INSTALL = "a C compiler and libjpeg-turbo's headers (Debian, Ubuntu: sudo apt install gcc libjpeg-dev)"


class Floor:
    def __init__(self, job: Job, scratch: Path, library: Path | None) -> None:
        self._job, self._program, self._library = job, scratch / "floor", library

    def lap(self) -> dict[str, Any]:
        if not self._program.exists() and (complaint := self._build()):
            return {"absent": f"missing: it needs {_INSTALL}. {complaint}"}
        paths = [os.path.realpath(path) for path, _ in self._job.samples()]
        sizes = _jpeg_sizes(set(paths))
        windows = [(path, draw_window(*sizes[path])) for path in paths if path in sizes]
        if not windows:
            return {"failed": "the folder holds no JPEG file"}
        random.shuffle(windows)
        checked = windows[:_CHECKED_WINDOWS]
        command = [self._program, str(self._job.cores), str(len(checked))]
        done = subprocess.run(command, input=_plan(list(sizes), windows), capture_output=True)
        if done.returncode:
            return {"failed": f"status {done.returncode}: {done.stderr.decode()}"}
        version, *checksums, wall_s, cpu_s = done.stdout.decode().split()
        for (path, window), checksum in zip(checked, checksums, strict=True):
            if _checksum(path, *window) not in (None, int(checksum)):
                return {"failed": f"the window {window} of {path} differs from Pillow's"}
        figures = {
            "images_per_s": len(windows) / float(wall_s),
            "cpu_ms_per_image": 1000 * float(cpu_s) / len(windows),
        }
        return {"versions": {"libjpeg-turbo": version}, "figures": figures}

    def _build(self) -> str:
        """Returns what went wrong, if anything did."""
        command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-pthread", "-o", self._program]
        if self._library:
            command.append(f"-I{self._library}/include")
            for folder in self._library.glob("lib*"):
                command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
        try:
            done = subprocess.run([*command, Path(__file__).with_suffix(".c"), "-ljpeg"], capture_output=True)
        except OSError as error:
            return str(error)
        return done.stderr.decode() if done.returncode else ""


def _jpeg_sizes(paths: set[str]) -> dict[str, tuple[int, int]]:
    sizes = {}
    for path in paths:
        with Image.open(path) as image:
            if image.format in ("JPEG", "MPO"):
                sizes[path] = image.size
    return sizes


def _plan(paths: list[str], windows: list[tuple[str, tuple[int, int, int, int]]]) -> bytes:
    numbers = {path: number for number, path in enumerate(paths)}
    files = (b"%d %b" % (len(data), data) for data in (Path(path).read_bytes() for path in paths))
    places = (b"%d %d %d %d %d" % (numbers[path], *window) for path, window in windows)
    return b"\n".join([b"%d %d" % (len(paths), len(windows)), *files, *places])


def _checksum(path: str, left: int, top: int, width: int, height: int) -> int | None:
    with Image.open(path) as image:
        if image.mode == "CMYK":  # The floor leaves these as inks.
            return None
        return int(np.asarray(image.convert("RGB"))[top : top + height, left : left + width].sum())
