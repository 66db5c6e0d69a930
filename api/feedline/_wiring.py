"""Joins the layers. Each large import is inside a function, so that a process loads only what it runs."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

from .compat import quirks
from .job import registry
from .system import registry as lowest_registry

if TYPE_CHECKING:
    from .job.frameworks.base import Framework


@functools.cache
def _compiler() -> registry.Compiler:
    from .compiler import jobs

    return jobs


@functools.cache
def _libraries() -> registry.Libraries:
    from .compat import libraries

    return libraries


@functools.cache
def _framework(name: str) -> Framework:
    if name == "torch":
        from .compat.torch.framework import TorchFramework

        return TorchFramework()
    if name == "mxnet":
        from .compat.mxnet.framework import MXNetFramework

        return MXNetFramework()
    from .job.frameworks.numpy import NumPyFramework

    return NumPyFramework()


def _layout_of(dataset: Any) -> registry.Layout | None:
    if f"{__package__}.sources" not in sys.modules:  # Only Feedline's own datasets have one.
        return None
    from .sources.ordering.views import layout_of

    return layout_of(dataset)


registry.layout_of = _layout_of
registry.compiler, registry.libraries, registry.framework = _compiler, _libraries, _framework
lowest_registry.quirks = quirks


def run(name: str) -> None:
    """Run one of Feedline's own programs, in the fresh interpreter that was started for it."""
    from .system import launch

    launch.running = launch.Role(name)
    match launch.running:
        case launch.Role.PRIVATE_POOL:
            from .server.private import main
        case launch.Role.WORKER:
            from .server.worker import main
        case launch.Role.SUPERVISED:
            from .cli.tethered import main
        case launch.Role.GPU_PROBE:
            from .gpu.probe import main
    main()


def public_name(name: str) -> Any:
    """Import an attribute of the `feedline` package when it is asked for."""
    match name:
        case "DataLoader":
            from .client.loaders.numpy import DataLoader

            return DataLoader
        case "BucketSampler":
            from .samplers.bucket_sampler import BucketSampler

            return BucketSampler
        case "ShuffleSampler":
            from .samplers.shuffle_sampler import ShuffleSampler

            return ShuffleSampler
        case "pad_collate":
            from .job.frameworks.padding import pad_collate

            return pad_collate
        case "ServiceError":
            from .protocol.errors import ServiceError

            return ServiceError
        case "default_collate":
            from .job.frameworks.numpy import default_collate

            return default_collate
        case "get_worker_info":
            from .job.worker_info import get_worker_info

            return get_worker_info
        case "sources" | "transforms" | "ray":
            return importlib.import_module(f".{name}", __package__)
        case "__version__":
            return importlib.import_module("importlib.metadata").version(__package__)
    raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
