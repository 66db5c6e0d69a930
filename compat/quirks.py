"""Small facts about other libraries, which every folder may need: private names, tables and short patches.

`import feedline` loads this and puts it in `system/registry.py`. So it must stay cheap to import: it imports
no other library, and nothing of Feedline's but the warning.
"""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from .warning import warn

SAMPLER_HOMES: tuple[str, ...] = ("torch.utils.data.sampler", "torch.utils.data.distributed")
# Where a sampler keeps the one that it wraps. The last is Gluon's.
INNER_SAMPLER_NAMES: tuple[str, ...] = ("batch_sampler", "sampler", "_sampler")
# torch's names, others' names, and Accelerate's.
SHARDING_NAMES = [("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes")]

# Matched by class name, as requests, urllib3, httpx, aiohttp and botocore each have classes of their own.
TRANSIENT_ENDINGS: tuple[str, ...] = (
    *("ConnectionError", "Timeout", "TimeoutError", "TimeoutException", "NetworkError", "ProtocolError"),
    *("IncompleteRead", "IncompleteReadError", "ClientPayloadError", "HTTPClientError", "gaierror"),
    *("InterruptedError", "BlockingIOError", "SSLEOFError"),
)
MACHINE_FAULT_ENDINGS: tuple[str, ...] = ("MemoryError", "ImportError")
OUT_OF_MEMORY = "OutOfMemoryError"  # CuPy's error class and torch's have nothing else in common.
NUMPY_RANDOM_HOME = "numpy.random.mtrand"

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"
) | {"MXNET_ENGINE_TYPE": "NaiveEngine"}  # The threaded engine can deadlock in a fork.

_TENSOR_DATASET = "torch.utils.data.dataset", "TensorDataset"
_OMP_PAUSE_SOFT = 1
_TRIAL_MODULE = "feedline_trial_import"


def global_random_state() -> Any:
    """The RandomState behind the functions of `np.random`, which NumPy 2 imports only on demand."""
    return sys.modules["numpy"].random.mtrand._rand


def global_random_words() -> bytes | None:
    """The 624 words of `np.random` and its place in them. `get_state` takes 50 times as long to copy them."""
    import ctypes

    bits = bit_generator_of(global_random_state())
    is_usual = type(bits) is sys.modules["numpy"].random.MT19937
    return ctypes.string_at(bits.ctypes.state_address, 4 * (624 + 1)) if is_usual else None


def bit_generator_of(generator: Any) -> Any:
    """That of a RandomState or a Generator. A bit generator is its own."""
    return getattr(generator, "_bit_generator", generator)


def seed_sequence_of(bits: Any) -> Any:
    """None if the bit generator was seeded in the legacy way. `seed_seq` is public only from NumPy 1.25."""
    return bits._seed_seq


def forget_seed_sequence(bits: Any) -> None:
    bits._legacy_seeding(0)  # This changes its state too.


def is_plain_tensor_dataset(dataset: Any) -> bool:
    kind = type(dataset)
    if (kind.__module__, kind.__name__) != _TENSOR_DATASET or vars(dataset).keys() != {"tensors"}:
        return False
    return all(type(tensor).__module__ == "torch" for tensor in dataset.tensors)


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether any of the steps that a Hugging Face stream is made of has one."""
    return _shuffles(stream._ex_iterable)


def _shuffles(step: Any) -> bool:
    fields = vars(step)
    inner = [fields["ex_iterable"]] if "ex_iterable" in fields else fields.get("ex_iterables", ())
    return "buffer_size" in fields or any(map(_shuffles, inner))


def fill_ndarray(ndarray: Any, values: Any) -> None:
    """Copy a NumPy array into MXNet's. Assignment ends in the same call, after handling indices."""
    ndarray._sync_copyfrom(values)


def path_in(filesystem: Any, url: str) -> str:
    """The path by which an fsspec file system knows `url`. `fsspec.core.strip_protocol` guesses the class."""
    return filesystem._strip_protocol(url)  # type: ignore[no-any-return]


