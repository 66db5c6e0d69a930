"""Datasets that keep their index in flat arrays and work with any of the loaders."""

import sys as _sys

from .array_dataset import ArrayDataset
from .audio.folder import AudioFolder
from .cifar import CIFAR10, CIFAR100
from .formats import records as _records
from .image_folder import ImageFolder
from .mix import Mix
from .mnist import MNIST, FashionMNIST
from .recordio import RecordIO
from .tables.table import Table
from .tar_shards import TarShards
from .text.packed import Packed
from .text.tokens import Tokens
from .video.folder import VideoFolder

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "ArrayDataset",
    "AudioFolder",
    "FashionMNIST",
    "ImageFolder",
    "Mix",
    "Packed",
    "RecordIO",
    "Table",
    "TarShards",
    "Tokens",
    "VideoFolder",
]

_sys.modules[f"{__name__}.records"] = _records  # Its earlier path, which stored pickles name.
