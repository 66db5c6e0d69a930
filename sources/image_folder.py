"""Image files, in one folder for each class or named by a list."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from .formats.folder_scan import IMAGE_EXTENSIONS, IMAGES
from .formats.labelled_files import find_labelled_files
from .image_dataset import EncodedDataset, ImageTransform
from .storage.byte_source import WholeFiles
from .storage.locations import Location, StorageOptions
from .storage.redaction import redacting_errors


class ImageFolder(EncodedDataset):
    """Images under `root/<class>/`, as `(image, int label)`, with torchvision's order and labels.

    The image is HWC uint8 RGB before the transform. Hidden files and folders are skipped.

    Args:
        root: A folder or its URL. Or a list of images, which are then read in its order: MXNet's `.lst`,
            Caffe's `.txt`, or a `.csv` or `.tsv` with columns for the path and the label.
        transform: Applied to each image. It is kept as `image_transform`, because `transform` is Gluon's
            dataset method; assigning to `dataset.transform` sets `image_transform`.
        classes: The classes to read, in label order. By default all of them, sorted.
        allow_empty: Let a class have no images, or a listed class no folder, and still keep its label.
        extensions: The file name endings that count as images in a folder, in any case.
        image_root: What a list's paths are relative to. By default the list's own folder.
        path_column, label_column: The names of a table's columns, if they are not usual ones.
        exif_rotation: Turn each image as its EXIF data says.
        storage_options: For fsspec, such as credentials or an endpoint.

    Attributes:
        files: The absolute path or URL of each image, as a `PathTable`.
        labels: The label of each image, as an array. Also called `targets`.
    """

    @redacting_errors()
    def __init__(
        self,
        root: Location,
        transform: ImageTransform | None = None,
        *,
        classes: Iterable[str] | None = None,
        allow_empty: bool = False,
        extensions: str | Iterable[str] = IMAGE_EXTENSIONS,
        image_root: Location | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        exif_rotation: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        columns = path_column, label_column
        found = find_labelled_files(
            IMAGES, root, classes, allow_empty, extensions, image_root, columns, storage_options
        )
        self.files, self._storage = found.files, found.storage
        self._integer_labels, self.exif_rotation = found.labels.dtype == np.int64, exif_rotation
        super().__init__(found.root, found.labels, found.classes, transform)

    @property
    def _encoded(self) -> WholeFiles:
        """The byte source is made on each use, because `files` may be assigned to."""
        return WholeFiles(self.files, self._storage)
