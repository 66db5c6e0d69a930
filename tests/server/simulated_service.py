"""The real scheduler, session state, pool links and iterator, between stand-ins for sockets and pools."""

import itertools
from collections import deque

from simulated_network import connect

from feedline.client.transport.links import Link, RelayLink
from feedline.client.transport.run import Run
from feedline.client.transport.session_state import SessionState
from feedline.protocol import messages as m
from feedline.server.dispatcher.scheduler import Scheduler


class Dispatcher:
    def __init__(self, clock):
        self.clock = clock
        self.scheduler = Scheduler()
        self.ends = []  # Each is its own peer's name.
        self.down_until = 0.0

    def dial(self, on_message, on_lost):
        end = connect(self.clock, (on_message, on_lost), (self._hear, lambda end: self._hear(end, None)))
        self.ends.append(end.other)
        if self.clock.now < self.down_until:
            end.other.close()
        return end

    def restart(self, down_s):
        self.scheduler, self.down_until = Scheduler(), self.clock.now + down_s
        for end in self.ends:
            end.cut()
            end.open = False
        self.ends.clear()

    def _hear(self, end, message):
        if isinstance(message, m.Relay):
            if receiver := self.scheduler.route(end, message, 0):
                receiver.send(message)
            return
        for receiver, sent in self.scheduler.handle(end, message):
            receiver.send(sent)
        self.scheduler.check()


class DirectLink(Link):
    transport = "simulated"

    def __init__(self, session, pool):
        super().__init__(pool.info, session.clock)
        self.session, self.inbox, self.remote = session, deque(), not pool.local
        self.far_pool = pool
        far = (lambda end, message: pool.hear_trainer(end, end.send, message), pool.detach)
        self.end = connect(session.clock, (self._hear, lambda end: self._hear(end, m.Goodbye())), far)
        if pool.firewalled or not pool.alive:
            self.end.other.open = False
        else:
            pool.ends.append(self.end.other)

    def _hear(self, _, message):
        self.inbox.append((message, None))
        self.session.state.pools.read(self)
        self.session.after_event()

    def send(self, message):
        self.end.send(message)

    def last_alive_at(self):
        """A real link knows it from the pool's pulses, or from the closing of a Unix socket."""
        return min(self.far_pool.died_at, self.session.clock.now)

    def send_job(self, snapshot):
        raise AssertionError("no simulated pool asks for it")

    def receive(self):
        while self.inbox:
            yield self.inbox.popleft()

    def close(self):
        self.end.close()


class WouldBlock(BaseException):
    """Leaves `next()` as Ctrl-C would, so that the rest of the world can move."""


class ImpatientRun(Run):
    def wait(self, timeout_s, number):
        self.awaited = number
        self._changes = type(self._changes)()
        raise WouldBlock

    def deliver(self, number, arrival):
        delivered = vars(self).setdefault("delivered", set())
        assert number not in delivered, "a task was answered twice"
        delivered.add(number)
        super().deliver(number, arrival)


class Session:
    """Stands in for the real one's thread and sockets, and is its own dialler."""

    usable = owned_here = True
    closed = always_relays = False
    failure = None

    def __init__(self, world, worker_device):
        self.world, self.clock, self.worker_device = world, world.clock, worker_device
        self.id = f"trainer{len(world.sessions)}"
        self.state = SessionState(self.id, worker_device, self, self.clock)
        self.runs, self.blocked, self.wake = [], False, lambda: None
        self._relays = itertools.count()
        self._dial()
        self._tick()

    def close_run(self, run):
        self.post(m.Close(run.spec.run))

    def wait_until_connected(self):
        pass

    def _tell(self, message, frames):
        self.uplink.send(message)

    def post(self, command):
        if isinstance(command, Run):
            self.runs.append(command)
        self.state.on_command(command)
        self.state.flush()

    def after_event(self):
        self.state.flush()
        if self.blocked and not self.runs[-1]._changes.empty():
            self.blocked = False
            self.clock.after(0, self.wake)

    def _dial(self):
        if not self.closed:
            self.uplink = self.world.dispatcher.dial(self._hear, self._lose)
            self.state.connect(self._tell)

    def _hear(self, end, message):
        assert not isinstance(message, m.Refused) or self.world.faults, message
        if isinstance(message, m.Refused):
            end._lose()
        else:
            self.state.on_dispatcher_message(message)
            self.after_event()

    def _lose(self, _):
        self.state.disconnect("the dispatcher was lost")
        self.after_event()
        self.clock.after(0.5, self._dial)

    def _tick(self):
        if not self.closed:
            if self.blocked:
                self.runs[-1].waited_s += 1
            self.state.tick()
            self.after_event()
            self.clock.after(1, self._tick)

    def open(self, pool, *, relayed):
        if relayed:
            self.world.seen.add("relay")
            return RelayLink(pool, self.id, next(self._relays), self.uplink.send, None, self.clock)
        return DirectLink(self, self.world.pools[pool.id])

    def close(self, link=None):
        if link is not None:
            link.close()
        elif not self.closed:
            self.closed = True
            self.state.end(RuntimeError("the loader was closed"))
            self.uplink.close()
