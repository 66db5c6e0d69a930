"""Pillow images whose pixels are postponed.

Each is a plain Pillow image, with a placeholder for its core. The first touch of the placeholder makes the
pixels and puts a real core in its place, so that Pillow's C code is only ever handed a real one.
"""

from __future__ import annotations

import functools
import io
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

# Pillow imports its TIFF code to read EXIF data, which each epoch's workers would otherwise do again.
from PIL import Image, TiffImagePlugin  # noqa: F401
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ..compiler.provenance import is_own_method
from ..transforms.decode.lazy_jpeg import Jpeg, jpeg_of, sound_pixels
from ..transforms.decode.pillow_decode import warning_limit
from ..transforms.decode.pillow_source import pillow_image_of
from ..transforms.decode.png_check import end_after_pixels
from ..transforms.decode.postponed import CHANNELS, Placeholder, Postponed, placeholder_of
from .warning import warn

# Pillow 10 keeps the core in a plain attribute, so there only `load` shows that C code is about to get it.
GUARDS_ITS_CORE = isinstance(vars(Image.Image).get("im"), property)
_FEWEST_PNG_PIXELS = 64 * 64  # Pillow decodes a smaller file before a native pass has begun.


class LazyJpegOpener:
    """Postpones the decoding of JPEG files, and remembers how many views were made of the last one."""

    def __init__(self) -> None:
        self._last_views = [2]  # Until there has been a file, several are expected.

    def postpone(self, file: Image.Image) -> Placeholder | None:
        """Leave `file` as `load` would, but with a placeholder. If `load` might raise, do nothing.

        Only decoding shows whether a PNG is sound, so native code does that at once.
        """
        if not _is_unread_jpeg(file):
            return _load_png(file) if _is_unread_png(file) and _loads_pngs_alike() else None
        opened: Any = file
        opened.fp.seek(0)
        jpeg = Jpeg(opened.fp.read(), (file.height, file.width), CHANNELS[file.mode], self._last_views)
        return _leave_as_loaded(file, jpeg) if jpeg.is_sound() else None


def _leave_as_loaded(file: Any, postponed: Postponed) -> Placeholder:
    file.im = core = _Core(postponed)
    core.belong_to(file)
    if file._exclusive_fp:
        file.fp.close()
    file.tile, file.fp, file.map, file.readonly = [], None, None, 0
    return core


def is_unread(file: Image.Image) -> bool:
    """Whether it is a file of a kind that may be postponed, and nothing has loaded it."""
    return _is_unread_jpeg(file) or _is_unread_png(file)


def _is_open(file: Image.Image) -> bool:
    stream = getattr(file, "fp", None)
    return stream is not None and not getattr(stream, "closed", False)


def _is_unread_jpeg(file: Image.Image) -> bool:
    """Whether it is an unread baseline JPEG with no `draft`. A progressive one cannot be checked cheaply."""
    if type(file) is not JpegImageFile or not _is_open(file):
        return False
    is_as_opened = file.tile == [("jpeg", (0, 0, *file.size), 0, (file.mode, ""))] and not file.decoderconfig
    return is_as_opened and file.mode in CHANNELS and "progressive" not in file.info


def _is_unread_png(file: Any) -> bool:
    """Whether it is an unread PNG of a moderate size, with 8 bits of grey or of each colour."""
    if type(file) is not PngImageFile or not _is_open(file) or file.mode not in CHANNELS:
        return False
    is_as_opened = [(*tile[:2], tile[3]) for tile in file.tile] == [("zip", (0, 0, *file.size), file.mode)]
    is_own = all(is_own_method(PngImageFile, name) for name in ("load_prepare", "load_read", "load_end"))
    return is_as_opened and is_own and _FEWEST_PNG_PIXELS <= file.width * file.height <= warning_limit()


