"""Pillow's functions on postponed images. Each notes its op and returns another postponed image.

They take only arguments that they are sure of, so every error is Pillow's own, at its usual place.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps

from ...compiler.provenance import is_own_method
from ...transforms.backends.reference import blur, colour, geometry, warp
from ...transforms.backends.reference.adjustment import Adjustment
from ...transforms.core import resampling_count
from ...transforms.core.program import Filter, Size
from ...transforms.decode.lazy_jpeg import Jpeg
from ...transforms.decode.pillow_decode import warning_limit
from ...transforms.decode.pillow_source import pixels_of
from ...transforms.decode.postponed import CHANNELS, Placeholder, Postponed, one_op, placeholder_of
from ..pillow import GUARDS_ITS_CORE, LazyJpegOpener, PixelAccess, derived, fresh, is_unread, tiny_jpeg
from .chains import current
from .replacement import Function, Replacement

_REAL_CORE = type(Image.new("L", (1, 1)).im)
_INTEGERS = (int, np.integer)
_NUMBERS = (int, float, np.integer, np.floating)
_LARGEST = 1 << 15  # Pillow's warps change their arithmetic beyond this.
_FEWEST_COPIED = 64 * 64  # On a smaller image, starting a pass takes longer than Pillow's work.
_LARGEST_SIGMA = 16  # Pillow's blur takes no longer as it widens, and the native one does.

_FILTERS = {
    int(Image.Resampling[name]): Filter[name]
    for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS", "BOX", "HAMMING")
}
_WARPING = (Filter.NEAREST, Filter.BILINEAR, Filter.BICUBIC)
_MIRROR, _UPEND = one_op(geometry.mirror), one_op(geometry.upend)
# For each of Pillow's ways to turn an image: whether rows become columns, and the flips that follow.
_TURNS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, [_MIRROR]),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, [_UPEND]),
    Image.Transpose.ROTATE_180: (False, [_MIRROR, _UPEND]),
    Image.Transpose.TRANSPOSE: (True, []),
    Image.Transpose.ROTATE_90: (True, [_UPEND]),
    Image.Transpose.ROTATE_270: (True, [_MIRROR]),
    Image.Transpose.TRANSVERSE: (True, [_MIRROR, _UPEND]),
}
_ENHANCERS = {
    "Brightness": Adjustment.BRIGHTNESS,
    "Color": Adjustment.SATURATION,
    "Contrast": Adjustment.CONTRAST,
    "Sharpness": Adjustment.SHARPNESS,
}


def _is_plain(image: Any) -> bool:
    if not isinstance(image, Image.Image) or type(image).__module__[:4] != "PIL.":
        return False
    return "transparency" not in image.info and max(image.size) < _LARGEST


def _placeholder(image: Any) -> Placeholder | None:
    if not _is_plain(image):
        return None
    if (found := placeholder_of(image)) or not is_unread(image):
        return found
    chains = current.get()
    return chains.jpeg_opener.postpone(image) if chains and chains.jpeg_opener else None


def waiting(image: Any) -> Postponed | None:
    """The pixels of an image that is postponed, or of a file that can be."""
    placeholder = _placeholder(image)
    return placeholder.postponed if placeholder else None


def taken(image: Any) -> Postponed | None:
    """As `waiting`, or else a copy of a real image's pixels, for work that gains more than the copy costs."""
    if postponed := waiting(image):
        return postponed
    if not _is_plain(image) or image.mode not in CHANNELS or image.width * image.height < _FEWEST_COPIED:
        return None
    image.load()  # Some formats learn more of themselves here.
    is_usual = _is_plain(image) and image.mode in CHANNELS and image.palette is None
    return Postponed.of(pixels_of(image)) if is_usual else None


def are_numbers(values: Any, count: int, kinds: tuple[type, ...] = _NUMBERS) -> bool:
    """Whether it is a tuple or list of `count` plain numbers of a moderate size."""
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    return all(isinstance(value, kinds) and -_LARGEST < value < _LARGEST for value in values)  # type: ignore[operator]


