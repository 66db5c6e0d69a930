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
# For each run: one task running and one waiting at the pool, so that no worker waits for the dispatcher.
# The pool shares its workers between runs, as only it knows which are still loading their dataset.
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
    leases: dict[_Pool, int] = field(default_factory=dict)  # How many at each pool that was sent `spec`.
    lanes: dict[int, _Pool] = field(default_factory=dict)

    def load_on(self, pool: _Pool) -> float:
        return self.leases.get(pool, 0) / pool.info.workers


@dataclass(eq=False)
class _Item:
    run: _Run
    task: m.Task
    crashes: int = 0


class Scheduler:
    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}
        self._peers: dict[Peer, _Pool | _Trainer] = {}
        self._changed: dict[_Run, None] = {}  # Runs that this event may have given tasks or room.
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
        for run in self._changed:
            self._assign(run)
        self._changed.clear()
        outbox, self._outbox = self._outbox, []
        return outbox

    def check(self) -> None:
        """Every unfinished task is in exactly one place, and no pool is over its share."""
        runs = [run for trainer in self._trainers() for run in trainer.runs.values()]
        leased = (item for pool in self._pools.values() for item in pool.leases.values())
        held = Counter(itertools.chain(leased, *(run.ready for run in runs)))
        assert held == Counter(item for run in runs for item in run.unfinished.values())
        for run in runs:
            for pool, count in run.leases.items():
                assert count == sum(item.run is run for item in pool.leases.values())
                assert run.load_on(pool) <= LEASES_PER_WORKER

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
        self._changed.update(dict.fromkeys(trainer.runs.values()))

    def _part(self, trainer: _Trainer, pool: _Pool) -> None:
        """The pool can no longer serve this trainer."""
        for run in list(trainer.runs.values()):
            if pool in run.lanes.values():
                self._abandon(run, f"the pool {pool.info.name} was lost")
            elif pool in run.leases:
                for item in reversed(self._withdraw(run, pool)):
                    self._enqueue(item, first=True)

    def _withdraw(self, run: _Run, pool: _Pool) -> list[_Item]:
        del run.leases[pool]
        if pool.peer in self._peers:
            self._send(pool.peer, m.Close(run.spec.run))
        return [pool.leases.pop(lease) for lease, item in list(pool.leases.items()) if item.run is run]

    def _close(self, run: _Run) -> None:
        for pool in list(run.leases):
            self._withdraw(run, pool)
        self._changed.pop(run, None)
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
        self._changed[item.run] = None

    def _end_lease(self, pool: _Pool, lease: int) -> _Item | None:
        item = pool.leases.pop(lease, None)
        if item is not None:
            item.run.leases[pool] -= 1
            self._changed[item.run] = None
        return item

    def _finish(self, pool: _Pool, lease: int) -> None:
        if item := self._end_lease(pool, lease):
            del item.run.unfinished[item.task.number]
            pool.batches += 1
            item.run.trainer.batches += 1

    def _retry(self, pool: _Pool, lost: m.Lost) -> None:
        item = self._end_lease(pool, lost.lease)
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

    def _assign(self, run: _Run) -> None:
        reachable = [self._pools[pool] for pool in run.trainer.reach if pool in self._pools]
        passed_over = []  # Their lanes' pools are full.
        while run.ready and any(run.load_on(pool) < LEASES_PER_WORKER for pool in reachable):
            item = run.ready.popleft()
            pool = self._pool_for(item, reachable)
            if run.load_on(pool) < LEASES_PER_WORKER:
                self._lease(item, pool)
            else:
                passed_over.append(item)
        run.ready.extendleft(reversed(passed_over))

    def _lease(self, item: _Item, pool: _Pool) -> None:
        run, lease = item.run, next(self._lease_ids)
        if pool not in run.leases:
            self._send(pool.peer, run.spec)
        run.leases[pool] = run.leases.get(pool, 0) + 1
        pool.leases[lease] = item
        self._send(pool.peer, m.Lease(lease, item.task))

    @staticmethod
    def _pool_for(item: _Item, reachable: list[_Pool]) -> _Pool:
        run, lane = item.run, item.task.lane
        if lane is None:
            return min(reachable, key=lambda pool: (run.load_on(pool) >= LEASES_PER_WORKER, pool.load))
        if lane not in run.lanes:
            taken = Counter(run.lanes.values())
            run.lanes[lane] = min(reachable, key=lambda pool: (taken[pool] / pool.info.workers, pool.load))
        return run.lanes[lane]

    def _status(self) -> m.Status:
        pools = (
            m.PoolStatus(pool.info.name, pool.info.device, pool.info.workers, len(pool.leases), pool.batches)
            for pool in self._pools.values()
        )
        trainers = []
        for trainer in self._trainers():
            queued = sum(len(run.ready) for run in trainer.runs.values())
            leased = sum(len(run.unfinished) for run in trainer.runs.values()) - queued
            trainers.append(m.TrainerStatus(trainer.hello.name, queued, leased, trainer.batches))
        return m.Status(tuple(pools), tuple(trainers))
