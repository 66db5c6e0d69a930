"""Fails unless the installed wheel decodes natively, with libraries of its own."""

from __future__ import annotations

import ctypes
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, JpegImagePlugin

import feedline
from feedline import sources, transforms
from feedline.cli.sample_images import write_sample_folder
from feedline.transforms.backends.native import DECODERS, VECTOR_LEVELS, _engine

IMAGES = 8


def check_the_libraries_are_private() -> None:
    assert set(DECODERS) == {"JPEG", "PNG", "WebP"}, f"it was built with only {DECODERS}"
    # A look-up searches the module and all that it links to. What it cannot find, neither can the libraries
    # of Pillow, torchvision or OpenCV stand in for, nor be replaced by.
    for name in ("jpeg_read_header", "libdeflate_crc32", "WebPDecode"):
        assert not hasattr(ctypes.CDLL(_engine.__file__), name), f"{name} is shared or exported"
    assert _engine.can_take_over_scans(), "this libjpeg-turbo shuts out the quick Huffman reader"


def load(folder: Path, workers: int = 0, **variables: str) -> np.ndarray:
    steps = transforms.Compose([transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()])
    with (
        mock.patch.dict(os.environ, variables),
        feedline.DataLoader(
            sources.ImageFolder(folder, steps), IMAGES, num_workers=workers, seed=0
        ) as loader,
    ):
        [(pixels, _)] = loader
        return pixels.astype(int)


def check_the_pixels(folder: Path) -> None:
    expected = load(folder, FEEDLINE_BACKEND="reference")
    found = load(folder, workers=2, FEEDLINE_BACKEND="native")
    assert np.array_equal(found, expected), f"{np.abs(found - expected).max()} levels from Pillow's pixels"
    with mock.patch.object(
        JpegImagePlugin.JpegImageFile, "load", side_effect=AssertionError("Pillow decoded")
    ):
        for level in VECTOR_LEVELS:
            again = load(folder, FEEDLINE_BACKEND="native", FEEDLINE_VECTOR_LEVEL=level)
            assert np.array_equal(again, found), f"{level} gives other pixels"


def check_the_other_formats() -> None:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 67, 3), np.uint8))
    for name in ("PNG", "WEBP"):
        noise.save(file := io.BytesIO(), name)
        expected = np.asarray(Image.open(file))
        with mock.patch.object(Image, "open", side_effect=AssertionError("Pillow decoded")):
            assert np.array_equal(transforms.decode_image(file.getvalue()), expected), f"{name} differs"


def main() -> None:
    check_the_libraries_are_private()
    check_the_other_formats()
    with tempfile.TemporaryDirectory() as folder:
        write_sample_folder(Path(folder), IMAGES)
        check_the_pixels(Path(folder))
    subprocess.run([Path(sys.executable).with_name("feedline"), "doctor"], check=True)


if __name__ == "__main__":
    main()
