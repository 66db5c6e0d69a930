"""A service on a Ray cluster, as seen from the process that launched it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from ...protocol.errors import ServiceError
from ...protocol.keys import Key, KeyFile, find_key
from ...system.device_names import memory_limit
from .actor import FeedlineDispatcher, FeedlinePool, State, free_address

try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "feedline.ray needs Ray: install Feedline with its `ray` extra", name=error.name
    ) from error

log = logging.getLogger("feedline")

_LARGEST_DEFAULT_POOL = 8
_DISPATCHER_START_S = 120.0
_ANSWER_S = 2.0  # The wait for an actor that may have no node yet.
_STOP_S = 10.0  # The wait for one that has served, and may only be on a busy machine.
_DRAIN_S = 60.0  # Longer than a pool's own limit.
_POLL_S = 0.1


def launch(
    workers: int,
    *,
    pool_size: int | None = None,
    cpus_per_worker: float = 1,
    gpus_per_pool: float = 0,
    gpu_memory: str | None = None,
    resources: Mapping[str, float] | None = None,
    port: int | None = None,
    key_file: KeyFile = None,
    timeout: float = 60,
) -> Service:
    """Start a dispatcher on this Ray node, and `workers` workers in pools wherever Ray has room.

    A pool has up to `pool_size` workers. It reserves `cpus_per_worker` for each, and `gpus_per_pool` and
    `resources` once. Pools that have not started after `timeout` seconds join when they can.
    Without `key_file` the service gets a new key, and without `port` a free port.
    """
    _check("workers", workers, Integral, 0)
    _check("cpus_per_worker", cpus_per_worker, Real, 0)
    _check("gpus_per_pool", gpus_per_pool, Real, 0, 1)
    _check("timeout", timeout, Real, 0)
    if pool_size is not None:
        _check("pool_size", pool_size, Integral, 1)
    if port is not None:
        _check("port", port, Integral, 1, 65535)
    flags = ["--device=cuda:0" if gpus_per_pool else "--device=cpu"]  # Ray shows a pool only its own GPU.
    if gpu_memory is not None:
        if not gpus_per_pool:
            raise ValueError("gpu_memory is for GPU pools: add gpus_per_pool=1")
        memory_limit(gpu_memory)
        flags.append(f"--gpu-memory={gpu_memory}")
    key = find_key(key_file) if key_file else Key.generate("feedline.ray.launch")

    _connect()
    reserved = dict(resources or {})
    size = pool_size or _default_pool_size(cpus_per_worker, {**reserved, "GPU": gpus_per_pool})
    # The actors end with this process, so its node is the one whose loss the address need not survive.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    try:
        asked = ray.remote(free_address).options(num_cpus=0, scheduling_strategy=here).remote(port)
        address = ray.get(asked, timeout=_DISPATCHER_START_S)
    except RayError as error:
        raise ServiceError(f"Ray could not run Feedline on this node: {error}") from error

    def start_pool(count: int) -> _Pool:
        kind = _actor(
            FeedlinePool,
            num_cpus=_ray_amount(count * cpus_per_worker),
            num_gpus=gpus_per_pool,
            resources=reserved,
            # Spreading makes a lost node cost the least, and keeps pools out of the caller's placement group.
            scheduling_strategy="SPREAD",
        )
        return _Pool(count, kind.remote(address, key, [f"--workers={count}", *flags]))

    with contextlib.ExitStack() as on_failure:
        dispatcher = _actor(FeedlineDispatcher, num_cpus=0, scheduling_strategy=here).remote(address, key)
        actors = _Actors(dispatcher, int(size), start_pool)
        service = on_failure.enter_context(Service(str(address), key, key_file, actors))
        if not _await_serving([dispatcher], "the dispatcher", _DISPATCHER_START_S)[0]:
            raise ServiceError(f"Ray has not started the dispatcher in {_DISPATCHER_START_S:.0f} s")
        service.scale(workers, timeout=timeout)
        on_failure.pop_all()
    return service


class Service:
    """A running service. A copy that is sent to a Ray task or actor still has `address` and `key_file`."""

    def __init__(self, address: str, key: Key, key_file: KeyFile = None, actors: _Actors | None = None):
        self.address = address
        self._key = key
        self._given_key_file = Path(key_file).expanduser().absolute() if key_file else None
        self._actors = actors
        self._pid = os.getpid()
        if actors is not None:
            # This also keeps the actors, which Ray ends when none refers to them.
            atexit.register(self.close)

    @property
    def key_file(self) -> Path:
        """A file on this machine that holds the service's key."""
        return self._given_key_file or _private_copy(self._key.secret)

    @property
    def workers(self) -> int:
        """The number of workers that was last asked for."""
        return self._own_actors().workers

    def scale(self, workers: int, *, timeout: float = 60) -> None:
        """Grow or shrink to `workers`, also in mid-epoch. Pools that leave finish their batches first."""
        _check("workers", workers, Integral, 0)
        _check("timeout", timeout, Real, 0)
        self._own_actors().scale(int(workers), timeout)

    def close(self) -> None:
        """Stop the service. In any process but the one that launched it, this does nothing."""
        if self._actors is not None and self._pid == os.getpid():
            atexit.unregister(self.close)
            self._actors.close()
            if self._given_key_file is None:
                _remove_copy(self.key_file.parent, self._pid)

    def _own_actors(self) -> _Actors:
        if self._actors is None or self._pid != os.getpid():
            raise RuntimeError("only the process that launched a service knows and changes its size")
        return self._actors

    def __enter__(self) -> Service:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Service, (self.address, self._key)

    def __repr__(self) -> str:
        return f"<Feedline service on Ray at {self.address}>"


