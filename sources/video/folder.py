"""Video files, in one folder for each class or named by a list."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from ..dataset import checked_row
from ..formats.folder_scan import FileKind
from ..formats.labelled_files import find_labelled_files
from ..image_dataset import ImageDataset, ImageTransform
from ..storage.locations import Location, StorageOptions
from ..storage.redaction import redacted, redacting_errors

if TYPE_CHECKING:
    from .reader import VideoReader

VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".flv", ".wmv", ".3gp", ".ogv"),
)
VIDEOS = FileKind(
    "VideoFolder",
    "video",
    "video_root",
    VIDEO_EXTENSIONS,
    column_words=("video", "clip", "youtube"),
    completes_paths=True,
    has_spans=True,
    needs_labels=False,
)


class VideoFolder(ImageDataset):
    """Clips of the videos under `root/<class>/`, as `(clip, label)`.

    The clip is (T, H, W, 3) uint8 RGB before the transform, whose steps draw once for all its frames.

    Args:
        root: A folder or its URL. Or a list of videos, as for `ImageFolder`, whose columns `start` and `end`
            may give a span of each in seconds. Without classes or labels, every label is -1.
        transform: Applied to each clip. It is kept as `image_transform`, as in the other datasets.
        frames: The number of frames in a clip. A video that is too short repeats its last.
        stride: The step from one frame of a clip to the next.
        start: "random", "center", or the number of the clip's first frame within the video or its span.
        video_root: What a list's paths are relative to. By default the list's own folder.
        classes, allow_empty, extensions, path_column, label_column, storage_options: As for `ImageFolder`.

    Attributes:
        files: The absolute path or URL of each video, as a `PathTable`.
        spans: Each sample's start and end in seconds, or None if the list gives none.
        labels: The label of each sample, as an array. Also called `targets`.
    """

    @redacting_errors()
    def __init__(
        self,
        root: Location,
        transform: ImageTransform | None = None,
        frames: int = 16,
        stride: int = 4,
        start: str | int = "random",
        *,
        classes: Iterable[str] | None = None,
        allow_empty: bool = False,
        extensions: str | Iterable[str] = VIDEO_EXTENSIONS,
        video_root: Location | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        columns = path_column, label_column
        found = find_labelled_files(
            VIDEOS, root, classes, allow_empty, extensions, video_root, columns, storage_options
        )
        from ...compat.clip_steps import PipelineMemo
        from .clips import ClipChoice

        ClipChoice(frames, stride, start)  # It checks them.
        self.frames, self.stride, self.start = frames, stride, start
        self.files, self.spans, self._storage = found.files, found.spans, found.storage
        self._integer_labels, self._pipelines = found.labels.dtype == np.int64, PipelineMemo()
        super().__init__(found.root, found.labels, found.classes, transform)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        row = checked_row(index, len(self))
        return self._describe().sample(row)

    def _describe(self) -> VideoReader:
        """The reader is made on each use, because the attributes may be assigned to."""
        from .clips import ClipChoice
        from .reader import SmallVideos, VideoReader

        videos = SmallVideos(self.files, self._storage, self.spans)
        choice = ClipChoice(self.frames, self.stride, self.start)
        return VideoReader(videos, self.labels, videos, choice, self._pipelines.of(self.image_transform))

    def _assign_transform(self, transform: ImageTransform | None) -> None:
        super()._assign_transform(transform)  # It checks the transform, and adapts it to single images.
        self.image_transform = transform

    def _yields_array_images(self) -> bool:
        return False

    def _yields_clips(self) -> bool:
        return True

    def __repr__(self) -> str:
        root = redacted(str(self.root))
        return f"<{type(self).__name__} of {len(self)} videos in {len(self.classes)} classes at {root}>"