def _size(width: Any, height: Any) -> Size | None:
    """The size of a result, unless it is empty or so large that Pillow may warn of it."""
    size = int(height), int(width)
    return size if min(size) > 0 and size[0] * size[1] <= min(warning_limit(), 2**28) else None


def _filter(resample: Any) -> Filter | None:
    return _FILTERS.get(resample) if isinstance(resample, int) else None


def _to_resample(image: Any, method: Filter) -> Postponed | None:
    return waiting(image) if method is Filter.NEAREST else taken(image)


def _levels(image: Image.Image, fill: Any, count: int) -> Sequence[float]:
    """`count` levels for a colour in any of the forms that Pillow takes."""
    pixel = list(Image.new(image.mode, (1, 1), fill).tobytes())
    return (pixel * count)[:count]


def _load(image: Any) -> Any:
    if type(getattr(image, "_im", None)) is _REAL_CORE:  # `getpixel` and `putpixel` come here for each pixel.
        return NotImplemented
    placeholder = _placeholder(image)
    return PixelAccess(placeholder) if placeholder else NotImplemented


def _copy(image: Any) -> Any:
    postponed = waiting(image)
    return derived(image, postponed) if postponed else NotImplemented


def _tobytes(image: Any) -> Any:
    postponed = waiting(image)
    return postponed.pixels().tobytes() if postponed else NotImplemented


def _convert(image: Any, mode: Any = None) -> Any:
    if not (type(mode) is str and mode in CHANNELS and (postponed := waiting(image))):
        return NotImplemented
    if mode == image.mode:
        return derived(image, postponed)
    if mode == "RGB" and type(postponed) is Jpeg:
        return derived(image, postponed.in_colour())
    return derived(image, postponed.then(one_op(colour.grey, CHANNELS[mode]), channels=CHANNELS[mode]))


def _crop(image: Any, box: Any = None) -> Any:
    if not are_numbers(box, 4):
        return NotImplemented
    left, top, right, bottom = map(int, map(round, box))
    if not ((size := _size(right - left, bottom - top)) and (postponed := waiting(image))):
        return NotImplemented
    parent, ops = postponed.parent, postponed.ops
    is_inside = min(left, top) >= 0 and right <= image.width and bottom <= image.height
    if is_inside and parent and len(ops) == 1 and ops[0].kernel is geometry.crop_padded:
        # As one op, they need only the part of the parent that shows.
        down, across, _, _, *border = ops[0].parameters[0].tolist()
        both = one_op(geometry.crop_padded, down + top, across + left, *size, *border)
        return derived(image, parent.then(both, size=size))
    return derived(image, postponed.then(one_op(geometry.crop, top, left, *size), size=size))


