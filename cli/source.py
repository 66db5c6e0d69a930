"""The dataset behind a path or URL that was typed on the command line."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..sources import ImageFolder, RecordIO, TarShards

SOURCE_HELP = "A folder with one class a subfolder, a list of images, or .rec or .tar files."


def open_source(
    source: str, transform: Any = None, image_root: str | None = None
) -> ImageFolder | RecordIO | TarShards:
    from ..sources import ImageFolder, RecordIO, TarShards

    name = source.lower().partition("?")[0] if "://" in source else source.lower()
    if not name.endswith((".rec", ".tar")) or os.path.isdir(source):
        return ImageFolder(source, transform, image_root=image_root)
    if image_root is not None:
        raise ValueError("--image-root is for a list of images, which SRC is not")
    return TarShards(source, transform) if name.endswith(".tar") else RecordIO(source, transform)
