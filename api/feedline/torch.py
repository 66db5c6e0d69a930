"""Feedline for PyTorch: `from feedline.torch import DataLoader`."""

from .client.torch_loader import DataLoader

__all__ = ["DataLoader"]
