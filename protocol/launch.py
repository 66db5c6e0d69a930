"""Starting one of Feedline's own modules in a fresh interpreter, and looking at it afterwards."""

from __future__ import annotations

import os
import sys

START_METHODS = ("fork", "spawn")


def module_command(module: str) -> list[str]:
    """The command that calls `module.main()`, to which arguments may be added."""
    # Not -m: the working folder must not shadow the standard library. The caller's own path comes
    # last, for a Feedline that only it can find.
    path = [entry for entry in sys.path if entry and isinstance(entry, str)]
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"sys.path += [entry for entry in {path!a} if entry not in sys.path]; "
        f"import {module}; {module}.main()"
    )
    return [sys.executable, "-c", code]


def start_method() -> str:
    method = os.environ.get("FEEDLINE_START_METHOD") or ("fork" if sys.platform == "linux" else "spawn")
    if method not in START_METHODS:
        raise ValueError(f"FEEDLINE_START_METHOD must be 'fork' or 'spawn', not {method!r}")
    return method


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def is_stopped(pid: int) -> bool:
    """By a signal, that is. A process that a debugger holds is not."""
    import psutil  # Not at start-up, which it would slow.

    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except (psutil.Error, OSError):
        return False
