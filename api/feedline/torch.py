"""Feedline for PyTorch: `from feedline.torch import DataLoader`."""

from .client.accelerate import prepare
from .client.torch_loader import DataLoader

__all__ = ["DataLoader", "prepare"]
