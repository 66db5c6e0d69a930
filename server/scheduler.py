"""Decides which pool does which task. Events in, messages out: no sockets and no clock.

It holds nothing that trainers and pools cannot send again. A trainer knows which batches it lacks
and resubmits them whenever it loses a pool, so a task is forgotten as soon as a pool has done it.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol import messages as m

Peer = bytes

MAX_ATTEMPTS = 3
# One task running and one waiting at the pool, so that no worker waits for the dispatcher.
LEASES_PER_WORKER = 2


class Send(NamedTuple):
    peer: Peer
    message: m.Message


@dataclass(eq=False)
class _Pool:
    peer: Peer
    info: m.PoolInfo
    leases: dict[int, _Item] = field(default_factory=dict)
    batches: int = 0

    @property
    def load(self) -> float:
        return len(self.leases) / self.info.workers


@dataclass(eq=False)
class _Trainer:
    peer: Peer
    hello: m.Hello
    reach: tuple[str, ...] = ()
    runs: dict[str, _Run] = field(default_factory=dict)
    batches: int = 0


@dataclass(eq=False)
class _Run:
    trainer: _Trainer
    spec: m.Open
    unfinished: dict[int, _Item] = field(default_factory=dict)
    ready: deque[_Item] = field(default_factory=deque)
    pools: list[_Pool] = field(default_factory=list)  # Those that were sent `spec`.
    lanes: dict[int, _Pool] = field(default_factory=dict)


@dataclass(eq=False)
class _Item:
    run: _Run
    task: m.Task
    crashes: int = 0


class Scheduler:
    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}
        self._peers: dict[Peer, _Pool | _Trainer] = {}
        self._waiting: dict[_Run, None] = {}  # Runs with ready tasks, longest unserved first.
        self._lease_ids = itertools.count()
        self._outbox: list[Send] = []

    @property
    def peers(self) -> list[Peer]:
        return list(self._peers)

    def is_pool(self, peer: Peer) -> bool:
        return isinstance(self._peers.get(peer), _Pool)

    def handle(self, peer: Peer, message: m.Message) -> list[Send]:
        """The one way in. A peer that vanished is reported as its `Goodbye`."""
        match self._peers.get(peer), message:
            case _Trainer() as trainer, m.Task():
                self._submit(trainer, message)
            case _Pool() as pool, m.Done():
                self._finish(pool, message.lease)
            case _Pool() as pool, m.Lost():
                self._retry(pool, message)
            case _Trainer() as trainer, m.Open():
                trainer.runs.setdefault(message.run, _Run(trainer, message))
            case _Trainer() as trainer, m.Close():
                if message.run in trainer.runs:
                    self._close(trainer.runs[message.run])
            case _Trainer() as trainer, m.Reach():
                self._set_reach(trainer, message.pools)
            case None, m.Hello():
                self._add_trainer(peer, message)
            case None, m.Register() if message.pool.workers > 0:
                self._add_pool(peer, message.pool)
            case _, m.Goodbye():
                self._remove(peer)
            case _Pool(), m.Ping():
                pass
            case _, m.StatusRequest():
                self._send(peer, self._status())
            case _:
                self._send(peer, m.Refused(f"unexpected {type(message).__name__} message"))
        self._assign()
        outbox, self._outbox = self._outbox, []
        return outbox

    def check(self) -> None:
        """Every unfinished task is in exactly one place, and no pool is over its share."""
        runs = [run for trainer in self._trainers() for run in trainer.runs.values()]
        leased = (item for pool in self._pools.values() for item in pool.leases.values())
        held = Counter(itertools.chain(leased, *(run.ready for run in runs)))
        assert held == Counter(item for run in runs for item in run.unfinished.values())
        assert set(self._waiting) == {run for run in runs if run.ready}
        assert all(pool.load <= LEASES_PER_WORKER for pool in self._pools.values())

    def _trainers(self) -> list[_Trainer]:
        return [peer for peer in self._peers.values() if isinstance(peer, _Trainer)]

    def _send(self, peer: Peer, message: m.Message) -> None:
        self._outbox.append(Send(peer, message))

    def _announce_pools(self, trainers: list[_Trainer]) -> None:
        pools = m.Pools(tuple(pool.info for pool in self._pools.values()))
        for trainer in trainers:
            self._send(trainer.peer, pools)

    def _add_trainer(self, peer: Peer, hello: m.Hello) -> None:
        for earlier in self._trainers():
            if earlier.hello.session == hello.session:
                self._remove(earlier.peer)
        trainer = self._peers[peer] = _Trainer(peer, hello)
        self._announce_pools([trainer])

    def _add_pool(self, peer: Peer, info: m.PoolInfo) -> None:
        if info.id in self._pools:
            self._remove(self._pools[info.id].peer)
        self._pools[info.id] = self._peers[peer] = _Pool(peer, info)
        self._send(peer, m.Ping())
        self._announce_pools(self._trainers())

    def _remove(self, peer: Peer) -> None:
        gone = self._peers.pop(peer, None)
        if isinstance(gone, _Trainer):
            for run in list(gone.runs.values()):
                self._close(run)
        elif isinstance(gone, _Pool):
            del self._pools[gone.info.id]
            for trainer in self._trainers():
                self._part(trainer, gone)
            self._announce_pools(self._trainers())

    def _set_reach(self, trainer: _Trainer, reach: tuple[str, ...]) -> None:
        for lost in (set(trainer.reach) - set(reach)) & self._pools.keys():
            self._part(trainer, self._pools[lost])
        trainer.reach = reach

    def _part(self, trainer: _Trainer, pool: _Pool) -> None:
        """The pool can no longer serve this trainer."""
        for run in list(trainer.runs.values()):
            if pool in run.lanes.values():
                self._abandon(run, f"the pool {pool.info.name} was lost")
            elif pool in run.pools:
                for item in reversed(self._withdraw(run, pool)):
                    self._enqueue(item, first=True)

    def _withdraw(self, run: _Run, pool: _Pool) -> list[_Item]:
        run.pools.remove(pool)
        if pool.peer in self._peers:
            self._send(pool.peer, m.Close(run.spec.run))
        return [pool.leases.pop(lease) for lease, item in list(pool.leases.items()) if item.run is run]

    def _close(self, run: _Run) -> None:
        for pool in list(run.pools):
            self._withdraw(run, pool)
        self._waiting.pop(run, None)
        del run.trainer.runs[run.spec.run]

    def _abandon(self, run: _Run, reason: str) -> None:
        """A lane's state lived in its process, so no other can take over."""
        self._send(run.trainer.peer, m.Abandoned(run.spec.run, None, reason))
        self._close(run)

    def _submit(self, trainer: _Trainer, task: m.Task) -> None:
        run = trainer.runs.get(task.run)
        if run is not None and task.number not in run.unfinished:
            item = run.unfinished[task.number] = _Item(run, task)
            self._enqueue(item, first=False)

    def _enqueue(self, item: _Item, *, first: bool) -> None:
        item.run.ready.insert(0 if first else len(item.run.ready), item)
        self._waiting.setdefault(item.run)

    def _finish(self, pool: _Pool, lease: int) -> None:
        if item := pool.leases.pop(lease, None):
            del item.run.unfinished[item.task.number]
            pool.batches += 1
            item.run.trainer.batches += 1

    def _retry(self, pool: _Pool, lost: m.Lost) -> None:
        item = pool.leases.pop(lost.lease, None)
        if item is None:
            return
        item.crashes += 1
        if item.task.lane is not None:
            self._abandon(item.run, lost.reason)
        elif item.crashes < MAX_ATTEMPTS:
            self._enqueue(item, first=True)
        else:
            del item.run.unfinished[item.task.number]
            reason = f"{lost.reason}, as on each of {MAX_ATTEMPTS} tries"
            self._send(item.run.trainer.peer, m.Abandoned(item.task.run, item.task.number, reason))

    def _assign(self) -> None:
        """Runs take turns, a task each."""
        turns = deque(self._waiting)
        while turns:
            run = turns.popleft()
            if self._lease_one(run):
                del self._waiting[run]
                if run.ready:
                    self._waiting[run] = None
                    turns.append(run)

    def _lease_one(self, run: _Run) -> bool:
        reachable = [self._pools[pool] for pool in run.trainer.reach if pool in self._pools]
        if all(pool.load >= LEASES_PER_WORKER for pool in reachable):
            return False
        for item in run.ready:
            pool = self._pool_for(item, reachable)
            if pool.load < LEASES_PER_WORKER:
                break
        else:
            return False
        run.ready.remove(item)
        if pool not in run.pools:
            run.pools.append(pool)
            self._send(pool.peer, run.spec)
        lease = next(self._lease_ids)
        pool.leases[lease] = item
        self._send(pool.peer, m.Lease(lease, item.task))
        return True

    @staticmethod
    def _pool_for(item: _Item, reachable: list[_Pool]) -> _Pool:
        lane, lanes = item.task.lane, item.run.lanes
        if lane is None:
            return min(reachable, key=lambda pool: pool.load)
        if lane not in lanes:
            taken = Counter(lanes.values())
            lanes[lane] = min(reachable, key=lambda pool: (taken[pool] / pool.info.workers, pool.load))
        return lanes[lane]

    def _status(self) -> m.Status:
        pools = (
            m.PoolStatus(pool.info.name, pool.info.workers, len(pool.leases), pool.batches)
            for pool in self._pools.values()
        )
        trainers = []
        for trainer in self._trainers():
            queued = sum(len(run.ready) for run in trainer.runs.values())
            leased = sum(len(run.unfinished) for run in trainer.runs.values()) - queued
            trainers.append(m.TrainerStatus(trainer.hello.name, queued, leased, trainer.batches))
        return m.Status(tuple(pools), tuple(trainers))
