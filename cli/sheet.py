"""Turns samples of any framework back into pictures, and lays them out in a grid."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from ..compat.known_names import NORMALIZE_FIELDS
from ..transforms.core.dtypes import widen

_GAP = 4
_BACKGROUND = (64, 64, 64)
_MIN_SIDE, _MAX_SIDE = 96, 512
_SEARCH_DEPTH = 8
_CHANNEL_COUNTS = (1, 3, 4)

_Array = npt.NDArray[Any]
_Statistics = tuple[_Array, _Array]  # A Normalize step's mean and deviation.


def draw_sheet(samples: Sequence[Any], dataset: Any, *, columns: int) -> Image.Image:
    statistics = next(_find_statistics(dataset, _SEARCH_DEPTH), None)
    pictures = [_fit(_picture_of(sample, statistics)) for sample in samples]
    width, height = (max(picture.size[axis] for picture in pictures) + _GAP for axis in (0, 1))
    sheet = Image.new("RGB", (columns * width + _GAP, len(pictures) // columns * height + _GAP), _BACKGROUND)
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width + _GAP, index // columns * height + _GAP))
    return sheet


def _find_statistics(part: Any, depth: int) -> Iterator[_Statistics]:
    fields = getattr(part, "__dict__", {})
    if type(part).__name__ == "Normalize":
        mean, std = (fields.get(name, fields.get(other)) for name, other in NORMALIZE_FIELDS)
        if mean is not None and std is not None:
            yield np.asarray(mean, np.float32).ravel(), np.asarray(std, np.float32).ravel()
    elif depth:
        members = list(part.values()) if isinstance(part, dict) and len(part) < 100 else part
        is_chain = isinstance(members, (list, tuple)) and len(members) < 100  # Not a list of samples.
        for member in members if is_chain else fields.values():
            yield from _find_statistics(member, depth - 1)


def _picture_of(sample: Any, statistics: _Statistics | None) -> Image.Image:
    pixels = next(_images_in(sample), None)
    if pixels is None:
        raise ValueError(f"found no image in a sample of type {type(sample).__name__}")
    if pixels.dtype != np.uint8:
        pixels = _as_levels(pixels.astype(np.float32), statistics)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]).convert("RGB")


def _images_in(value: Any) -> Iterator[_Array]:
    """Every image in a sample, as an array of height, width and channels. A clip gives a square of frames."""
    if isinstance(value, Image.Image):
        yield np.asarray(value.convert("RGB"))
    elif isinstance(value, (Mapping, list, tuple)):
        for field in value.values() if isinstance(value, Mapping) else value:
            yield from _images_in(field)
    elif getattr(value, "ndim", 0) == 4 and len(value):
        chosen = np.linspace(0, len(value) - 1, 4).round().astype(int).tolist()
        if frames := [frame for number in chosen for frame in _images_in(value[number])]:
            yield np.vstack([np.hstack(frames[:2]), np.hstack(frames[2:])])
    elif getattr(value, "ndim", 0) in (2, 3):
        is_tensor = hasattr(value, "detach") and hasattr(value, "cpu")
        if is_tensor:
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() else value
        pixels = widen(value.asnumpy() if hasattr(value, "asnumpy") else np.asarray(value))
        if pixels.ndim == 2:
            yield pixels[..., None]
        elif pixels.shape[0] in _CHANNEL_COUNTS and (is_tensor or pixels.shape[2] not in _CHANNEL_COUNTS):
            yield pixels.transpose(1, 2, 0)
        elif pixels.shape[2] in _CHANNEL_COUNTS:
            yield pixels


def _as_levels(values: _Array, statistics: _Statistics | None) -> _Array:
    if statistics is not None and {len(part) for part in statistics} <= {1, values.shape[2]}:
        values = values * statistics[1] + statistics[0]
    elif values.min() < 0 or values.max() > 255:  # The scale is unknown, so fill the range.
        values = (values - values.min()) / (np.ptp(values) or 1)
    # Noise from RandomErasing lies a little beyond 1.
    scale = 255 if np.median(values) <= 1 and values.max() < 8 else 1
    levels: _Array = np.nan_to_num(values * scale).round().clip(0, 255).astype(np.uint8)
    return levels


def _fit(picture: Image.Image) -> Image.Image:
    if max(picture.size) < _MIN_SIDE:
        factor = -(-_MIN_SIDE // max(picture.size))
        return picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST)
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return picture
