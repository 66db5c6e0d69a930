"""The `feedline` command for a supervisor, which holds its standard input open: it stops when that closes."""

from __future__ import annotations

import os
import signal
import threading

from . import main as command


def _stop_when_orphaned() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def main() -> None:
    # The children of Ray's actors inherit a mask that blocks SIGINT and SIGTERM.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    command.main()
