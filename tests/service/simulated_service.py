"""The real scheduler, conversation, pool set and iterator, between stand-ins for sockets and pools."""

import contextlib
import itertools
from collections import deque
from dataclasses import replace

from simulated_network import connect

from feedline.client.conversation import Conversation
from feedline.client.links import Link, RelayLink
from feedline.client.run import Run
from feedline.job.spec import Order
from feedline.protocol import messages as m
from feedline.protocol import wire
from feedline.protocol.codec import Codec
from feedline.server.scheduler import Scheduler

CODEC = Codec()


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


class Pool:
    """Keeps to the protocol as a real one does. A batch is its indices, or a lane task's number."""

    def __init__(self, world, name, workers, *, firewalled=False, lacking=False, local=False):
        self.world, self.clock = world, world.clock
        self.info = m.PoolInfo(name, name, workers, "", b"", "", 0)
        self.firewalled, self.lacking, self.local = firewalled, lacking, local
        self.alive, self.draining, self.leasing_ended = True, False, False
        self.ends = []
        self.sessions = {}  # To the link's name, and what sends on it.
        self.specs, self.queue, self.running, self.cancelled, self.hung = {}, [], {}, set(), set()
        self.dead_lanes = set()
        self._join()

    def _join(self):
        if self.alive:
            self.uplink = self.world.dispatcher.dial(self._on_dispatcher, self._on_dispatcher_lost)
            self.ends.append(self.uplink)
            self.uplink.send(m.Register(self.info))

    def _on_dispatcher_lost(self, _):
        for run in list(self.specs):
            self._dismiss(run)
        self.specs, self.cancelled, self.hung = {}, set(), set()
        for link in [link for link, _ in self.sessions.values() if isinstance(link, tuple)]:
            self.detach(link)
        if self.draining:
            self.kill()
        self.clock.after(0.5, self._join)

    def _on_dispatcher(self, end, message):
        match message:
            case m.Open():
                self.specs[message.run] = message
            case m.Close():
                self._dismiss(message.run)
                del self.specs[message.run]
            case m.Lease():
                assert not self.leasing_ended
                if self.specs[message.task.run].session in self.sessions:
                    self.queue.append(message)
                    self.queue.sort(key=lambda lease: lease.task.number)
            case m.Cancel():
                self.cancelled.add(message.lease)
                if message.lease in self.hung:
                    self.clock.after(10, self.kill_worker, message.lease)
            case m.Relay():

                def send(answer):
                    end.send(replace(message, message=wire.encode(answer)))

                self.hear_trainer((message.session, message.link), send, wire.decode(message.message))
            case m.Draining():
                self.leasing_ended = True
                self.clock.after(25, self.kill)
            case m.Refused():
                end._lose()
        self._pump()

    def hear_trainer(self, link, send, message):
        if isinstance(message, m.Goodbye):
            self.detach(link)
        elif isinstance(message, m.Task):
            self.world.seen.add("forwarded")
            for session in [session for session, (other, _) in self.sessions.items() if other == link]:
                self.uplink.send(m.Forwarded(session, message))
        elif isinstance(message, m.Attach | m.Knock):
            if isinstance(message, m.Attach):
                if earlier := self.sessions.get(message.session):
                    self.detach(earlier[0])
                self.sessions[message.session] = link, send
            send(m.Attached(self.info.id))

    def detach(self, link):
        for session in [session for session, (other, _) in self.sessions.items() if other == link]:
            self.sessions.pop(session)[1](m.Goodbye())
            for spec in self.specs.values():
                if spec.session == session:
                    self._dismiss(spec.run)
        self._pump()

    def _dismiss(self, run):
        self.queue = [lease for lease in self.queue if lease.task.run != run]
        self.running = {key: lease for key, lease in self.running.items() if lease.task.run != run}

    def _pump(self):
        for lease in list(self.queue):
            lane = lease.task.run, lease.task.lane
            busy = {(other.task.run, other.task.lane) for other in self.running.values()}
            if len(self.running) < self.info.workers and (lane[1] is None or lane not in busy):
                self.queue.remove(lease)
                self._start(lease)
        if self.leasing_ended and not self.queue and not self.running:
            self.uplink.send(m.Goodbye())
            self.clock.after(0.1, self.kill)

    def _start(self, lease):
        if lease.id in self.cancelled:
            self.uplink.send(m.Done(lease.id))
        elif (lease.task.run, lease.task.lane) in self.dead_lanes:
            self.uplink.send(m.Lost(lease.id, "its lane is dead"))
        else:
            self.world.note_start(self, lease.task)
            self.sessions[self.specs[lease.task.run].session][1](m.Working(lease.task.run))
            self.running[lease.id] = lease
            self.clock.after(self.clock.dice.uniform(0.05, 0.4), self._finish, lease)

    def _finish(self, lease):
        if self.running.get(lease.id) is not lease or lease.id in self.hung:
            return
        task, report, value = lease.task, m.Report(), lease.task.number
        if task.lane is None:
            value = list(Order(*CODEC.decode(m.Encoded(task.order, (), ()))[1:-1]).indices)
            poison = self.world.poison
            if poison in value and all(crash.suspect != poison for crash in lease.crashes):
                self.kill_worker(lease.id, poison)
                return
            value = [index for index in value if index != poison]
        if self.lacking:
            value, report = [], m.Report(bad_samples=(m.BadSample("all", ""),), missing=f"path {__file__}")
        del self.running[lease.id]
        if lease.id not in self.cancelled:
            result = m.Result(m.VALUE, CODEC.encode(value), report)
            self.sessions[self.specs[task.run].session][1](m.Batch(task.run, task.number, result, None, 0.2))
        self.uplink.send(m.Done(lease.id))
        self._pump()

    def kill_worker(self, lease_id, suspect=None):
        if lease := self.running.pop(lease_id, None):
            if lease.task.lane is not None:
                self.dead_lanes.add((lease.task.run, lease.task.lane))
            self.uplink.send(m.Lost(lease_id, "it died", suspect if lease.watched else None))
            self._pump()

    def drain(self):
        self.draining = True
        self.uplink.send(m.Draining())

    def kill(self):
        self.alive, self.queue, self.running = False, [], {}
        for end in self.ends:
            end.cut()
            end.open = False
        self.ends.clear()


