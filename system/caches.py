"""Finds a cache's memory by its name, so that all of one user's processes on a machine share one copy.

The memory is anonymous, and goes when its last holder does, however that ends. Each holder leaves a
link to its own descriptor, under /proc, through which others open it.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator

from . import shared_memory

_LOCK_PATIENCE_S = 1.0


class CacheHandle:
    """An open descriptor of a cache, which keeps the cache alive until the handle is collected."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor
        self._link = os.path.join(_folder(), f"{name}.{secrets.token_hex(8)}")
        weakref.finalize(self, _release, descriptor, self._link, os.getpid())
        self.advertise()

    def advertise(self) -> None:
        """Leave the link by which others find the cache. Call it now and then, as /tmp gets cleaned."""
        if not os.path.lexists(self._link):
            _folder()
            os.symlink(f"/proc/{os.getpid()}/fd/{self.descriptor}", self._link)


class CacheKeeper:
    """Holds a loader's latest cache from one epoch's workers to the next."""

    def __init__(self) -> None:
        self._handle: CacheHandle | None = None

    def keep(self, name: str) -> None:
        with contextlib.suppress(OSError):  # The next epoch would only be slower.
            if self._handle is not None and self._handle.name == name:
                self._handle.advertise()
            elif name:
                self._handle = _find(name)

    def close(self) -> None:
        self._handle = None


def find_or_create(name: str, size: Callable[[], int], *, on_disk: bool = False) -> CacheHandle:
    """With `on_disk`, a new cache is a deleted file in the temporary folder, and not memory."""
    folder = os.open(_folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        with locked(folder):  # Without the lock, the worst is a second copy.
            if found := _find(name):
                return found
            descriptor = _deleted_file(name) if on_disk else shared_memory.create(f"cache-{name}")
            os.ftruncate(descriptor, size())  # Pages are taken only as they are written.
            return CacheHandle(name, descriptor)
    finally:
        os.close(folder)


def _deleted_file(name: str) -> int:
    descriptor, path = tempfile.mkstemp(prefix=f"feedline-cache-{name} ")
    os.unlink(path)
    return descriptor


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[bool]:
    """Hold a file lock. It yields False if the wait runs out, as the lock's holder may be frozen."""
    import fcntl  # Windows has none, and loads in process.

    deadline = time.monotonic() + _LOCK_PATIENCE_S
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                yield False
                return
            time.sleep(0.0005)
    try:
        yield True
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _find(name: str) -> CacheHandle | None:
    """Open the cache of this name if a process holds it, and remove the links of holders that were killed."""
    found = None
    for entry in list(os.scandir(_folder())):
        held = entry.name.partition(".")[0]
        with contextlib.suppress(FileNotFoundError):  # Its holder let go just now.
            path = os.readlink(entry.path)
            if not _leads_to(path, held):
                os.unlink(entry.path)
            elif held == name and found is None:
                found = _open(path, name)
    return found


def _open(path: str, name: str) -> CacheHandle | None:
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    # The holder may have reused that number since it was looked at.
    if _leads_to(f"/proc/self/fd/{descriptor}", name) and os.fstat(descriptor).st_uid == os.geteuid():
        return CacheHandle(name, descriptor)
    os.close(descriptor)
    return None


def _leads_to(path: str, name: str) -> bool:
    try:
        return (
            os.path.basename(os.readlink(path)).removeprefix("memfd:").startswith(f"feedline-cache-{name} ")
        )
    except OSError:
        return False


def _folder() -> str:
    # Not TMPDIR, which schedulers set for each job. Process ids mean nothing in another container.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = os.path.join(parent, f"feedline-caches-{os.geteuid()}-{os.stat('/proc/self/ns/pid').st_ino}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"the cache needs {folder} to be a folder of this user's alone: remove it")
    return folder


def _release(descriptor: int, link: str, pid: int) -> None:
    if pid == os.getpid():  # A forked child leaves its parent's link alone.
        with contextlib.suppress(OSError):
            os.unlink(link)
    os.close(descriptor)
