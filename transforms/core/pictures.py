"""Converts the Pillow images, arrays and tensors that users pass to a step to arrays, and back."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from .array_layout import contradicts, layout_of
from .dtypes import BFLOAT16
from .program import Array, Layout

# For each layout: where the channels are in an image that contradicts it, and what to do about that.
_MISPLACED_CHANNELS = {
    Layout.HWC: ("first", "leave out ToTensor, or use array.transpose(1, 2, 0)"),
    Layout.CHW: ("last", "put ToTensor first for an array, or use tensor.movedim(-1, -3)"),
}


@dataclass(frozen=True, slots=True)
class Picture:
    """A user's image as an array, with what is needed to give a result the same type."""

    original: Any
    pixels: Array  # Height and width first and channels last, whatever `layout` is.
    layout: Layout
    mode: str | None = None

    @classmethod
    def of(cls, image: Any, expected: Layout | None) -> Picture:
        """Check and unwrap `image`. `expected` is the layout that the steps need, if they need one."""
        if isinstance(image, Image.Image):
            array, layout = np.asarray(image.convert("L") if image.mode == "1" else image), Layout.HWC
        elif isinstance(image, np.ndarray):
            array, layout = image, expected or layout_of(image)
        elif is_tensor(image):
            array, layout = array_of(image), Layout.CHW
        else:
            raise TypeError(
                f"expected encoded bytes, a Pillow image, an array or a tensor, not {type(image).__name__}"
            )
        if array.size == 0 or array.ndim < 2:
            raise ValueError(f"an array of shape {array.shape} is not an image in {layout.value} layout")
        if array.ndim > 3 and layout is Layout.HWC and not is_clip(array):
            raise ValueError(
                f"an array of shape {array.shape} is not an image in HWC layout: "
                "a stack of images must have the shape (..., C, H, W), or be a uint8 clip of (T, H, W, C)"
            )
        if contradicts(array.shape, layout):
            end, fix = _MISPLACED_CHANNELS[layout]
            raise ValueError(
                f"expected an image in {layout.value} layout, but the shape {array.shape} has its channels "
                f"{end}: {fix}"
            )
        if array.ndim == 2:
            array = array[..., None]
        elif layout is Layout.CHW:
            array = np.moveaxis(array, (-2, -1), (0, 1))
        elif array.ndim > 3:
            array = np.moveaxis(array, 0, 2)
        return cls(image, array, layout, image.mode if isinstance(image, Image.Image) else None)

    def restore(self, result: Array, layout: Layout, *, still_pixels: bool) -> Any:
        """Give `result`, which is in `layout`, the original's type. `still_pixels`: no value step ran."""
        original = self.original
        if isinstance(original, Image.Image):
            if layout is Layout.CHW or not still_pixels:
                return result
            if result.shape[2] == self.pixels.shape[2]:
                return _like_pillow_image(result, original)
            image = Image.fromarray(result[..., 0] if result.shape[2] == 1 else result)
            pixel = original.crop((0, 0, 1, 1))
            image.info = pixel.convert(image.mode).info  # Pillow converts a transparent colour too.
            return image
        channels = result.shape[2 if layout is Layout.HWC else 0]
        if original.ndim == 2 and layout is self.layout and channels == 1:
            result = result[..., 0] if layout is Layout.HWC else result[0]
        return result if isinstance(original, np.ndarray) else tensor_of(result)


def is_clip(value: object) -> bool:
    """Whether it could be the frames of a video, grey or RGB, with their channels last."""
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[3:] in ((1,), (3,))


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def tensor_of(array: Array) -> Any:
    """A torch tensor on the same memory, with the same strides."""
    import torch  # Imported here, so that only users of tensors need it.

    tensor = torch.from_numpy(array.view(np.int16) if array.dtype == BFLOAT16 else array)
    return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor


def array_of(tensor: Any) -> Array:
    """The reverse of `tensor_of`."""
    torch = sys.modules["torch"]
    array: Array = (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array.view(BFLOAT16) if tensor.dtype is torch.bfloat16 else array


def _like_pillow_image(pixels: Array, original: Image.Image) -> Image.Image:
    size = (pixels.shape[1], pixels.shape[0])
    if original.mode == "1":
        image = Image.frombytes("L", size, pixels.data).convert("1", dither=Image.Dither.NONE)
    else:
        image = Image.frombytes(original.mode, size, pixels.data)
    if original.mode in ("P", "PA") and original.palette is not None:
        image.putpalette(original.getpalette(original.palette.mode) or [], original.palette.mode)
    image.info = original.info.copy()
    return image
