"""Delivers batches of NDArrays to an MXNet context."""

from __future__ import annotations

import copy
from collections.abc import MutableMapping
from typing import Any

from ..job.frameworks.mxnet_compat import import_mxnet


def check_context(device: Any) -> None:
    mx = import_mxnet()
    if not isinstance(device, mx.Context):
        raise TypeError(f"device must be an MXNet Context, such as mxnet.gpu(0), not {device!r}")
    if device.device_type != "gpu":
        return
    if not mx.runtime.Features().is_enabled("CUDA"):
        raise ValueError(
            f"device={device} needs CUDA, but this MXNet was built without it: "
            "install a CUDA build, such as mxnet-cu112, in its place"
        )
    if not 0 <= device.device_id < (count := mx.context.num_gpus()):
        raise ValueError(f"device={device} does not exist: MXNet finds {count} GPUs")


def moved(batch: Any, context: Any, array_class: type) -> Any:
    """The batch in the same containers, its arrays on `context`. The copies are asynchronous."""
    if isinstance(batch, array_class):
        return batch.as_in_context(context)  # type: ignore[attr-defined]
    if isinstance(batch, MutableMapping):
        clone = copy.copy(batch)
        clone.update({key: moved(field, context, array_class) for key, field in batch.items()})
        return clone
    if isinstance(batch, (list, tuple)):
        fields = [moved(field, context, array_class) for field in batch]
        return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
    return batch
