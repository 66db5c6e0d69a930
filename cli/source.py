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

    if not _names_files(source, (".rec", ".tar")):
        return ImageFolder(source, transform, **list_options)
    for option, value in list_options.items():
        if value is not None:
            raise ValueError(f"--{option.replace('_', '-')} is for a list of images, which SRC is not")
    return TarShards(source, transform) if _names_files(source, ".tar") else RecordIO(source, transform)


def _names_files(source: str, endings: str | tuple[str, ...]) -> bool:
    name = source.partition("?")[0] if "://" in source else source
    return name.lower().endswith(endings) and not os.path.isdir(source)


def open_images_or_videos(source: str, transform: Any) -> ImageFolder | RecordIO | TarShards | VideoFolder:
    """Like `open_source`, but shards need no labels, and a folder or a list of only videos gives clips."""
    from ..sources import ImageFolder, TarShards, VideoFolder
    from ..sources.video.folder import VIDEOS

    refusal = None
    try:
        images = open_source(source, transform)
        if not (isinstance(images, ImageFolder) and VIDEOS.matches(images.files[0].partition("?")[0])):
            return images
    except (FileNotFoundError, ValueError) as error:
        refusal = error
    if _names_files(source, ".tar"):  # Labels were tried first, as training may have stored that index.
        return TarShards(source, transform, label=None)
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