def _expand(image: Any, border: Any = 0, fill: Any = 0) -> Any:
    sides = border * (4 // len(border)) if type(border) is tuple and len(border) in (2, 4) else (border,) * 4
    if not (are_numbers(sides, 4, _INTEGERS) and min(sides) >= 0 and fill is not None and _is_plain(image)):
        return NotImplemented
    left, top, right, bottom = map(int, sides)
    size = _size(left + image.width + right, top + image.height + bottom)
    if not (size and (placeholder := placeholder_of(image))):
        return NotImplemented
    constant = geometry.BORDERS.index("constant")
    op = one_op(geometry.crop_padded, -top, -left, *size, constant, *_levels(image, fill, 3))
    return fresh(placeholder.postponed.then(op, size=size))


def _resize(image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Any:
    method = Filter.BICUBIC if resample is None else _filter(resample)
    if method is None or box is not None or reducing_gap is not None or not are_numbers(size, 2, _INTEGERS):
        return NotImplemented
    if not ((new := _size(*size)) and (postponed := _to_resample(image, method))):
        return NotImplemented
    if new == postponed.size:
        return derived(image, postponed)
    order = False
    if method is not Filter.NEAREST:
        resampling_count.add_one()
        order = bool(geometry.is_vertical_first(*postponed.size, *new))
    return derived(image, postponed.then(one_op(geometry.resize, *new, method, order), size=new))


def _transpose(image: Any, method: Any) -> Any:
    if not (isinstance(method, int) and method in _TURNS and (postponed := waiting(image))):
        return NotImplemented
    swaps, flips = _TURNS[Image.Transpose(method)]
    if swaps:
        size = postponed.size[1], postponed.size[0]
        swap = one_op(warp.warp, *size, 0, 1, 0, 1, 0, 0, Filter.NEAREST, *[0] * warp.FILL_CHANNELS)
        return derived(image, postponed.then(swap, *flips, size=size))
    return derived(image, postponed.then(*flips))


def _transform(
    image: Any, size: Any, method: Any, data: Any = None, resample: Any = 0, *, fillcolor: Any = None
) -> Any:
    is_affine = isinstance(method, int) and method == Image.Transform.AFFINE and are_numbers(data, 6)
    sampling = _filter(resample)
    if not (is_affine and are_numbers(size, 2, _INTEGERS)) or sampling is None or sampling not in _WARPING:
        return NotImplemented
    if max(map(abs, (*data[:2], *data[3:5]))) > 64:  # The kernel's coordinates have 30 bits.
        return NotImplemented
    if not ((new := _size(*size)) and (postponed := _to_resample(image, sampling))):
        return NotImplemented
    resampling_count.add_one()
    fill = _levels(image, 0 if fillcolor is None else fillcolor, warp.FILL_CHANNELS)
    return derived(image, postponed.then(one_op(warp.warp, *new, *data, sampling, *fill), size=new))


def _filtered(image: Any, filter: Any) -> Any:
    is_gaussian = type(filter) is ImageFilter.GaussianBlur and vars(filter).keys() == {"radius"}
    sigma = filter.radius if is_gaussian and is_own_method(type(filter), "filter") else None
    if not (isinstance(sigma, int | float) and 0 < sigma <= _LARGEST_SIGMA and (postponed := taken(image))):
        return NotImplemented
    return derived(image, postponed.then(one_op(blur.pillow_blur, sigma)))


def _point(image: Any, lut: Any) -> Any:
    is_table = type(lut) is list and set(map(type, lut)) == {int} and 0 <= min(lut) <= max(lut) <= 255
    if not (is_table and (postponed := waiting(image)) and len(lut) == 256 * postponed.channels):
        return NotImplemented
    return derived(image, postponed.then(one_op(colour.map_levels, *(lut * 3)[:768])))


def adjusted(postponed: Postponed, adjustment: float, amount: float) -> Postponed:
    return postponed.then(one_op(colour.adjust, adjustment, amount))


def _level_out(adjustment: Adjustment, image: Any) -> Any:
    postponed = taken(image)
    return derived(image, adjusted(postponed, adjustment, 0)) if postponed else NotImplemented


def _enhancing(adjustment: Adjustment, enhancer: Any, image: Any) -> Any:
    """An enhancer blends the image with its `degenerate`, which is what a factor of 0 gives."""
    postponed = taken(image) if getattr(image, "mode", None) == "RGB" else None
    if postponed is None:
        return NotImplemented
    degenerate = adjusted(postponed, adjustment, 0)
    is_flat = adjustment in (Adjustment.BRIGHTNESS, Adjustment.CONTRAST)  # Pillow starts it as a new image.
    enhancer.image, enhancer.degenerate = image, fresh(degenerate) if is_flat else derived(image, degenerate)
    if adjustment is Adjustment.SATURATION:
        enhancer.intermediate_mode = "L"
    return None


def _blend(im1: Any, im2: Any, alpha: Any) -> Any:
    if not (are_numbers([alpha], 1) and (base := waiting(im1)) and (parent := base.parent)):
        return NotImplemented
    if len(base.ops) != 1 or base.ops[0].kernel is not colour.adjust:
        return NotImplemented
    adjustment, amount = base.ops[0].parameters[0].tolist()
    if amount != 0 or adjustment not in _ENHANCERS.values() or not _is_same(parent, im2):
        return NotImplemented
    return derived(im1, adjusted(parent, adjustment, alpha))


def _is_same(postponed: Postponed, image: Any) -> bool:
    if other := waiting(image):
        return other is postponed
    # A real image may have been changed since its pixels were copied.
    other = taken(image) if postponed.parent is None else None
    return other is not None and np.array_equal(other.pixels(), postponed.pixels())


def _enhancer_example(begin: Function, image: Image.Image) -> Any:
    begin(enhancer := SimpleNamespace(), image)
    return [[name, value] for name, value in sorted(vars(enhancer).items())]


def _blend_example(blend: Function, image: Image.Image) -> Any:
    postponed = waiting(image) or Postponed.of(pixels_of(image))
    return [blend(fresh(adjusted(postponed, Adjustment.SATURATION, 0)), image, alpha) for alpha in (0.3, 1.7)]


def _file_example(load: Function, image: Image.Image) -> Any:
    file: Any = tiny_jpeg()
    if placeholder_of(image):
        LazyJpegOpener().postpone(file)
    return [load(file)[3, 5], file.fp, file.tile, file.readonly, file]


def _resize_example(resize: Function, image: Image.Image) -> Any:
    sizes = ((20, 45), (70, 9))
    return [resize(image, size, *method) for size in sizes for method in [(), *zip(_FILTERS)]]


def _transform_example(transform: Function, image: Image.Image) -> Any:
    given = image, (40, 45), Image.Transform.AFFINE, (0.9, 0.3, -4.2, -0.2, 1.1, 3)
    return [transform(*given), *(transform(*given, method, fillcolor=(1, 2, 3)) for method in (2, 3))]


_LOADS = (
    Replacement(Image.Image, "load", _load, lambda load, image: load(image)[3, 5]),
    Replacement(ImageFile.ImageFile, "load", _load, _file_example),
)
REPLACEMENTS = (
    *(_LOADS if GUARDS_ITS_CORE else ()),
    Replacement(Image.Image, "copy", _copy, lambda copy, image: copy(image)),
    Replacement(Image.Image, "tobytes", _tobytes, lambda tobytes, image: tobytes(image)),
    Replacement(Image.Image, "convert", _convert, lambda call, image: [call(image, to) for to in CHANNELS]),
    Replacement(Image.Image, "crop", _crop, lambda crop, image: crop(image, (-2, 3.5, 20.6, 50))),
    Replacement(Image.Image, "resize", _resize, _resize_example),
    Replacement(Image.Image, "transpose", _transpose, lambda call, image: [call(image, to) for to in _TURNS]),
    Replacement(Image.Image, "transform", _transform, _transform_example),
    Replacement(
        Image.Image,
        "filter",
        _filtered,
        lambda call, image: [call(image, ImageFilter.GaussianBlur(sigma)) for sigma in (0.4, 1.7, 5)],
    ),
    Replacement(Image.Image, "point", _point, lambda point, image: point(image, [*range(192)] * 4)),
    Replacement(Image, "blend", _blend, _blend_example),
    Replacement(ImageOps, "expand", _expand, lambda expand, image: expand(image, (1, 2, 3, 4), (5, 6, 7))),
    *(
        Replacement(ImageOps, name, partial(_level_out, Adjustment[name.upper()]), lambda call, it: call(it))
        for name in ("autocontrast", "equalize")
    ),
    *(
        Replacement(getattr(ImageEnhance, name), "__init__", partial(_enhancing, kind), _enhancer_example)
        for name, kind in _ENHANCERS.items()
    ),
)
