"""This process and its descendants: what they use, how to cut them off the network, and how to end them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
from collections.abc import Callable

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """A daemon whose parent has left then still counts as a descendant."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _tree_total(measure: Callable[[psutil.Process], float]) -> float:
    total, this = 0.0, psutil.Process()
    for process in [this, *this.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def tree_cpu_s() -> float:
    """User and system time, with that of the children that each process has waited for."""
    return _tree_total(lambda process: sum(process.cpu_times()[:4]))


def tree_pss_mb() -> float:
    return _tree_total(lambda process: process.memory_full_info().pss) / 1e6


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


@functools.cache
def offline_prefix() -> list[str]:
    """Put before a command, this runs it with no network but a loopback of its own. Empty if it cannot."""
    ip = shutil.which("ip", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if not ip or not shutil.which("unshare"):
        return []
    as_user = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", "--net", *as_user, "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    return [] if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix
