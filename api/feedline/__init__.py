"""Feedline: a data-loading service for training on images, tables, tokens, video and speech.

`feedline.torch.DataLoader` yields tensors. `feedline.DataLoader` yields NumPy arrays.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _wiring

if TYPE_CHECKING:
    from .client.loaders.numpy import DataLoader
    from .job.frameworks.numpy import default_collate
    from .job.frameworks.padding import pad_collate
    from .job.worker_info import get_worker_info
    from .protocol.errors import ServiceError
    from .samplers.bucket_sampler import BucketSampler
    from .samplers.shuffle_sampler import ShuffleSampler

__all__ = [
    "BucketSampler",
    "DataLoader",
    "ServiceError",
    "ShuffleSampler",
    "default_collate",
    "get_worker_info",
    "pad_collate",
]

_run = _wiring.run
__getattr__ = _wiring.public_name


def __dir__() -> list[str]:
    return [*__all__, "sources", "transforms"]  # Not `ray`, as looking at it would fail without Ray.
