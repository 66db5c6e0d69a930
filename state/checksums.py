"""A running checksum of indices and samples, equal in every process. Checkpoints store it: keep it as it is.

It detects a replay that has gone astray, and is no defence against tampering. Its low 32 bits cover numbers,
strings, arrays and containers, and are all that a checkpoint of version 1 has. The next 30 cover any other
object. The bit above them says that something could not be read, so that equal checksums prove nothing.
"""

from __future__ import annotations

import dataclasses
import gc
import io
import marshal
import os
import pickle
import sys
import types
import zlib
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import numpy.typing as npt

LOW_BITS = (1 << 32) - 1
UNREADABLE = 1 << 62
SIMPLE = frozenset({type(None), bool, int, float, str, bytes})

_OBJECT_BITS = (1 << 30) - 1
_NUMBERS = SIMPLE - {str, bytes}
_INTEGERS = int, np.integer
_SEQUENCES = list, tuple
_ARRAYS = np.ndarray, np.generic
_DICTS = dict, UserDict
_READ_WHOLE_BYTES = 1 << 14
_BLOCK_WORDS = 512
_MAX_DEPTH = 16
_MAX_FIELDS = 16
_MARSHAL_VERSION = 2  # The last that ignores which objects are identical.
# An item may refer to its whole dataset, so reading one stops after this much work, counted in bytes.
_LIMIT_BYTES = 128 << 20
_OBJECT_BYTES = 4096  # Visiting one object takes about as long as summing this many bytes.
_NUMBER_BYTES = 128


class UnreadableError(Exception):
    """An object has no checksum. The message says which, and why."""


def checksum_of_samples(samples: Sequence[Any], running: int) -> int:
    reader = _DataReader()
    return reader.finish(reader.of_samples(samples, running & LOW_BITS, 0), running)


def checksum(value: Any, running: int) -> int:
    reader = _DataReader()
    return reader.finish(reader.of_value(value, running & LOW_BITS, 0), running)


def checksum_of_simple(value: Any, running: int) -> int:
    """The checksum of a built-in number or string, or of a list that is known to hold only those."""
    return zlib.crc32(marshal.dumps(value, _MARSHAL_VERSION), running)


def checksum_of_object(value: Any) -> int:
    """The checksum of all that pickle would save of `value`. It raises `UnreadableError` if there is none."""
    return _checksum_of_objects([value])


def describe_unreadable(samples: Sequence[Any]) -> str | None:
    """Say which object set the `UNREADABLE` bit, and why."""
    reader = _DataReader()
    reader.of_samples(samples, 0, 0)
    try:
        _checksum_of_objects(reader.others)
    except UnreadableError as error:
        return str(error)
    return None


def _of_whole_array(array: npt.NDArray[Any]) -> int:
    return _DataReader().of_array(array, 0, 0)


