"""torchvision's functions as single native passes, with the bits and the strides of their own results.

A tensor is not postponed. So these need no knowledge of what users' code does before or after them.
"""

from __future__ import annotations

import io
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from ...system.mapped_regions import bytes_at
from ...transforms.backends.choice import normalise, open_images, scale_levels, size_of_whole_jpeg
from ...transforms.backends.reference import colour, geometry
from ...transforms.backends.reference.adjustment import Adjustment
from ...transforms.core import resampling_count
from ...transforms.core.program import Array, Filter, Layout, Op
from ...transforms.decode.inputs import Inputs
from ...transforms.decode.lazy_jpeg import sound_pixels
from ...transforms.decode.pillow_decode import warning_limit
from ...transforms.decode.postponed import one_op
from ..known_names import V1, V1_FUNCTIONS, V2
from ..pillow import fresh
from . import undecoded
from .pillow_calls import adjusted, are_numbers, taken, waiting
from .replacement import Function, Replacement

_LEVELS = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
_UNIT_LEVELS = (_LEVELS / np.float32(255)).astype(np.float32).view(np.uint32)
_SMOOTH = {"bilinear": Filter.TORCH_BILINEAR, "bicubic": Filter.TORCH_BICUBIC}
_UNCHANGED, _RGB = 0, 3  # Of torchvision's ImageReadMode.
_BASELINE_FRAME = 0xC0
_MEAN, _STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.7]


def _torch() -> Any:
    return sys.modules["torch"]


def _is_plain(tensor: Any, dtype: Any) -> bool:
    """Whether it is an ordinary tensor of images, in memory, and no gradient or trace is being taken."""
    torch = _torch()
    if type(tensor) is not torch.Tensor or tensor.dtype is not dtype or not tensor.is_cpu:
        return False
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_neg() or torch.jit.is_tracing()
    return not is_special and tensor.layout is torch.strided and tensor.ndim >= 3 and tensor.numel() > 0


def _strides(shape: Sequence[int], *, interleaved: bool) -> tuple[int, ...]:
    """The strides of images that have no gaps."""
    *stack, channels, height, width = shape
    strides = [1, width * channels, channels] if interleaved else [height * width, width, 1]
    step = channels * height * width
    for count in reversed(stack):
        strides.insert(0, step)
        step *= count
    return tuple(strides)


def _run_of(tensor: Any) -> int | None:
    """How many values of one channel lie together, or None if torch might lay its result out otherwise."""
    shape, strides = tensor.shape, tensor.stride()
    if min(shape[-2:]) > 1 and strides == _strides(shape, interleaved=False):
        return int(shape[-2] * shape[-1])
    return 1 if min(shape) > 1 and strides == _strides(shape, interleaved=True) else None


def _values(tensor: Any, dtype: str) -> Array:
    """A view to read while the tensor lives. `Tensor.numpy()` would make its storage unresizable for good."""
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    layout = {"data": (tensor.data_ptr(), True), "shape": tensor.shape, "strides": strides, "typestr": dtype}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> tuple[Any, Array]:
    """A new tensor whose strides leave no gaps, and its bytes. One from `from_numpy` could not be resized."""
    made = _torch().empty_strided(shape, strides, dtype=dtype, device="cpu")
    return made, bytes_at(made.data_ptr(), made.numel() * made.element_size(), made)


def _floats_like(tensor: Any) -> tuple[Any, Array]:
    made, memory = _empty(tensor.shape, tensor.stride(), _torch().float32)
    return made, memory.view(np.float32)


def _makes_float32() -> bool:
    return _torch().get_default_dtype() is _torch().float32


def _makes_cpu_tensors() -> bool:
    return bool(_torch().empty(0).is_cpu)


def _to_tensor(pic: Any) -> Any:
    postponed = taken(pic) if getattr(pic, "mode", None) == "RGB" else None
    if postponed is None or min(postponed.size) < 2:
        return NotImplemented
    shape = 3, *postponed.size
    made, memory = _empty(shape, _strides(shape, interleaved=False), _torch().float32)
    postponed.render([], _UNIT_LEVELS, Layout.CHW, [memory.view(np.uint32).reshape(shape)])
    return made


def _pil_to_tensor(pic: Any) -> Any:
    postponed = waiting(pic)
    if postponed is None:
        return NotImplemented
    pixels = np.empty((*postponed.size, postponed.channels), np.uint8)
    postponed.render([], None, Layout.HWC, [pixels])
    return _torch().from_numpy(pixels).permute(2, 0, 1)


def _adjust_hue(img: Any, hue_factor: Any) -> Any:
    is_turn = isinstance(hue_factor, float) and abs(hue_factor) <= 0.5 and getattr(img, "mode", None) == "RGB"
    postponed = taken(img) if is_turn else None
    return fresh(adjusted(postponed, Adjustment.HUE, hue_factor)) if postponed else NotImplemented


