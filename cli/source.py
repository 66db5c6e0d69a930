"""The dataset behind a path or URL that was typed on the command line, and its default transform."""

from __future__ import annotations

import os
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..sources import ImageFolder, RecordIO, TarShards, VideoFolder

SOURCE_HELP = "A folder with one class a subfolder, a list of images, or .rec or .tar files."
MEDIA_HELP = "A folder with one class a subfolder, a list of images or videos, or .rec or .tar files."


def open_source(
    source: str, transform: Any = None, **list_options: Any
) -> ImageFolder | RecordIO | TarShards:
    """Open a folder, list, .rec or .tar. `list_options` go to ImageFolder, and are None unless given."""
    from ..sources import ImageFolder, RecordIO, TarShards

    name = source.lower().partition("?")[0] if "://" in source else source.lower()
    if not name.endswith((".rec", ".tar")) or os.path.isdir(source):
        return ImageFolder(source, transform, **list_options)
    for option, value in list_options.items():
        if value is not None:
            raise ValueError(f"--{option.replace('_', '-')} is for a list of images, which SRC is not")
    return TarShards(source, transform) if name.endswith(".tar") else RecordIO(source, transform)


def open_images_or_videos(source: str, transform: Any) -> ImageFolder | RecordIO | TarShards | VideoFolder:
    """Like `open_source`, but a folder or a list that has videos and no images gives clips."""
    from ..sources import ImageFolder, VideoFolder
    from ..sources.video.folder import VIDEOS

    refusal = None
    try:
        images = open_source(source, transform)
        if not (isinstance(images, ImageFolder) and VIDEOS.matches(images.files[0].partition("?")[0])):
            return images
    except (FileNotFoundError, ValueError) as error:
        refusal = error
    try:
        videos = VideoFolder(source, transform, allow_empty=True)
    except ImportError as error:
        raise ValueError(str(error)) from None
    except (OSError, ValueError) as error:
        raise refusal or error from None
    if refusal and not VIDEOS.matches(videos.files[0].partition("?")[0]):
        raise refusal
    return videos


def training_recipe(library: ModuleType, *, on_tensors: bool = False) -> Any:
    """The usual ImageNet augmentation, from Feedline's transforms or from torchvision's."""
    return library.Compose(
        [
            library.RandomResizedCrop(224),
            library.RandomHorizontalFlip(),
            library.ConvertImageDtype() if on_tensors else library.ToTensor(),
            library.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
