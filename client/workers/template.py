"""The template of a private pool: a fork of the trainer, taken at `iter()`, that workers are forked from.

It never runs the job, so a worker that replaces a lost one starts from the same state as the first did.
It belongs to the trainer, which lends it to the pool. So it also outlives a pool that is killed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import secrets
import select
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from ...job import frameworks, registry
from ...job.spec import BatchRequest, Job, encode_request
from ...job.worker.command_loop import CommandLoop, prepare_for_work
from ...job.worker.runner import Runner
from ...protocol import messages as m
from ...protocol.channel import Channel
from ...protocol.codec import Codec
from ...protocol.worker_status import GRACE_S
from ...serialise.inherited_code import reduce_inherited
from ...serialise.pack import PackedJob
from ...system.descriptors import require_spare
from ...system.forking import Child, Identity, reopen_read_only_files, start_fork
from ...system.registry import quirks
from ..transport.killers import lineage_of

_PARENT_POLL_MS = 1000
_SPARE_DESCRIPTORS = 12

_templates: weakref.WeakSet[Template] = weakref.WeakSet()


class Template:
    """The trainer's handle on a template process, which a run uses in place of a `PackedJob`."""

    frameworks: tuple[str, ...] = ()

    def __init__(self, job: Job, written: Any, workers: int, replaces: Template | None = None) -> None:
        """`written` is the dataset as the user made it, which `job` may hold in a fused form."""
        # A replacement needs a new digest for pools, but keeps the lineage, as the same samples kill it.
        lineage = lineage_of(replaces.digest) if replaces else secrets.token_hex(16)
        self.digest: str = f"{lineage}-{secrets.token_hex(8)}"
        self.codec = Codec(reduce_code=reduce_inherited)
        self._trainer = os.getpid()
        for name in ("numpy", job.framework):
            frameworks.get(name)  # Imported once, and not in each worker.
        registry.compiler()
        # The fork has this process's descriptors and limit, and takes two more for each worker.
        require_spare(2 * workers + _SPARE_DESCRIPTORS, "the trainer")
        identities = [Identity() for _ in range(workers)]
        ours, theirs = socket.socketpair()
        self._control = Channel(ours)
        weakref.finalize(self, self._control.close).atexit = False
        with theirs:
            runner = Runner.inheriting(job, written, self.codec)
            serve = functools.partial(_serve, runner, theirs, self._trainer, identities)
            child = start_fork(serve, copy.copy(identities[0]), handles_signals=False)
        self._reaper = threading.Thread(target=_reap, args=(child,), name="feedline-template", daemon=True)
        self._reaper.start()
        self._has_refused = False
        _templates.add(self)

    @property
    def alive(self) -> bool:
        return self._reaper.is_alive() and not self._has_refused

    def is_current(self) -> bool:
        """Forks share memory with the trainer, so they hold no copy of it that could fall behind."""
        return True

    def encode_request(self, request: BatchRequest) -> bytes:
        return encode_request(self.codec, request, frameworks.batch_reducers())

    def lend_to(self, pool: m.PoolInfo) -> bool:
        """Connect the template to a pool on this machine. Returns False if the template has died."""
        offer = m.TemplateOffer(self.digest)
        pools_end, templates_end = socket.socketpair()
        with pools_end, templates_end, socket.socket(socket.AF_UNIX) as to_pool:
            try:
                self._control.send(offer, templates_end.fileno())
            except ConnectionError:
                self._has_refused = True
                return False
            # Not over the trainer's link to the pool, which may be TCP and so unable to carry a descriptor.
            to_pool.connect(pool.local_path)
            Channel(to_pool).send(offer, pools_end.fileno())
        return True

    def close(self) -> None:
        """Tell the template to exit once its workers have. This does nothing in a fork of the trainer."""
        if os.getpid() == self._trainer:
            with contextlib.suppress(OSError):
                self._control.socket.shutdown(socket.SHUT_RDWR)


JobSource = PackedJob | Template  # What a run's workers get the job from.


def end_all_templates() -> None:
    """Close every template and wait for it, so that none outlives the trainer."""
    deadline = time.monotonic() + GRACE_S
    templates = list(_templates)
    for template in templates:
        template.close()
    for template in templates:
        template._reaper.join(max(deadline - time.monotonic(), 0))


def _reap(child: Child) -> None:
    child.wait()
    child.close()


def _serve(runner: Runner, connected: socket.socket, trainer: int, identities: Sequence[Identity]) -> None:
    """The template's whole life: it serves one pool after another, until the trainer is done with it."""
    os.environ.update(quirks.ONE_THREAD)
    prepare_for_work()
    if runner.reads_by_index:
        reopen_read_only_files()
    control = Channel(connected)
    with contextlib.suppress(ConnectionError):
        while _wait_for(control, control, trainer):
            for _, descriptor in control.receive() or ():
                assert descriptor is not None
                loop = CommandLoop(runner, descriptor, identities)
                with contextlib.suppress(ConnectionError):
                    loop.channel.send(m.Started(os.getpid()))
                while _wait_for(loop.channel, control, trainer) and loop.take_commands():
                    pass
                loop.end_children()
                loop.channel.close()


def _wait_for(channel: Channel, control: Channel, trainer: int) -> bool:
    """Wait until `channel` can be read. Returns False instead if the trainer has hung up or is gone."""
    poller = select.poll()
    poller.register(control, select.POLLHUP)
    poller.register(channel, select.POLLIN)
    # A process that the trainer forked outside Python may hold the socket open after the trainer's death.
    while os.getppid() == trainer:
        events = dict(poller.poll(_PARENT_POLL_MS))
        if events.get(control.fileno(), 0) & select.POLLHUP:
            break
        if events:
            return True
    return False
