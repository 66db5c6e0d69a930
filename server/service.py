"""Runs a dispatcher, a pool or both in this process, until it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import shutil
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from typing import Any

from ..protocol.addresses import WILDCARD_HOSTS, Address, make_socket_folder
from ..protocol.errors import UnreachableError
from ..protocol.keys import Key
from ..protocol.messages import GpuShare
from .dispatcher import Dispatcher
from .pool import Pool
from .uplink import stay_registered

log = logging.getLogger("feedline.server")

Body = Callable[[ExitStack], Awaitable[None]]


def serve(
    bind: Address, key: Key, *, workers: int, pool_port: int, advertise: str | None, gpu: GpuShare | None
) -> None:
    async def body(stack: ExitStack) -> None:
        dispatcher = stack.enter_context(closing(Dispatcher(str(bind), key)))
        if workers:
            endpoint = str(Address(bind.host, pool_port))
            pool = _open_pool(
                stack, workers=workers, key=key, endpoint=endpoint, advertise=advertise or "", gpu=gpu
            )
            pool.register(dispatcher.connect_own_pool(pool.on_dispatcher_message))
        address = Address(bind.host, dispatcher.listener.port)
        log.info("serving at %s with %d workers; the key is in %s", address, workers, key.origin)
        await asyncio.Event().wait()

    run(body)


def work(
    dispatcher: Address,
    key: Key,
    *,
    workers: int,
    bind: Address | None,
    advertise: str | None,
    gpu: GpuShare | None,
) -> None:
    bind = bind or Address(_own_host_towards(dispatcher), 0)
    host = advertise or (_own_host_towards(dispatcher) if bind.host in WILDCARD_HOSTS else bind.host)

    async def body(stack: ExitStack) -> None:
        pool = _open_pool(stack, workers=workers, key=key, endpoint=str(bind), advertise=host, gpu=gpu)
        await stay_registered(pool, str(dispatcher), key)

    run(body)


def _open_pool(
    stack: ExitStack, *, workers: int, key: Key, endpoint: str, advertise: str, gpu: GpuShare | None
) -> Pool:
    folder = make_socket_folder()
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    pool = Pool(workers=workers, key=key, folder=folder, endpoint=endpoint, advertise=advertise, gpu=gpu)
    return stack.enter_context(closing(pool))


def _own_host_towards(dispatcher: Address) -> str:
    """This machine's address on the route to the dispatcher, which trainers can most likely reach."""
    ipv6 = dispatcher.host.startswith("[")
    with socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((dispatcher.host.strip("[]"), dispatcher.port))  # Sends nothing.
        except OSError as error:
            raise UnreachableError(f"no Feedline server at {dispatcher}: {error.strerror}") from error
        host: str = probe.getsockname()[0]
    return f"[{host}]" if ipv6 else host


def run(body: Body) -> None:
    """Run `body` until it returns or a signal asks to stop, then undo what it put on the stack."""
    _allow_many_descriptors()

    async def main() -> None:
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task is not None
        faults: list[BaseException] = []

        def on_fault(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            # A half-handled event could strand a trainer for ever, whereas it recovers from an exit.
            faults.append(context.get("exception") or RuntimeError(context["message"]))
            task.cancel()

        loop.set_exception_handler(on_fault)
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:  # As under nohup.
                loop.add_signal_handler(stop, task.cancel)
        with ExitStack() as stack, contextlib.suppress(asyncio.CancelledError):
            await body(stack)
        if faults:
            raise faults[0]

    try:
        import uvloop
    except ImportError:
        asyncio.run(main())
    else:
        uvloop.run(main())


def _allow_many_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
