"""Lets torchvision's steps, which refuse or ignore arrays, be the transform of a dataset that yields them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cache, wraps
from types import FrameType, ModuleType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from ...compiler.provenance import STANDS_FOR
from ...transforms.core.array_layout import layout_of
from ...transforms.core.batches import map_members, members_in
from ...transforms.core.pictures import is_clip, is_tensor, tensor_of
from ...transforms.core.program import Array, Layout
from ...transforms.decode.pillow_source import pillow_image_of
from ..known_names import V2

_TAKE_ARRAYS = ("ToTensor", "ToImage", "ToPILImage", "Lambda")
_LEAVE_IMAGES_ALONE = ("Identity", "ToPureTensor")
_TORCHVISION = "torchvision.transforms."
_LIBRARIES = (_TORCHVISION, "timm.data.")

_Sample = TypeVar("_Sample")

_is_converting = ContextVar("is_converting", default=False)
# The arrays that own the memory of the images that datasets have yielded, by their ids.
_yielded: WeakValueDictionary[int, Array] = WeakValueDictionary()


def for_array_images(transform: Callable[..., Any]) -> Callable[..., Any]:
    """`transform`, after torchvision's own conversion to a Pillow image if its first step needs one.

    A conversion that is part of the chain can be fused. `ArrayConversion` serves all the later steps.
    """
    first: Any = transform
    while type(first).__module__.startswith((*_LIBRARIES, "feedline.")) and hasattr(first, "transforms"):
        members = first.transforms
        first = next(iter(members), None) if isinstance(members, Iterable) else members
    kind = type(first)
    if not kind.__module__.startswith(_LIBRARIES) or kind.__name__ in _TAKE_ARRAYS:
        return transform
    steps = sys.modules["torchvision.transforms"]
    converted: Callable[..., Any] = steps.Compose([steps.ToPILImage(), transform])
    return converted


class ArrayConversion:
    """Inside `with ArrayConversion():`, a torchvision step that is called on an array gets an image instead.

    v2's steps hand an array on untouched, so augmentation would be lost in silence. Users' code may call
    them from anywhere, so this is one of torch's global hooks, which acts only on the thread that entered.
    """

    def __enter__(self) -> None:
        self._thread, self._handle = threading.get_ident(), None
        self._token = _is_converting.set(True)
        if V2 in sys.modules:
            _wrap_steps(sys.modules[V2])
        if "torchvision.transforms" in sys.modules:
            self._handle = sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(self)

    def __exit__(self, *exception: object) -> None:
        _is_converting.reset(self._token)
        if self._handle is not None:
            self._handle.remove()

    def __call__(self, step: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        is_torchvisions = getattr(type(step).forward, "__module__", "").startswith(_TORCHVISION)
        return (
            _with_images(step, inputs) if is_torchvisions and threading.get_ident() == self._thread else None
        )


def yielded(sample: _Sample) -> _Sample:
    """Note the sample's image and return the sample, so that v2's steps convert it wherever it goes."""
    if V2 in sys.modules:
        for array in _arrays_in(sample[0] if isinstance(sample, tuple) and sample else sample):
            _wrap_steps(sys.modules[V2])
            owner = _owner_of(array)
            _yielded[id(owner)] = owner
    return sample


@cache
def _wrap_steps(v2: ModuleType) -> None:
    """Wrap the `forward` of v2's steps for good. A global hook that lasted would reach the user's model."""
    steps = [kind for kind in vars(v2).values() if isinstance(kind, type)]
    for kind in {base for step in steps for base in step.__mro__}:
        forward = vars(kind).get("forward")
        is_step = kind.__module__.startswith(V2) and not kind.__module__.endswith("._container")
        if is_step and forward and not hasattr(forward, STANDS_FOR):
            kind.forward = _converting(forward)  # type: ignore[attr-defined]
    if not hasattr(v2.RandomHorizontalFlip.forward, STANDS_FOR):
        raise RuntimeError(
            "Feedline cannot make this release of torchvision's v2 steps act on its arrays, and they would "
            "do nothing: upgrade Feedline, or use torchvision's own dataset"
        )


def _converting(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def forward(step: Any, /, *inputs: Any, **options: Any) -> Any:
        if _arrays_in(inputs) and (_is_converting.get() or _works_on_a_yielded_image(inputs)):
            inputs = _with_images(step, inputs)
        return original(step, *inputs, **options)

    setattr(forward, STANDS_FOR, (forward, original))
    return forward


def _works_on_a_yielded_image(inputs: tuple[Any, ...]) -> bool:
    """Whether a step is given a yielded image, or a caller holds one and so may have passed a copy."""
    if not _yielded:
        return False
    if any(map(_is_yielded, _arrays_in(inputs))):
        return True
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        for value in frame.f_locals.values() if frame.f_locals is not frame.f_globals else ():
            if _is_yielded(value[0] if type(value) is tuple and value else value):
                return True
    return False


def _is_yielded(value: Any) -> bool:
    return type(value) is np.ndarray and id(_owner_of(value)) in _yielded


def _owner_of(array: Array) -> Array:
    return _owner_of(array.base) if isinstance(array.base, np.ndarray) else array


def _arrays_in(value: Any) -> list[Array]:
    return [member for member in members_in(value) if isinstance(member, np.ndarray) and member.ndim > 1]


def _with_images(step: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """`inputs`, with the image, others like it and its masks in the types that `step` acts on."""
    arrays = _arrays_in(inputs) if _needs_an_image(step) else []
    if arrays and any(map(_is_image, members_in(inputs))):
        arrays = [array for array in arrays if array.ndim > 2 and _is_yielded(array)]
    if not arrays:
        return inputs
    first = max(arrays, key=lambda each: each.ndim)
    made = {id(first): _as_image(first, step)}
    is_hwc = layout_of(first) is Layout.HWC
    size, channels = (first.shape[:2], first.shape[2:]) if is_hwc else (first.shape[-2:], first.shape[:-2])
    for array in arrays:
        is_alike = (
            channels == (array.shape[2:] if is_hwc else array.shape[:-2]) and array.dtype == first.dtype
        )
        if array is first:
            continue
        if is_alike and channels not in ((), (1,)):
            made[id(array)] = _as_image(array, step)
        elif array.shape == size and channels and V2 in sys.modules:
            made[id(array)] = sys.modules["torchvision.tv_tensors"].Mask(np.array(array, order="C"))
        elif size in (array.shape[:2], array.shape[-2:]):
            raise TypeError(
                f"cannot tell whether the other array, of shape {array.shape}, is an image or a mask: "
                f"before {type(step).__name__}, wrap it in tv_tensors.Mask, or call v2.ToImage() on both"
            )
    converted: tuple[Any, ...] = map_members(inputs, lambda member: made.get(id(member), member))
    return converted


def _needs_an_image(step: Any) -> bool:
    kind: type = type(step)
    if kind.__name__ == "Lambda" and hasattr(step, "types"):  # v2's passes over any type that it is not told.
        return not issubclass(np.ndarray, step.types)
    return (
        not _is_exempt(kind)
        and not hasattr(step, "transforms")  # A container's members are asked in their turn.
        and np.ndarray not in getattr(step, "_transformed_types", ())
    )


@cache
def _is_exempt(kind: type) -> bool:
    return any(base.__name__ in (*_TAKE_ARRAYS, *_LEAVE_IMAGES_ALONE) for base in kind.__mro__)


def _is_image(value: Any) -> bool:
    """Whether it is a Pillow image or an image tensor. Labels and boxes are tensors with fewer axes."""
    if is_tensor(value):
        return bool(value.ndim > 2) and type(value).__name__ != "Mask"
    return isinstance(value, Image.Image)


def _as_image(array: Array, step: Any) -> Any:
    """The array in the type that torchvision's own datasets and steps would have made by this point."""
    if layout_of(array) is Layout.CHW:
        return tensor_of(np.array(array, order="C"))
    if is_clip(array):
        return tensor_of(np.array(array, order="C")).movedim(-1, -3)
    if array.dtype == np.uint8 and array.shape[2:] in ((), (1,), (3,), (4,)):
        return pillow_image_of(np.atleast_3d(array))
    raise TypeError(
        f"torchvision's {type(step).__name__} cannot take a NumPy array of {array.dtype} and shape "
        f"{array.shape}: put v2.ToImage() before it"
    )