@dataclass(eq=False)
class _Pool:
    workers: int
    actor: Any
    has_served: bool = False


class _Actors:
    """The dispatcher's and the pools' actors, which only the launching process holds."""

    def __init__(self, dispatcher: Any, pool_size: int, start_pool: Callable[[int], _Pool]) -> None:
        self._dispatcher = dispatcher
        self._pool_size = pool_size
        self._start_pool = start_pool
        self._pools: list[_Pool] = []
        self._job = ray.get_runtime_context().get_job_id()
        self._closed = False
        self._lock = threading.Lock()

    @property
    def workers(self) -> int:
        return sum(pool.workers for pool in self._pools)

    @property
    def _connected(self) -> bool:
        # After `ray.shutdown()` the actors are gone, and a call to one would start a new cluster.
        return bool(ray.is_initialized()) and ray.get_runtime_context().get_job_id() == self._job

    @property
    def _patience_s(self) -> float:
        return _STOP_S if all(pool.has_served for pool in self._pools) else _ANSWER_S

    def scale(self, workers: int, timeout_s: float) -> None:
        with self._lock:
            if self._closed or not self._connected:
                raise ServiceError("the service has been closed, or its Ray session shut down")
            self._shrink_to(workers)
            kept = len(self._pools)
            while missing := workers - self.workers:
                self._pools.append(self._start_pool(min(missing, self._pool_size)))
            added = self._pools[kept:]
        if not timeout_s:
            return
        try:
            serving = _await_serving([pool.actor for pool in added], "a pool", timeout_s)
        except ServiceError:
            with self._lock:
                self._pools = [pool for pool in self._pools if pool not in added]
                if self._connected:
                    _stop([pool.actor for pool in added], _ANSWER_S, drain=False)
            raise
        for pool, serves in zip(added, serving, strict=True):
            pool.has_served = serves
        if late := sum(pool.workers for pool in added if not pool.has_served):
            log.warning(
                "%d of %d workers have not started after %g s, and will join when Ray has room for them: "
                "see `ray status`, or try a smaller pool_size than %d",
                *(late, workers, timeout_s, self._pool_size),
            )

    def _shrink_to(self, workers: int) -> None:
        if self.workers <= workers:
            return
        states = _states([pool.actor for pool in self._pools], "a pool", self._patience_s, strict=False)
        serving = {pool: state.serving for pool, state in zip(self._pools, states, strict=True)}
        # Pools that are not serving leave first, and then the newest.
        staying = sorted(self._pools, key=lambda pool: not serving[pool])
        leaving = []
        while sum(pool.workers for pool in staying) > workers:
            leaving.append(staying.pop())
        self._pools = staying
        for pool in leaving:
            if not serving[pool]:
                ray.kill(pool.actor)
        _stop([pool.actor for pool in leaving if serving[pool]], _STOP_S, drain=True)

    def close(self) -> None:
        with self._lock:
            if not self._closed and self._connected:
                actors = [*(pool.actor for pool in self._pools), self._dispatcher]
                _stop(actors, self._patience_s, drain=False)
            self._closed, self._pools = True, []


