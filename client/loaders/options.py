"""The keywords that all three loaders add to their framework's."""

from __future__ import annotations

import numbers
import operator
import os
import types
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ...job.options import check_scaled_decode
from ...protocol.addresses import Address
from ...protocol.keys import KeyFile
from ...samplers.ranks import check_ranks, checked_stream_shard
from ...state.libraries import is_own_class
from ...system.device_names import CUDA, parse_device
from ..ordering.sampler_state import nested_samplers

DEFAULT_MAX_ERROR_SHARE = 0.1

_MODULE_FORMS = (str, types.ModuleType, os.PathLike)
KEYWORDS_DOC = """\
    Feedline's keywords:
        address: A shared service, `tcp://HOST:PORT`. The default is FEEDLINE_ADDRESS; with neither,
            `num_workers` private workers are used.
        key_file: The service's key. The default is FEEDLINE_KEY, FEEDLINE_KEY_FILE or the config folder.
        seed: Order and randomness come from this and the epoch's number alone.
        rank, world_size: Yield this rank's `batch_size` samples of each global batch. They need `seed`.
            "auto" reads torch.distributed or the launcher's variables.
        tail: For samples that the ranks cannot share evenly: "pad", "drop", or "exact" for evaluation.
        stream_shard: `(rank, world_size)` of the part that a stream reads, if not the process's own.
        trust_state: Go on from a checkpoint without checking it, from a stream's or sampler's own state.
        on_error: "raise", "skip" or "replace" a sample that fails.
        max_error_share: Stop once more than this share of samples has been skipped or replaced.
        cache, cache_bytes: Keep "encoded" or "decoded" images in memory, up to this size.
        scaled_decode: Decode a JPEG at 1/2, 1/4 or 1/8 of its size where it is about to shrink by more
            than that. Large photographs load faster, and their pixels differ a little.
        py_modules: Local modules to send to workers, beyond those that are found by themselves.
        hedge: Let a second worker load a slow batch while the first still does, even with your own code.
        fuse: False runs every transform as written.
        batch_transform: Applied to each finished batch, in the worker, on its device.
        device: Deliver batches on this device.
        worker_device: Where workers decode and transform: "cpu", "cuda", "cuda:N" or "auto".
    """


# Options become attributes of the loader, where libraries that rebuild a loader look for them. A user's
# subclass may use the same names for its own ends, so it gets only these and the ones that it passes with
# a value other than the default.
_ALWAYS_KEPT = ("address", "key_file", "fuse", "worker_device", "match_torch")


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """Feedline's keywords, as one loader has them at one moment."""

    address: str | None = None
    key_file: KeyFile = None
    seed: int | None = None
    fuse: bool = True
    match_torch: bool = False
    batch_transform: Callable[[Any], Any] | None = None
    device: Any = None
    worker_device: str = "cpu"
    rank: int | str | None = None
    world_size: int | str | None = None
    tail: str = "pad"
    on_error: str = "raise"
    max_error_share: float = DEFAULT_MAX_ERROR_SHARE
    cache: str | None = None
    cache_bytes: int | None = None
    scaled_decode: bool = False
    py_modules: Collection[Any] | None = ()
    hedge: bool = False
    trust_state: bool = False
    stream_shard: tuple[int, int] | None = None

    @classmethod
    def of(cls, loader: Any) -> LoaderOptions:
        """The loader's options, read afresh because a program may set its attributes at any time."""
        return cls(**{name: getattr(loader, name) for name in loader._kept_options})

    def keep_on(self, loader: Any) -> None:
        defaults, keeps_all = vars(LoaderOptions()), is_own_class(type(loader))
        loader._kept_options = [
            name
            for name in defaults
            if keeps_all or name in _ALWAYS_KEPT or getattr(self, name) != defaults[name]
        ]
        for name in loader._kept_options:
            setattr(loader, name, getattr(self, name))

    def checked(self, *, stream: bool, samplers: Iterable[Any]) -> LoaderOptions:
        """A normalised copy of the options. Raises for any that are invalid or that conflict."""
        if self.match_torch and self.seed is not None:
            raise ValueError(
                "match_torch=True takes its randomness from torch's generator, so it cannot have a seed: "
                "call torch.manual_seed, or pass generator"
            )
        self.service()  # A mistyped address fails here.
        if not (self.batch_transform is None or callable(self.batch_transform)):
            raise TypeError(f"batch_transform must be callable, not a {type(self.batch_transform).__name__}")
        seed = None if self.seed is None else integer("seed", self.seed)
        self._check_job_options(stream)
        self.check_scaled_decode()
        nested = [part for sampler in samplers for part in nested_samplers(sampler).values()]
        check_ranks(self.rank, self.world_size, self.tail, seed=seed, stream=stream, samplers=nested)
        return replace(
            self,
            seed=seed,
            stream_shard=checked_stream_shard(self.stream_shard, stream=stream),
            py_modules=tuple(self.py_modules or ()),
            cache_bytes=None if self.cache_bytes is None else int(self.cache_bytes),
        )

    def _check_job_options(self, stream: bool) -> None:
        _require_one_of("on_error", self.on_error, ("raise", "skip", "replace"))
        if stream and self.on_error != "raise":
            raise ValueError(
                f"on_error={self.on_error!r} needs a dataset with indices. A stream that has raised cannot "
                "go on, so catch its errors in its own __iter__"
            )
        if not _is_number(self.max_error_share) or not 0 <= self.max_error_share <= 1:
            raise ValueError(f"max_error_share must be a number from 0 to 1, not {self.max_error_share!r}")
        _require_one_of("cache", self.cache, (None, "encoded", "decoded"))
        if self.cache_bytes is not None:
            if self.cache is None:
                raise ValueError("cache_bytes is the size of a cache: add cache='encoded' or cache='decoded'")
            if not _is_number(self.cache_bytes) or not 0 <= self.cache_bytes < 2**62:
                raise ValueError(
                    f"cache_bytes must be a number of bytes, such as 8 * 2**30, not {self.cache_bytes!r}"
                )
        is_list = isinstance(self.py_modules, list | tuple | set | frozenset | None)
        if not is_list or not all(isinstance(each, _MODULE_FORMS) for each in self.py_modules or ()):
            raise TypeError(
                f"py_modules must be a list of modules, their names or paths, not {self.py_modules!r}"
            )

    def check_scaled_decode(self) -> None:
        check_scaled_decode(
            self.scaled_decode,
            fuse=self.fuse,
            match_torch=self.match_torch,
            worker_device=self.worker_device,
            cache=self.cache,
        )

    def service(self) -> Address | None:
        """The address of the shared service, if one is to be used."""
        text = self.address if self.address is not None else os.environ.get("FEEDLINE_ADDRESS") or None
        return None if text is None else Address.parse(text)

    @property
    def needs_pool(self) -> bool:
        """Whether the work goes to a pool even with `num_workers=0`."""
        return self.service() is not None or parse_device("worker_device", self.worker_device)[0] == CUDA


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _require_one_of(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
