"""Datasets that keep their index in flat arrays and work with any of the loaders."""

from .array_dataset import ArrayDataset
from .cifar import CIFAR10, CIFAR100
from .image_folder import ImageFolder
from .mnist import MNIST, FashionMNIST
from .recordio import RecordIO
from .tar_shards import TarShards

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "ArrayDataset",
    "FashionMNIST",
    "ImageFolder",
    "RecordIO",
    "TarShards",
]