def _load_png(file: Any) -> Placeholder | None:
    file.fp.seek(0)
    data = file.fp.read()
    end = end_after_pixels(data, file.tile[0][2])  # Pillow's `load` would add any later chunk to `info`.
    if end is None or (pixels := sound_pixels(data, CHANNELS[file.mode])) is None:
        return None
    file.fp.seek(end)
    file._text, file.png = file.png.im_text, None
    return _leave_as_loaded(file, Postponed.of(pixels))


@functools.cache
def _loads_pngs_alike() -> bool:
    """Try `_load_png` beside Pillow's `load`, as it relies on private attributes."""

    def left_by(load: Callable[[Any], object]) -> list[Any] | None:
        file: Any = Image.open(stream := io.BytesIO(saved.getvalue()))
        if load(file) is None:
            return None
        return [stream.tell(), file.fp, file.png, file.tile, file.info, file.text, file.tobytes()]

    with suppress(Exception):
        Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3).save(saved := io.BytesIO(), "PNG")
        return Context().run(lambda: left_by(_load_png) == left_by(PngImageFile.load))
    return False


def derived(model: Image.Image, postponed: Postponed) -> Image.Image:
    """A new image that stands for `postponed`, with what Pillow's own methods copy from `model`."""
    core: Any = _Core(postponed)
    image = model._new(core)
    core.belong_to(image)
    return image


def fresh(postponed: Postponed) -> Image.Image:
    """A new image that stands for `postponed`, and has no `info`."""
    return derived(Image.Image(), postponed)


def tiny_jpeg() -> Image.Image:
    file = io.BytesIO()
    Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3).save(file, "JPEG")
    return Image.open(file)


@functools.cache
def can_postpone() -> bool:
    """Try postponing on a tiny file, as it relies on Pillow's private attributes. Warn if that fails."""
    with suppress(Exception):
        if core := LazyJpegOpener().postpone(file := tiny_jpeg()):
            image, real = derived(file, core.postponed), tiny_jpeg()
            if jpeg_of(image) and Image.blend(image, file, 0).tobytes() == real.tobytes():
                return placeholder_of(image) is None
    warn("Feedline cannot postpone decoding with this release of Pillow, so cropping a JPEG takes longer")
    return False


class PixelAccess:
    """What `load` returns for a postponed image. Most callers drop it, so only its use makes the pixels."""

    def __init__(self, core: Any) -> None:
        self._core = core

    @functools.cached_property
    def _real(self) -> Any:
        return self._core.pixel_access(0)

    def __getitem__(self, place: Any) -> Any:
        return self._real[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._real[place] = colour


class _Core(Placeholder):
    """Makes the pixels when it is first touched."""

    def belong_to(self, image: Any) -> None:
        self.owner = weakref.ref(image)
        if not GUARDS_ITS_CORE:  # One method does not call `load`.
            image.frombytes = partial(_load_then_overwrite, self.owner)

    def image_of(self, postponed: Postponed, info: dict[Any, Any]) -> Image.Image:
        image = fresh(postponed)
        image.info = info
        return image

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pillow's `im` property calls `isinstance` on the core, and only then fetches it to return it."""
        self._give_way_in(sys._getframe(1).f_locals.get("self"))  # It may have copied the owner's attributes.
        return type(self._made())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._made(), name)

    def _made(self) -> Any:
        self._give_way_in(self.owner())
        return self._real()

    def _give_way_in(self, image: Any) -> None:
        core = self._real()
        if isinstance(image, Image.Image) and any(value is self for value in list(vars(image).values())):
            image.im = core

    def _real(self) -> Any:
        if "core" not in vars(self):
            image = pillow_image_of(self.postponed.pixels())
            core = image.im.copy() if image.readonly else image.im  # It may be a view of the array.
            vars(self).setdefault("core", core)  # Threads that race here must all get the same one.
        return vars(self)["core"]


def _load_then_overwrite(owner: Callable[[], Any], *arguments: Any, **options: Any) -> None:
    if (image := owner()) is not None:
        image.load()
        Image.Image.frombytes(image, *arguments, **options)
