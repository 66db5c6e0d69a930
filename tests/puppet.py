"""An object in a process of its own, which a test can put on another machine, freeze or kill."""

import functools
import socket
import sys
import traceback
from multiprocessing.connection import Connection

_ANSWER_S = 150  # Only keeps a failure from hanging.


class Puppet:
    """`Puppet(cluster, Kind, *arguments).method(...)` calls `Kind(*arguments).method(...)` over there."""

    def __init__(self, cluster, kind, *arguments, under=(), **options):
        ours, theirs = socket.socketpair()
        code = f"import sys; sys.path[:] = {sys.path!r}; import puppet; puppet.obey({theirs.fileno()})"
        with theirs:
            self.process = cluster.start(
                [*under, sys.executable, "-c", code], pass_fds=[theirs.fileno()], **options
            )
        self._connection = Connection(ours.detach())
        self._connection.send((kind, arguments))

    def begin(self, method, *arguments, **keywords):
        """Start a call, whose answer `result` waits for."""
        self._connection.send((method, arguments, keywords))

    def result(self):
        try:
            assert self._connection.poll(_ANSWER_S), f"no answer:\n{self.process.log.read_text()}"
            value, error, trace = self._connection.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"the process died:\n{self.process.log.read_text()}") from None
        if error is not None:
            raise error from RuntimeError(f"{trace}\n{self.process.log.read_text()}")
        return value

    def _call(self, method, /, *arguments, **keywords):
        self.begin(method, *arguments, **keywords)
        return self.result()

    def __getattr__(self, method):
        return functools.partial(self._call, method)


def obey(descriptor):
    connection = Connection(descriptor)
    kind, arguments = connection.recv()
    target = kind(*arguments)
    while True:
        try:
            method, arguments, keywords = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(target, method)(*arguments, **keywords), None, None))
        except Exception as error:
            connection.send((None, error, traceback.format_exc()))
