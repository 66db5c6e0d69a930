"""The program of every process that a pool starts. The pool's commands make it an importer, a
template, a worker or a GPU stage. Its one argument is the descriptor of the socket that they come from.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from ..job.threads import ONE_THREAD
from ..protocol import messages as m
from ..protocol.channel import Channel
from .side_effects import ReadWatch, unforkable_things

if TYPE_CHECKING:
    from ..job.devices.pool_stage import PoolStage

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main() -> None:
    os.environ.update(ONE_THREAD)
    _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What users print survives a kill.
    _die_with_parent(os.getppid())
    os.set_inheritable(int(sys.argv[1]), False)
    _Host(int(sys.argv[1])).serve()


class _Host:
    def __init__(self, descriptor: int) -> None:
        with _importing():
            from ..job.runner import Runner  # Not before now: NumPy sizes its thread pools on import.

        self._channel = Channel(socket.socket(fileno=descriptor))
        self._runner = Runner()
        self._stage: PoolStage | None = None
        # The pool learns of this process's death from the socket, so no child may keep it open.
        os.register_at_fork(after_in_child=lambda: self._channel.socket.close())

    def serve(self) -> NoReturn:
        code = 1
        try:
            while True:
                # A GPU stage takes all the work that is waiting, so that the GPU always has some queued.
                while self._stage and self._stage.is_busy and not _is_readable(self._channel):
                    self._stage.answer_oldest()
                for message, descriptor in self._channel.receive() or ():
                    self._obey(message, descriptor)
        except ConnectionError:
            code = 0
        except SystemExit as exit_request:
            code = exit_request.code if isinstance(exit_request.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(code)

    def _obey(self, message: m.Message, descriptor: int | None) -> None:
        match message, descriptor:
            case m.Work(), int(slot):
                self._channel.send(self._runner.work(message, slot, self._channel.send))
            case m.Forget(), None:
                self._runner.forget(message.slot)
            case m.Begin(), int(hints):
                self._runner.begin(message, socket.socket(fileno=os.dup(hints)))
                self._channel.send(m.Begun())
            case m.Begin(is_stage=True, gpu=m.GpuShare() as share), None:
                from ..job.devices.pool_stage import PoolStage

                self._runner.begin(message)
                self._stage = PoolStage(self._runner, share, self._channel.send)
                self._channel.send(m.Begun())
            case m.Source(), int(slot) if self._stage:
                self._stage.map_source(message.slot, slot)
            case m.Finish(), int(slot) if self._stage:
                self._stage.start(message, slot)
            case m.Preload(), int(job):
                with _importing():
                    self._runner.preload(job)
                self._channel.send(m.Loaded(forkable=threading.active_count() == 1, repeatable=True))
            case m.Load(), int(job):
                self._channel.send(self._load(job))
            case m.Fork(), int(connected):
                self._fork(connected)
            case m.Reap(), None:
                _, status = os.waitpid(message.pid, 0)
                self._channel.send(m.Exited(message.pid, os.waitstatus_to_exitcode(status)))
            case _:
                sys.exit(0)
        if descriptor is not None:
            os.close(descriptor)

    def _load(self, job: int) -> m.Loaded:
        before = unforkable_things()
        with ReadWatch() as watch:
            loaded = self._runner.load(job)
        _return_freed_memory()
        return m.Loaded(forkable=loaded and unforkable_things() <= before, repeatable=not watch.saw_reads)

    def _fork(self, connected: int) -> None:
        gc.freeze()  # A collection in the child would write to, and so copy, every page of objects.
        parent = os.getpid()
        if os.fork() == 0:
            os.setpgid(0, 0)
            _die_with_parent(parent)
            self._channel = Channel(socket.socket(fileno=connected))
            with contextlib.suppress(ConnectionError):
                self._channel.send(m.Started(os.getpid()))
            self.serve()


def _is_readable(channel: Channel) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(0))


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """What imports make is kept for good, and looking through it for garbage takes a tenth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _die_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each sample would fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def _return_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
