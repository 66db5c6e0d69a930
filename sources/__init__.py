"""Datasets that keep their index in flat arrays and work with any of the loaders."""

from .image_folder import ImageFolder

__all__ = ["ImageFolder"]
