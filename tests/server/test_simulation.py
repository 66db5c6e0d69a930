"""Thousands of seeded fault schedules. To look into one: `World(seed).play()` under the same patches."""

import logging
import os
from collections import Counter

import pytest
from simulated_network import Clock
from simulated_pool import Pool
from simulated_service import Dispatcher, ImpatientRun, Session, WouldBlock

from feedline import DataLoader
from feedline.client import executor
from feedline.client.workers import starter

SCHEDULES = int(os.environ.get("SIMULATED_SCHEDULES", 2000))
GROUPS = 4
BATCHES, BATCH_SIZE = 8, 2
DEADLINE_S = 600


class Stream:
    def __iter__(self):
        raise AssertionError("simulated pools never open it")


class Trainer:
    def __init__(self, world):
        self.world, dice = world, world.clock.dice
        kind, self.in_order = dice.choice(world.kinds), dice.random() < 0.8
        options = {"num_workers": 2, "prefetch_factor": dice.randint(1, 3), "address": "tcp://simulated"}
        if kind == "stream":
            self.loader = DataLoader(Stream(), batch_size=None, **options)
            self.wanted, self.in_order = list(range(BATCHES)), True
        else:
            samples = range(BATCHES * BATCH_SIZE)
            self.in_order |= kind == "stateful"
            options.update(in_order=self.in_order, match_torch=kind == "stateful", hedge=True)
            self.loader = DataLoader(samples, BATCH_SIZE, **options)
            batches = (samples[start : start + BATCH_SIZE] for start in samples[::BATCH_SIZE])
            bad = world.poison, world.pool_poison
            self.wanted = [[index for index in batch if index not in bad] for batch in batches]
            if kind == "stateful":
                self.wanted = [[number // 2, *batch] for number, batch in enumerate(self.wanted)]
        self.batches = iter(self.loader)
        self.session = world.sessions[-1]
        self.session.wake = self.step
        self.done = False
        self.step()

    def step(self):
        if self.done:
            return
        try:
            batch = next(self.batches)
        except WouldBlock:
            self.session.blocked = True
            return
        except RuntimeError as error:
            # An error in place of a wrong batch, and only while no pool that has the data could be used.
            assert "lacks the path" in str(error) and self.world.may_run_out_of_pools, error
            self.world.seen.add("error")
            self.leave()
            return
        assert batch == self.wanted[0] if self.in_order else batch in self.wanted
        self.wanted.remove(batch)
        if self.wanted:
            self.world.clock.after(self.world.clock.dice.choice((0, 0, 0, 0.1, 0.5)), self.step)
        else:
            self.leave()

    def leave(self):
        self.done = True
        self.batches.close()
        self.loader.close()


class World:
    current = None
    sample_s = 0.2  # The most that a sample takes.
    kinds = ("stream", "stateful", "map", "map", "map")

    def __init__(self, seed):
        World.current = self
        self.clock = Clock(seed)
        dice = self.dice = self.clock.dice
        self.dispatcher = Dispatcher(self.clock)
        self.sessions, self.pools, self.stream_workers, self.faults, self.seen = [], {}, {}, [], set()
        self.poison = dice.randrange(BATCHES * BATCH_SIZE) if dice.random() < 0.2 else None
        self.pool_poison = dice.randrange(BATCHES * BATCH_SIZE) if dice.random() < 0.1 else None
        self.shares_fate = dice.random() < 0.3  # Whether the dispatcher dies with a pool, as under `serve`.
        self.taken_down = 0
        self.may_run_out_of_pools = False
        self.add_pool(workers=2)
        for _ in range(dice.randint(0, 2)):
            self.add_pool(dice.randint(1, 2), misses_a_file=dice.random() < 0.15)
        self.trainers = [Trainer(self) for _ in range(dice.choice((1, 1, 2)))]
        kinds = [getattr(self, name) for name in sorted(vars(World)) if name.startswith("fault_")]
        for _ in range(dice.randint(0, 4)):
            self.clock.after(dice.random() * dice.choice((1, 2, 12)), self.strike, dice.choice(kinds))

    def play(self):
        while not all(trainer.done for trainer in self.trainers):
            assert self.clock.now < DEADLINE_S, "an epoch hangs"
            self.clock.step()
        if self.taken_down and not self.faults:
            self.seen.add("pool taken down")
            # Two trainers that meet it at once take each other's deaths for chance, and want more trials.
            assert self.taken_down <= (3 if len(self.trainers) == 1 else 10), (
                "a sample took down too many pools"
            )
        status = self.dispatcher.scheduler.status()
        self.seen |= {name for name in ("hedges", "retries") if getattr(status, name)}
        while self.dispatcher.scheduler.status().trainers or any(p.specs for p in self.living()):
            assert self.clock.now < DEADLINE_S, "a trainer that has left still holds something"
            self.clock.after(1, lambda: None)
            self.clock.step()

    def living(self):
        return [pool for pool in self.pools.values() if pool.alive]

    def add_pool(self, workers, **options):
        name = f"pool{len(self.pools)}"
        firewalled, local = self.dice.random() < 0.15, self.dice.random() < 0.5
        self.pools[name] = Pool(self, name, workers, firewalled=firewalled, local=local, **options)

    def note_start(self, pool, task):
        """A stream's tasks run in order, once, on one pool."""
        home, last = self.stream_workers.get((task.run, task.worker_id), (pool, task.number - 2))
        assert (home, last) == (pool, task.number - 2)
        self.stream_workers[task.run, task.worker_id] = pool, task.number

    def strike(self, fault):
        if pools := self.living():
            self.faults.append(fault.__name__)
            fault(self.dice.choice(pools))

    def replace_later(self):
        self.may_run_out_of_pools = True
        self.clock.after(self.dice.choice((0, 3, 30)), self.add_pool, 2)

    def take_down(self, pool):
        self.taken_down += 1
        pool.kill()
        if self.shares_fate:
            self.dispatcher.restart(1)
        self.replace_later()

    def fault_preempt_pools_in_a_rhythm(self, _):
        def preempt():
            if pools := self.living():
                self.fault_kill_pool(self.dice.choice(pools))
                self.add_pool(2)

        period_s = self.dice.uniform(0.3, 3)
        if self.faults.count("fault_preempt_pools_in_a_rhythm") == 1:
            for turn in range(5):
                self.clock.after(turn * period_s, preempt)

    def fault_kill_worker(self, pool):
        if pool.running and self.faults.count("fault_kill_worker") < 3:
            pool.kill_worker(self.dice.choice(pool.running), -self.dice.randint(1, 99))

    def fault_hang_worker(self, pool):
        hedged = [work for work in pool.running if work.left != [None] and not work.is_waiting]
        if hedged and "hang" not in self.seen:  # One leaves some pool a worker that can take over.
            self.seen.add("hang")
            work = self.dice.choice(hedged)
            work.is_hung = True
            if work.lease.id in pool.cancelled:
                self.clock.after(10, pool.kill_worker, work)

    def fault_kill_pool(self, pool):
        pool.kill()
        self.replace_later()

    def fault_drain_pool(self, pool):
        pool.drain()
        self.replace_later()

    def fault_freeze_pool(self, pool):
        self.may_run_out_of_pools |= self.clock.now < 0.1
        duration_s = self.dice.uniform(1, 6)
        for end in pool.ends:
            end.stall(duration_s)
            end.other.stall(duration_s)

    def fault_cut_pools_connection(self, pool):
        self.may_run_out_of_pools = True
        self.dice.choice([end for end in pool.ends if end.open] or pool.ends).cut()

    def fault_partition_pool_from_trainers(self, pool):
        pool.firewalled = True
        for end in pool.ends:
            if end is not pool.uplink:
                end.cut()
        self.clock.after(self.dice.choice((5, 20, DEADLINE_S)), setattr, pool, "firewalled", False)

    def fault_cut_trainers_connection(self, _):
        self.dice.choice(self.sessions).uplink.cut()

    def fault_delay_a_connection(self, pool):
        self.may_run_out_of_pools |= self.clock.now < 0.1  # It may not have joined yet.
        end = self.dice.choice([*pool.ends, *(session.uplink for session in self.sessions)])
        self.dice.choice((end, end.other)).stall(self.dice.uniform(1, 9))

    def fault_restart_dispatcher(self, _):
        self.may_run_out_of_pools = True
        self.dispatcher.restart(self.dice.choice((0, 2)))

    def fault_kill_trainer(self, _):
        if len(self.trainers) > 1:
            self.trainers[1].session.uplink.cut()
            self.trainers[1].leave()

    def fault_add_pool(self, _):
        self.add_pool(1, misses_a_file=self.dice.random() < 0.5)


class Preempted(World):
    """No sample is at fault, but the only pool is killed a dozen times, at random or in a rhythm."""

    kinds = ("map",)

    def __init__(self, seed):
        World.current = self
        self.clock = Clock(seed)
        dice = self.dice = self.clock.dice
        self.dispatcher = Dispatcher(self.clock)
        self.sessions, self.pools, self.faults, self.seen = [], {}, ["pre-emption"], set()
        self.poison = self.pool_poison = None
        self.taken_down, self.may_run_out_of_pools = 0, False
        self.sample_s, life_s = dice.choice((0.2, 1, 5)), dice.choice((1, 3, 10))
        self.add_pool(2)
        self.trainers = [Trainer(self)]
        at_s, has_rhythm = 0, dice.random() < 0.5
        for _ in range(12):
            at_s += life_s if has_rhythm else dice.expovariate(1 / life_s)
            self.clock.at(at_s, self.preempt)

    def preempt(self):
        self.living()[0].kill()
        self.add_pool(2)


@pytest.fixture
def simulated(monkeypatch, caplog):
    def new_session(endpoint, worker_device):
        World.current.sessions.append(Session(World.current, worker_device))
        return World.current.sessions[-1]

    pack, packed_jobs = starter.pack, []

    def pack_once(job, **options):
        """Only its codec is used."""
        if not packed_jobs:
            packed_jobs.append(pack(job, **options))
        return packed_jobs[0]

    monkeypatch.setattr(executor, "Session", new_session)
    monkeypatch.setattr(executor, "SharedService", lambda address, key_file: None)
    monkeypatch.setattr(executor, "Run", ImpatientRun)
    monkeypatch.setattr(starter, "pack", pack_once)
    monkeypatch.setenv("FEEDLINE_CHECK_FIRST_BATCH", "0")
    caplog.set_level(logging.ERROR, "feedline")


@pytest.mark.parametrize("group", range(GROUPS))
def test_every_batch_comes_once_and_in_order_whatever_fails(simulated, group):
    seen = Counter()
    for seed in range(group, SCHEDULES, GROUPS):
        world = World(seed)
        try:
            world.play()
        except BaseException as error:
            raise AssertionError(f"seed {seed}, at {world.clock.now:.2f} s, after {world.faults}") from error
        seen.update(world.seen | set(world.faults))
    assert {"hang", "hedges", "retries", "relay"} <= seen.keys()
    assert {"stateful worker replaced", "duplicated", "pool taken down"} <= seen.keys()
    assert {name for name in vars(World) if name.startswith("fault_")} <= seen.keys()
    assert seen["error"] < SCHEDULES / GROUPS / 20


def test_pools_that_are_preempted_again_and_again_cost_no_sample(simulated, caplog):
    caplog.set_level(logging.WARNING, "feedline")
    for seed in range(SCHEDULES // 10):
        try:
            Preempted(seed).play()
        except BaseException as error:
            raise AssertionError(f"seed {seed}") from error
    assert "is tried by itself" in caplog.text