def _check(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        what = "a whole number" if kind is Integral else "a number"
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {what} {bounds}, not {value!r}")


def _connect() -> None:
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
        except ConnectionError as error:
            raise ServiceError(
                "no Ray cluster was found, and Feedline starts none: "
                "call ray.init() first, or set RAY_ADDRESS"
            ) from error


def _default_pool_size(cpus_per_worker: float, needs: Mapping[str, float]) -> int:
    """The largest size that fills each suitable node with no CPU over, and needs at most half of any."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    suitable = [node for node in nodes if all(node.get(name, 0) >= need for name, need in needs.items())]
    rooms = [room for node in suitable if (room := int(node.get("CPU", 0) / (cpus_per_worker or 1)))]
    largest = min(_LARGEST_DEFAULT_POOL, min(rooms, default=0) // 2)
    return next((size for size in range(largest, 1, -1) if math.gcd(*rooms) % size == 0), 1)


def _ray_amount(amount: float) -> float:
    """Ray takes fractions only below one."""
    return amount if amount < 1 else math.ceil(round(amount, 4))


def _actor(kind: type, **options: Any) -> Any:
    return ray.remote(kind).options(max_restarts=-1, **options)


def _states(actors: Sequence[Any], what: str, patience_s: float, *, strict: bool) -> list[State]:
    """An actor that is not placed yet, or is restarting, is not serving."""
    asked = [actor.state.remote() for actor in actors]
    answered = set(ray.wait(asked, num_returns=len(asked), timeout=patience_s)[0])
    states = []
    for answer in asked:
        state = State()
        if answer in answered:
            try:
                state = ray.get(answer)
            except ray.exceptions.ActorUnavailableError:
                pass
            except RayError as error:
                state = State(failure=f"on Ray: {error}")
        if strict and state.failure:
            raise ServiceError(f"{what} could not start {state.failure}")
        states.append(state)
    return states


def _await_serving(actors: Sequence[Any], what: str, timeout_s: float) -> list[bool]:
    deadline = time.monotonic() + timeout_s
    while True:
        serving = [state.serving for state in _states(actors, what, _ANSWER_S, strict=True)] if actors else []
        if all(serving) or time.monotonic() > deadline:
            return serving
        time.sleep(_POLL_S)


def _stop(actors: Sequence[Any], patience_s: float, *, drain: bool) -> None:
    if not actors:
        return
    # An actor that does not answer is not waited for: it may have no node.
    asked = {actor.state.remote(): actor for actor in actors}
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=patience_s)
    if stops := [asked[answer].stop.remote(drain=drain) for answer in answered]:
        ray.wait(stops, num_returns=len(stops), timeout=_DRAIN_S if drain else _STOP_S)
    for actor in actors:
        ray.kill(actor)


@functools.cache
def _private_copy(secret: bytes) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="feedline-key-"))
    atexit.register(_remove_copy, folder, os.getpid())
    path = folder / "key"
    path.touch(mode=0o600)
    path.write_text(Key(secret, "").text() + "\n")
    return path


def _remove_copy(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