class DirectLink(Link):
    transport = "simulated"

    def __init__(self, session, pool):
        super().__init__(pool.info, session.clock)
        self.session, self.inbox, self.remote = session, deque(), not pool.local
        far = (lambda end, message: pool.hear_trainer(end, end.send, message), pool.detach)
        self.end = connect(session.clock, (self._hear, lambda end: self._hear(end, m.Goodbye())), far)
        if pool.firewalled or not pool.alive:
            self.end.other.open = False
        else:
            pool.ends.append(self.end.other)

    def _hear(self, _, message):
        if not self.session.takes_by_shortcut(self, message):
            self.inbox.append((message, None))
            self.session.talk.pools.read(self)
        self.session.after_event()

    def send(self, message):
        self.end.send(message)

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
    def wait(self, timeout_s, number=None):
        self.awaited = number
        self._changes = type(self._changes)()
        raise WouldBlock

    def deliver(self, number, arrival):
        delivered = vars(self).setdefault("delivered", set())
        assert number not in delivered, "a task was answered twice"
        delivered.add(number)
        super().deliver(number, arrival)


class Session:
    """Stands in for the real one's thread, sockets and shortcut, and is its own dialler."""

    usable = owned_here = True
    closed = always_relays = lacks_pools = False
    failure = None

    def __init__(self, world, backend):
        self.world, self.clock, self.backend = world, world.clock, backend
        self.id = f"trainer{len(world.sessions)}"
        self.talk = Conversation(self.id, backend, self, self.clock)
        self.runs, self.blocked, self.wake = [], False, lambda: None
        self._relays, self._told = itertools.count(), 0
        self._dial()
        self._tick()

    @property
    def pools(self):
        return self.talk.pools.attached

    def wait_until_connected(self):
        pass

    def lent_way(self):
        run, link = self.talk.plain_way() or (None, None)
        return (None, None) if link is None or link.remote else (run, link)

    def submit(self, task):
        run, link = self.lent_way()
        if run is None or run.spec.run != task.run or not self.talk.has_room(run):
            self.post(task)
            return
        with self._on_trainers_thread():
            self.talk.submit_by(link, task)
        self.world.seen.add("sent by shortcut")

    def takes_by_shortcut(self, link, message):
        with self._on_trainers_thread():
            taken = link is self.lent_way()[1] and self.talk.take_plain(link, message, None)
        if taken:
            self.world.seen.add("taken by shortcut")
        return taken

    @contextlib.contextmanager
    def _on_trainers_thread(self):
        told = self._told
        yield
        assert self._told == told, "the trainer's thread used the dispatcher's socket"

    def _tell(self, message, frames):
        self._told += 1
        self.uplink.send(message)

    def post(self, *commands):
        for command in commands:
            if isinstance(command, Run):
                self.runs.append(command)
            self.talk.obey(command)
        self.talk.flush()

    def after_event(self):
        self.talk.flush()
        if self.blocked and not self.runs[-1]._changes.empty():
            self.blocked = False
            self.clock.after(0, self.wake)

    def _dial(self):
        if not self.closed:
            self.uplink = self.world.dispatcher.dial(self._hear, self._lose)
            self.talk.connect(self._tell)

    def _hear(self, end, message):
        assert not isinstance(message, m.Refused) or self.world.faults, message
        if isinstance(message, m.Refused):
            end._lose()
        else:
            self.talk.on_dispatcher_message(message)
            self.after_event()

    def _lose(self, _):
        self.talk.disconnect("the dispatcher was lost")
        self.after_event()
        self.clock.after(0.5, self._dial)

    def _tick(self):
        if not self.closed:
            if self.blocked:
                self.runs[-1].waited_s += 1
            self.talk.tick()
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
            self.talk.end(RuntimeError("the loader was closed"))
            self.uplink.close()
