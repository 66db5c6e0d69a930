"""A running checksum of indices and samples, equal in every process. Checkpoints store it: keep it as it is.

It tells a replay that has gone astray, and is no defence against tampering. An object of an unknown class
counts by its name alone, since its attributes may hold addresses and caches.
"""

from __future__ import annotations

import dataclasses
import marshal
import sys
import zlib
from collections import UserDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt

_SIMPLE = {type(None), bool, int, float, str, bytes}
_INTEGERS = int, np.integer
_SEQUENCES = list, tuple
_ARRAYS = np.ndarray, np.generic
_DICTS = dict, UserDict
_MARSHAL_VERSION = 2  # The last that ignores which objects are identical.
_READ_WHOLE_BYTES = 1 << 14
_BLOCK_WORDS = 512
_MAX_DEPTH = 16
_MAX_FIELDS = 16


def checksum_of_samples(samples: Sequence[Any], running: int, depth: int = 0) -> int:
    """Samples that are alike are read field by field, which costs about as much as collating them."""
    kinds = set(map(type, samples))
    if kinds <= _SIMPLE:
        return checksum_of_simple(list(samples), running)
    if len(kinds) == 1 and len(samples) > 1 and depth < _MAX_DEPTH:
        kind, first = kinds.pop(), samples[0]
        if kind is dict and all(sample.keys() == first.keys() for sample in samples):
            fields = (([sample[key] for sample in samples], checksum(key, 0)) for key in first)
            return checksum(sum(checksum_of_samples(*field, depth + 1) for field in fields), running)
        if kind is tuple and len(first) <= _MAX_FIELDS and len(set(map(len, samples))) == 1:
            for field in zip(*samples, strict=True):
                running = checksum_of_samples(field, running, depth + 1)
            return running
        if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
            with suppress(Exception):  # They may be ragged, or such as NumPy cannot read.
                if first.nbytes <= _READ_WHOLE_BYTES:
                    return zlib.crc32(np.from_dlpack(torch.stack(samples)).tobytes(), running)
    return _of_sequence(samples, running, depth)


def checksum_of_simple(value: Any, running: int) -> int:
    """For a built-in number or string, or a list that is known to hold only those."""
    return zlib.crc32(marshal.dumps(value, _MARSHAL_VERSION), running)


def checksum(value: Any, running: int, depth: int = 0) -> int:
    kind = type(value)
    if kind in _SIMPLE:
        return checksum_of_simple(value, running)
    if depth > _MAX_DEPTH:
        return running
    if isinstance(value, _SEQUENCES):
        return _of_sequence(value, running, depth)
    if isinstance(value, _ARRAYS):
        return _of_array(np.asarray(value), running, depth)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _of_tensor(value, running, depth)
    if isinstance(value, _DICTS):  # In any order, which may follow strings' hashes.
        # A UserDict's own `items` may load its values lazily.
        pairs = (value.data if isinstance(value, UserDict) else value).items()
        return checksum(sum(checksum(each, checksum(key, 0), depth + 1) for key, each in pairs), running)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        # Asking for the pixels of one that is still unread would decode it, and defeat `draft`.
        return checksum((value.mode, value.size), running)
    if dataclasses.is_dataclass(kind):
        return _of_sequence([getattr(value, f.name, None) for f in dataclasses.fields(kind)], running, depth)
    return checksum(kind.__name__, running)


def _of_sequence(values: Any, running: int, depth: int) -> int:
    kinds = set(map(type, values))
    if kinds <= _SIMPLE:
        return checksum_of_simple(list(values), running)
    if all(issubclass(kind, _INTEGERS) for kind in kinds):
        return _of_sequence(list(map(int, values)), running, depth)
    for value in values:
        running = checksum(value, running, depth + 1)
    return running


def _of_tensor(tensor: Any, running: int, depth: int) -> int:
    try:
        readable = tensor.detach() if tensor.requires_grad else tensor
        if readable.dtype is sys.modules["torch"].bfloat16:
            readable = readable.view(sys.modules["torch"].int16)
        array = np.from_dlpack(readable)  # `numpy()` would forbid the tensor ever to be resized.
    except Exception:  # Sparse, on a GPU, or of another type that NumPy lacks.
        return checksum((str(tensor.dtype), tensor.dim()), running)
    return _of_array(array, running, depth)


def _of_array(array: npt.NDArray[Any], running: int, depth: int) -> int:
    if array.dtype.hasobject:
        return checksum(array.tolist(), running, depth + 1)
    if array.dtype.kind == "V":  # The gaps between fields hold anything.
        return checksum([array[name] for name in array.dtype.names or ()], running, depth + 1)
    if array.nbytes <= _READ_WHOLE_BYTES:
        return zlib.crc32(array.tobytes(), running)
    # Sums of blocks, which take a tenth of the time of a CRC. An image's own layout spares a copy.
    data = array.ravel("K").view(np.uint8)
    whole = len(data) - len(data) % (8 * _BLOCK_WORDS)
    sums = data[:whole].view("<u8").reshape(-1, _BLOCK_WORDS).sum(axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.tobytes(), running))