class _DataReader:
    """Works out the low bits, and collects the objects that those do not cover."""

    def __init__(self) -> None:
        self.others: list[Any] = []

    def finish(self, low: int, running: int) -> int:
        if not self.others or running & UNREADABLE:
            return running & ~LOW_BITS | low
        try:
            objects = _checksum_of_objects(self.others)
        except UnreadableError:
            return UNREADABLE | low
        return (checksum_of_simple(objects, running >> 32) & _OBJECT_BITS) << 32 | low

    def of_samples(self, samples: Sequence[Any], running: int, depth: int) -> int:
        """Read alike samples field by field, which costs about as much as collating them."""
        kinds = set(map(type, samples))
        if kinds <= SIMPLE:
            return checksum_of_simple(list(samples), running)
        if len(kinds) == 1 and len(samples) > 1 and depth < _MAX_DEPTH:
            kind, first = kinds.pop(), samples[0]
            if kind is dict and all(sample.keys() == first.keys() for sample in samples):
                total = sum(
                    self.of_samples([sample[key] for sample in samples], self.of_value(key, 0, 0), depth + 1)
                    for key in sorted(first, key=str)
                )
                return checksum_of_simple(total, running)
            if kind is tuple and len(first) <= _MAX_FIELDS and len(set(map(len, samples))) == 1:
                for field in zip(*samples, strict=True):
                    running = self.of_samples(field, running, depth + 1)
                return running
            if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
                with suppress(Exception):  # They may be ragged, or such as NumPy cannot read.
                    if first.nbytes <= _READ_WHOLE_BYTES:
                        return zlib.crc32(np.from_dlpack(torch.stack(samples)).tobytes(), running)
        return self._of_sequence(samples, running, depth)

    def of_value(self, value: Any, running: int, depth: int) -> int:
        kind = type(value)
        if kind in SIMPLE:
            return checksum_of_simple(value, running)
        if depth > _MAX_DEPTH:
            self.others.append(value)
            return running
        if isinstance(value, _SEQUENCES):
            return self._of_sequence(value, running, depth)
        if isinstance(value, _ARRAYS):
            return self.of_array(np.asarray(value), running, depth)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._of_tensor(value, running, depth)
        if isinstance(value, _DICTS):  # Sorted, as their own order may follow strings' hashes.
            # A UserDict's own `items` may load its values lazily.
            pairs = (value.data if isinstance(value, UserDict) else value).items()
            total = sum(
                self.of_value(each, self.of_value(key, 0, 0), depth + 1)
                for key, each in sorted(pairs, key=lambda pair: str(pair[0]))
            )
            return checksum_of_simple(total, running)
        if dataclasses.is_dataclass(kind):
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
            return self._of_sequence(fields, running, depth)
        self.others.append(value)
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            return self.of_value((value.mode, value.size), running, 0)
        return checksum_of_simple(kind.__name__, running)

    def _of_sequence(self, values: Any, running: int, depth: int) -> int:
        kinds = set(map(type, values))
        if kinds <= SIMPLE:
            return checksum_of_simple(list(values), running)
        if all(issubclass(kind, _INTEGERS) for kind in kinds):
            return checksum_of_simple(list(map(int, values)), running)
        for value in values:
            running = self.of_value(value, running, depth + 1)
        return running

    def _of_tensor(self, tensor: Any, running: int, depth: int) -> int:
        try:
            readable = tensor.detach() if tensor.requires_grad else tensor
            if readable.dtype is sys.modules["torch"].bfloat16:
                readable = readable.view(sys.modules["torch"].int16)
            array = np.from_dlpack(readable)  # `numpy()` would forbid the tensor ever to be resized.
        except Exception:  # Sparse, on a GPU, or of another type that NumPy lacks.
            self.others.append(tensor)
            return self.of_value((str(tensor.dtype), tensor.dim()), running, 0)
        return self.of_array(array, running, depth)

    def of_array(self, array: npt.NDArray[Any], running: int, depth: int) -> int:
        if array.dtype.hasobject:
            return self.of_value(array.tolist(), running, depth + 1)
        if array.dtype.kind == "V":  # The gaps between fields hold anything.
            if array.dtype.names is None:
                self.others.append(array.tobytes())
            return self.of_value([array[name] for name in array.dtype.names or ()], running, depth + 1)
        if array.nbytes <= _READ_WHOLE_BYTES:
            return zlib.crc32(array.tobytes(), running)
        # Sums of blocks, which take a tenth of the time of a CRC. An image's own layout spares a copy.
        data = array.ravel("K").view(np.uint8)
        whole = len(data) - len(data) % (8 * _BLOCK_WORDS)
        sums = data[:whole].view("<u8").reshape(-1, _BLOCK_WORDS).sum(axis=1)
        return zlib.crc32(data[whole:].data, zlib.crc32(sums.tobytes(), running))


def _checksum_of_objects(objects: Iterable[Any]) -> int:
    reader = _ObjectReader()
    for each in objects:
        reader.left_bytes = _LIMIT_BYTES
        try:
            reader.dump(each)
        except Exception as error:
            raise UnreadableError(f"a {type(each).__name__} ({error})") from error
    return reader.sink.checksum


def _is_known_by_name(value: Any) -> bool:
    """Whether its name identifies it. Many lambdas, closures and bound methods share one name."""
    if isinstance(value, types.FunctionType):
        return value.__closure__ is None and "<" not in value.__qualname__
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    return isinstance(value, type | types.ModuleType)


