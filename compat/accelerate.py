"""Keeps Feedline's loader inside Hugging Face Accelerate, which would replace it with one of torch's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from ..client.loaders.options import LoaderOptions
from .torch.loader import DataLoader

_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
# Accelerate's wrapper counts epochs itself, and gives the number to the sampler or dataset at each `iter()`.
_EPOCH_KEY = "accelerate_epoch"


def prepare(accelerator: Any, *objects: Any, **options: Any) -> Any:
    """`accelerator.prepare(*objects, **options)`, after which Feedline's loaders are still Feedline's.

    Accelerate shards them over processes and places their batches, as it does for torch's loader.
    """
    ours = [one for one in objects if isinstance(one, DataLoader)]
    if ours and accelerator.use_stateful_dataloader:
        raise ValueError("use_stateful_dataloader=True asks for torchdata's loader in place of Feedline's")
    if any(loader._front_end().ranks() for loader in ours) and accelerator.num_processes > 1:
        raise ValueError(
            "Accelerate would divide a loader's batches between the ranks, and its rank and world_size "
            "do so already: leave them out, or leave the loader out of prepare and give it a device"
        )
    prepared = accelerator.prepare(*objects, **options)
    for original, wrapper in zip(objects, [prepared] if len(objects) == 1 else prepared, strict=True):
        if isinstance(original, DataLoader) and wrapper is not original:
            if not {"base_dataloader", "iteration", "gradient_state"} <= vars(wrapper).keys():
                raise TypeError(f"Feedline cannot run inside Accelerate's {type(wrapper).__name__}")
            wrapper.base_dataloader = _rebuild(wrapper.base_dataloader, original)
            # The wrapper asks for a state beside every batch, also in a program that never saves one.
            wrapper.base_dataloader._core.epochs.postpones_errors = True
            wrapper.state_dict = functools.partial(_checked_state, wrapper)
            wrapper.load_state_dict = functools.partial(_load_state, wrapper)
            wrapper.dl_state_dict = wrapper.base_dataloader.state_dict()
    return prepared


def _checked_state(wrapper: Any) -> dict[str, Any]:
    state: dict[str, Any] = type(wrapper).state_dict(wrapper)
    if state["inexact"]:
        raise TypeError(state["inexact"])
    # During an epoch's last step, the state is already that of the next epoch, but the count is not.
    in_last_step = wrapper.end_of_dataloader and wrapper in wrapper.gradient_state.dataloader_references
    return state | {_EPOCH_KEY: wrapper.iteration + in_last_step}


def _load_state(wrapper: Any, state_dict: Mapping[str, Any]) -> None:
    wrapper.base_dataloader.load_state_dict(state_dict)
    wrapper.iteration = state_dict.get(_EPOCH_KEY, state_dict["epoch"])
    wrapper.dl_state_dict, wrapper.end_of_dataloader = wrapper.base_dataloader.state_dict(), False


def _rebuild(sharded: data.DataLoader[Any], original: DataLoader[Any]) -> DataLoader[Any]:
    """A loader with the data and batching that Accelerate chose, and the user's other arguments."""
    options = vars(LoaderOptions.of(original))
    arguments = {
        name: options[name] if name in options else getattr(original, name)
        for name in inspect.signature(DataLoader).parameters
        if name not in _BATCHING
    }
    arguments |= {
        "dataset": sharded.dataset,
        "collate_fn": sharded.collate_fn,
        "generator": sharded.generator,
    }
    if isinstance(sharded.dataset, data.IterableDataset):
        arguments |= {"batch_size": sharded.batch_size, "drop_last": sharded.drop_last}
    elif sharded.batch_size is None and sharded.batch_sampler is not None:
        arguments |= {"batch_sampler": sharded.batch_sampler}
    else:
        arguments |= {name: getattr(sharded, name) for name in ("sampler", "batch_size", "drop_last")}
    return DataLoader(**arguments)