def reply_in(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The status and headers of a failed HTTP request, from wherever its library keeps them."""
    for each in (error, error.__cause__ or error):
        fields = vars(each)
        response = fields.get("response")
        if isinstance(response, dict):  # botocore's.
            metadata = response.get("ResponseMetadata", {})
            status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
        elif response is not None:  # A response of requests, httpx or Azure.
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
        else:  # Ours, aiohttp's, urllib's or gcsfs's.
            status, headers = fields.get("status", fields.get("code")), fields.get("headers")
        if isinstance(status, int) and 300 <= status < 600:
            return status, headers or {}
    return None, {}


def limit_loaded_libraries() -> None:
    """Limit the libraries that ignore `ONE_THREAD`, or that had read its variables before the fork."""
    for runtime in _openmp_runtimes():
        runtime.omp_set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


@contextmanager
def threads_stopped() -> Iterator[None]:
    """Fork in here. A fork would wait for ever for OpenMP's and OpenCV's threads, which restart on demand."""
    # MXNet's fork handler waits for its engine with the GIL held, which an operator written in Python needs.
    if arrays := getattr(sys.modules.get("mxnet"), "nd", None):
        arrays.waitall()
    for runtime in _openmp_runtimes():
        if pause := getattr(runtime, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)
    cv2: Any = sys.modules.get("cv2")
    threads = cv2.getNumThreads() if hasattr(cv2, "getNumThreads") else 1
    if threads > 1:
        cv2.setNumThreads(1)
    try:
        yield
    finally:
        if threads > 1:
            cv2.setNumThreads(threads)


def _openmp_runtimes() -> list[Any]:
    """The copies of GNU OpenMP that are loaded. Wheels such as scikit-learn's each bring their own."""
    with suppress(OSError, StopIteration), open("/proc/self/status", "rb") as status:
        return _search_for_openmp(next(line for line in status if line.startswith(b"VmLib")))
    return _search_for_openmp.__wrapped__(b"")


@functools.lru_cache(maxsize=1)
def _search_for_openmp(size_of_libraries: bytes) -> list[Any]:
    """A search takes milliseconds, so it is repeated only once another library is loaded."""
    import ctypes

    runtimes = []
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for path in {line[line.find(b"/") : -1] for line in maps if b"/libgomp" in line}:
            with suppress(OSError):
                runtimes.append(ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD))
    return [runtime for runtime in runtimes if hasattr(runtime, "omp_set_num_threads")]


@contextmanager
def torch_on_this_thread() -> Iterator[None]:
    """Keep torch on the calling thread. On a busy machine, waking its threads costs ten times a small job.

    OpenMP's own setting is for the calling thread alone, while `torch.set_num_threads` leaves MKL changed.
    """
    import ctypes

    torch, limit = sys.modules.get("torch"), None
    threads = torch.get_num_threads() if torch else 1
    if torch and threads > 1:
        limit = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)
    if limit:
        limit(1)
    try:
        yield
    finally:
        if limit:
            limit(threads)


@contextmanager
def imports_through(wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """Give each import to `wrapper`, as a function to call. Nothing public marks where an import ends."""
    importer: Any = sys.modules["_frozen_importlib"]
    original: Any = getattr(importer, "_find_and_load", None)

    def find_and_load(name: str, *arguments: Any) -> Any:
        return sys if name == _TRIAL_MODULE else wrapper(functools.partial(original, name, *arguments))

    importer._find_and_load = original and find_and_load
    try:
        try:
            __import__(_TRIAL_MODULE)
        except ImportError:
            warn("Feedline cannot watch imports in this release of Python, so it may load a job each epoch")
        yield
    finally:
        importer._find_and_load = original


def leave_blocks_to_their_owner() -> None:
    """Switch off a worker's resource tracker, which would unlink every block that it opened by name."""
    module = sys.modules.get("multiprocessing.shared_memory")
    if hasattr(module, "resource_tracker"):
        idle = types.SimpleNamespace(register=lambda name, kind: None, unregister=lambda name, kind: None)
        vars(module)["resource_tracker"] = idle
    elif module:
        warn("in this release of Python, a worker that opens a SharedMemory by name may unlink it as it ends")


def forget_slot_names(reduced: Any) -> None:
    """Take pickle's own cache out of the tuple to which cloudpickle has reduced a class."""
    match reduced:
        case (_, _, (dict(members), _), *_):
            members.pop("__slotnames__", None)
        case (_, _, _, *_):
            warn("Feedline does not know this release of cloudpickle, so it may send a job each epoch")


def with_globals(reduced: Any, namespace: object) -> Any:
    """The tuple to which cloudpickle has reduced a function, with `namespace` for its copy of the globals."""
    match reduced:
        case (
            make,
            (types.CodeType() as code, dict(), *arguments),
            (own, {"__globals__": _} as slots),
            *rest,
        ):
            return make, (code, namespace, *arguments), (own, {**slots, "__globals__": {}}), *rest
    warn("Feedline does not know this release of cloudpickle, so closures get copies of their globals")
    return reduced