class _Sink:
    """A file that keeps only the checksum of what is written to it."""

    checksum = 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)


class _ObjectReader(pickle.Pickler):
    """Sums what pickle would save of an object. Nothing is kept, and nothing is ever unpickled."""

    def __init__(self) -> None:
        self.sink = _Sink()
        super().__init__(self.sink, protocol=4)
        self.left_bytes = _LIMIT_BYTES
        # By id, so that what a batch's items share is read once. Holding the object keeps its id in use.
        self._known: dict[int, tuple[object, int | None]] = {}

    def persistent_id(self, value: Any) -> int | None:
        """pickle writes the number that this returns in place of `value`, or for None, `value` itself."""
        if type(value) in _NUMBERS:
            self._spend(_OBJECT_BYTES)
            return None
        if (known := self._known.get(id(value))) is None:
            self._spend(_OBJECT_BYTES)
            known = self._known[id(value)] = value, self._stand_in(value)
        return known[1]

    def reducer_override(self, value: Any) -> Any:
        """A function counts by its code and by the values that it has captured, which may include itself."""
        parts: list[Any]
        if isinstance(value, types.FunctionType):
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)]
        elif isinstance(value, types.CodeType):
            parts = [value.co_code, value.co_consts, value.co_names]
        elif isinstance(value, types.CellType):
            parts = gc.get_referents(value)  # Its value, if it has one.
        else:
            return NotImplemented
        return list, (), None, iter(parts)

    def _spend(self, size: int) -> None:
        self.left_bytes -= size
        if self.left_bytes < 0:
            raise ValueError("it holds too much to read for every item")

    def _of_simple(self, value: Any) -> int:
        data = marshal.dumps(value, _MARSHAL_VERSION)
        self._spend(len(data))
        return zlib.crc32(data)

    def _stand_in(self, value: Any) -> int | None:
        """The checksum of a value that pickle would write slowly, or differently in another process."""
        kind = type(value)
        if kind in SIMPLE:
            return self._of_simple(value)
        if kind is list:
            self._spend(_NUMBER_BYTES * len(value))
            return self._of_simple(value) if set(map(type, value)) <= SIMPLE else None
        if _is_known_by_name(value):
            return self._of_simple(getattr(value, "__qualname__", value.__name__))
        if isinstance(value, PurePath):
            return self._of_simple(os.fspath(value))
        if isinstance(value, set | frozenset):  # Their order follows strings' hashes.
            self._spend(_OBJECT_BYTES * len(value))
            return sum(checksum_of_object(each) for each in value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._spend(value.nbytes)
            return _of_whole_array(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._of_tensor(value.detach(), torch)
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            return _of_whole_array(np.frombuffer(_bytes_of_image(value, self._spend), np.uint8))
        return None

    def _of_tensor(self, tensor: Any, torch: Any) -> int:
        if tensor.device.type != "cpu":
            raise ValueError(f"reading a tensor on {tensor.device} would hold up training")
        if tensor.layout is not torch.strided:
            sparse = tensor.to_sparse().coalesce()
            return self._of_tensor(sparse.indices(), torch) + self._of_tensor(sparse.values(), torch)
        self._spend(tensor.nbytes)
        return _of_whole_array(np.from_dlpack(tensor.contiguous().view(-1).view(torch.uint8)))


def _bytes_of_image(image: Any, spend: Callable[[int], None]) -> bytes:
    """An image's pixels, or its file if it is undecoded: decoding would take time, and defeat `draft`."""
    from ..transforms.decode.lazy_jpeg import jpeg_of

    if jpeg := jpeg_of(image):
        return jpeg.data
    file = getattr(image, "fp", None)
    if file is None or not getattr(image, "tile", None):
        return bytes(image.tobytes())
    offset = file.tell()
    try:
        file.seek(0, io.SEEK_END)
        spend(file.tell())
        file.seek(0)
        return b"%d:%b" % (image.tell(), file.read())
    finally:
        file.seek(offset)