def _to_grayscale(img: Any, num_output_channels: Any) -> Any:
    postponed = waiting(img) if type(num_output_channels) is int and num_output_channels == 3 else None
    return fresh(postponed.then(one_op(colour.grey, 3), channels=3)) if postponed else NotImplemented


def _scaled(image: Any, *, divides: bool) -> Any:
    if not _is_plain(image, _torch().uint8) or _run_of(image) is None:
        return NotImplemented
    made, values = _floats_like(image)
    scale_levels(_values(image, "u1").ravel("K"), values, divides)
    return made


def _convert_dtype(image: Any, dtype: Any) -> Any:
    return _scaled(image, divides=True) if dtype is _torch().float32 else NotImplemented


def _to_dtype(image: Any, dtype: Any, scale: Any) -> Any:
    return _scaled(image, divides=False) if dtype is _torch().float32 and scale is True else NotImplemented


def _per_channel(numbers: Any, channels: int) -> list[float] | None:
    if (
        type(numbers) is _torch().Tensor
        and numbers.ndim == 1
        and numbers.is_cpu
        and not numbers.requires_grad
    ):
        numbers = numbers.tolist()
    if are_numbers(numbers, channels) or are_numbers(numbers, 1):
        return list(map(float, numbers)) * (channels // len(numbers))
    return None


def _normalize(image: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    if inplace or not _is_plain(image, _torch().float32) or (channels := image.shape[-3]) > 4:
        return NotImplemented
    means, deviations, run = _per_channel(mean, channels), _per_channel(std, channels), _run_of(image)
    if not (means and deviations and run) or min(map(abs, deviations)) < 1e-30:
        return NotImplemented
    made, values = _floats_like(image)
    normalise(_values(image, "=f4").ravel("K"), values, means, deviations, run)
    return made


def _for_subclass(kind: Any, function: Function, image: Any, *arguments: Any, **options: Any) -> Any:
    if kind is not type(image):
        return NotImplemented
    made = function(image.as_subclass(_torch().Tensor), *arguments, **options)
    return made if made is NotImplemented else made.as_subclass(kind)


def _looks_interleaved(images: Any) -> bool:
    """Whether torch takes these strides for channels-last, and so gives its result that order."""
    shape, strides, least = images.shape, images.stride(), 1
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _resize(images: Any, *, size: Any, mode: Any, align_corners: Any, antialias: Any) -> Any:
    """torch's `interpolate`, as v2 calls it for a stack of uint8 images, frames or masks."""
    if not (_is_plain(images, _torch().uint8) and images.ndim == 4 and are_numbers(size, 2, (int,))):
        return NotImplemented
    count, channels, *old = images.shape
    if channels not in (1, 3) or min(*size, *old) < 2 or align_corners:
        return NotImplemented
    if mode in _SMOOTH and antialias:
        op = one_op(geometry.resize, *size, _SMOOTH[mode], False)
    elif mode == "nearest":
        op = one_op(geometry.resize_from_corner, *size)
    else:
        return NotImplemented
    resampling_count.add_one()
    pixels = _values(images, "u1").transpose(0, 2, 3, 1)
    if not pixels[0].flags.c_contiguous:  # NumPy closes the gaps that a crop has left a row at a time.
        pixels = pixels.copy("K")
    is_interleaved, shape = _looks_interleaved(images), (count, channels, *size)
    made, memory = _empty(shape, _strides(shape, interleaved=is_interleaved), images.dtype)
    ops = [Op(op.kernel, op.parameters.repeat(count, 0), op.active.repeat(count))]
    render = partial(open_images(Inputs(pixels, channels)).render, ops)
    if is_interleaved or channels == 1:
        render(None, Layout.HWC, [memory.reshape(count, *size, channels)])
    else:
        render(_LEVELS, Layout.CHW, [memory.reshape(shape)])
    return made


def _decode_image(data: Any, mode: Any, apply_exif_orientation: Any) -> Any:
    """The operator behind `torchvision.io.decode_image`, for a sound baseline JPEG in colour."""
    torch = _torch()
    is_bytes = type(data) is torch.Tensor and data.dtype is torch.uint8 and data.is_cpu
    if not is_bytes or data.stride() != (1,) or mode not in (_UNCHANGED, _RGB) or apply_exif_orientation:
        return NotImplemented
    file = _values(data, "u1").data
    if not _is_baseline_in_colour(file):
        return NotImplemented
    if undecoded.is_wanted.get() and size_of_whole_jpeg(file):
        return undecoded.UndecodedTensor(file, (data, mode, False))
    pixels = sound_pixels(file)
    return NotImplemented if pixels is None else torch.from_numpy(pixels).permute(2, 0, 1)


def _is_baseline_in_colour(file: memoryview) -> bool:
    at = 2 if bytes(file[:2]) == b"\xff\xd8" else len(file)
    while at + 10 < len(file) and file[at] == 0xFF:
        if file[at + 1] == _BASELINE_FRAME:
            height, width, channels = struct.unpack_from(">HHB", file, at + 5)
            return bool(channels == 3 and height * width <= warning_limit())  # torchvision has no such limit.
        at += 2 + int.from_bytes(file[at + 2 : at + 4], "big")
    return False


def _decode_example(decode: Function, image: Image.Image) -> Any:
    files = [io.BytesIO() for _ in range(3)]
    for subsampling, file in enumerate(files):
        image.save(file, "JPEG", subsampling=subsampling)
    tensors = [_torch().frombuffer(file.getbuffer(), dtype=_torch().uint8) for file in files]
    return [decode(data, mode, False) for data in tensors for mode in (_UNCHANGED, _RGB)]


def _tensors(image: Image.Image) -> list[Any]:
    """The image as an interleaved tensor and as a planar one, and as a clip of each kind."""
    frames = _torch().from_numpy(np.stack([np.asarray(image)] * 2)).permute(0, 3, 1, 2)
    return [frames[0], frames[0].contiguous(), frames, frames.contiguous()]


def _resize_example(resize: Function, image: Image.Image) -> Any:
    interleaved, planar, frames, _ = _tensors(image)
    stacks = (
        frames[:1],
        frames[..., 2:30, 4:],
        interleaved[None, :, 2:30, 4:],
        planar[None],
        planar[None, :1],
    )
    return [
        resize(stack, size=[20, 61], mode=mode, align_corners=corners, antialias=mode in _SMOOTH)
        for mode, corners in (("bilinear", False), ("bicubic", False), ("nearest", None))
        for stack in stacks
    ]


def _tensor_example(kind: type, floats: bool, options: dict[str, Any], call: Function, image: Any) -> Any:
    return [
        call((one.float() / 255 if floats else one).as_subclass(kind), **options) for one in _tensors(image)
    ]


def _hue_example(adjust: Function, image: Image.Image) -> Any:
    return [adjust(image, turn) for turn in (0.11, -0.33)]


def _image_example(call: Function, image: Image.Image) -> Any:
    return call(image)


def replacements() -> Iterator[Replacement]:
    """Those for the parts of torchvision that have been imported."""
    if V1_FUNCTIONS not in sys.modules:
        return
    torch, functions = _torch(), sys.modules[V1_FUNCTIONS]
    on_pillow, on_tensors = (sys.modules.get(f"{V1}._functional_{kind}") for kind in ("pil", "tensor"))
    numbers, to_floats = {"mean": _MEAN, "std": _STD}, {"dtype": torch.float32}
    example = partial(_tensor_example, torch.Tensor)
    yield Replacement(functions, "to_tensor", _to_tensor, _image_example, _makes_float32)
    yield Replacement(functions, "pil_to_tensor", _pil_to_tensor, _image_example, _makes_cpu_tensors)
    yield Replacement(on_pillow, "adjust_hue", _adjust_hue, _hue_example)
    yield Replacement(on_pillow, "to_grayscale", _to_grayscale, lambda call, image: call(image, 3))
    yield Replacement(on_tensors, "normalize", _normalize, partial(example, True, numbers))
    yield Replacement(on_tensors, "convert_image_dtype", _convert_dtype, partial(example, False, to_floats))

    if hasattr(torch.ops.image, "decode_image"):
        yield Replacement(torch.ops.image, "decode_image", _decode_image, _decode_example)

    if (v2 := sys.modules.get(f"{V2}.functional")) is None:
        return
    for module in (v2, sys.modules.get(f"{V2}.functional._type_conversion")):
        yield Replacement(module, "pil_to_tensor", _pil_to_tensor, _image_example, _makes_cpu_tensors)
    yield Replacement(sys.modules.get(f"{V2}.functional._geometry"), "interpolate", _resize, _resize_example)
    registry = getattr(sys.modules.get(f"{V2}.functional._utils"), "_KERNEL_REGISTRY", {})
    kernels = {getattr(functional, "__name__", None): by_type for functional, by_type in registry.items()}
    yield Replacement(kernels.get("adjust_hue"), Image.Image, _adjust_hue, _hue_example)
    tv_tensors = sys.modules["torchvision.tv_tensors"]
    natives: dict[str, tuple[Function, bool, dict[str, Any]]] = {
        "normalize": (_normalize, True, numbers),
        "to_dtype": (_to_dtype, False, {**to_floats, "scale": True}),
    }
    for name, (function, floats, options) in natives.items():
        for kind in (torch.Tensor, tv_tensors.Image, tv_tensors.Video):
            native = function if kind is torch.Tensor else partial(_for_subclass, kind, function)
            yield Replacement(
                kernels.get(name), kind, native, partial(_tensor_example, kind, floats, options)
            )
