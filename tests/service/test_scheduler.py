import random
from collections import Counter

import pytest

from feedline.protocol import messages as m
from feedline.server.scheduler import LEASES_PER_WORKER, MAX_ATTEMPTS, Scheduler


class World:
    """A scheduler and what it has sent. Peers go by name, and each trainer has one run of that name."""

    def __init__(self):
        self.scheduler = Scheduler()
        self.leases = {}
        self.to_trainers = []

    def tell(self, peer, message):
        for receiver, sent in self.scheduler.handle(peer.encode(), message):
            held = self.leases.get(receiver.decode())
            if held is None:
                self.to_trainers.append(sent)
            elif isinstance(sent, m.Lease):
                held.append(sent)
            elif isinstance(sent, m.Close):
                held[:] = [lease for lease in held if lease.task.run != sent.run]
        self.scheduler.check()

    def add_pool(self, name, workers=1):
        self.leases[name] = []
        self.tell(name, m.Register(m.PoolInfo(name, name, workers, "3.x", b"", "", 0)))

    def lose_pool(self, name):
        del self.leases[name]
        self.tell(name, m.Goodbye())

    def add_trainer(self, name, tasks, lanes=None):
        self.tell(name, m.Hello(name, name))
        self.tell(name, m.Open(name, name, "digest", "family", 0, lanes))
        for number in range(tasks):
            self.tell(name, m.Task(name, number, lanes and number % lanes, b""))

    def reach(self, trainer, *pools):
        self.tell(trainer, m.Reach(pools))

    def finish(self, pool):
        lease = self.leases[pool].pop(0)
        self.tell(pool, m.Done(lease.id))
        return lease.task

    def held(self, pool):
        return [lease.task.number for lease in self.leases[pool]]

    def abandoned(self):
        return [message for message in self.to_trainers if isinstance(message, m.Abandoned)]


@pytest.fixture
def world():
    return World()


def test_a_pool_gets_no_more_than_its_workers_can_use(world):
    world.add_pool("pool", workers=3)
    world.add_trainer("a", tasks=20)
    world.reach("a", "pool")
    assert world.held("pool") == list(range(3 * LEASES_PER_WORKER))


def test_only_a_pool_that_the_trainer_reaches_gets_its_tasks(world):
    world.add_pool("near")
    world.add_pool("far")
    world.add_trainer("a", tasks=9)
    world.reach("a", "near")
    assert world.held("far") == []
    world.reach("a", "near", "far")
    assert world.held("far") == [2, 3]


def test_one_trainers_leases_do_not_keep_anothers_from_a_pool(world):
    world.add_pool("pool")
    for trainer in "ab":
        world.add_trainer(trainer, tasks=20)
        world.reach(trainer, "pool")
    assert [lease.task.run for lease in world.leases["pool"]] == ["a", "a", "b", "b"]


def test_a_lost_pools_tasks_go_first(world):
    world.add_pool("doomed")
    world.add_trainer("a", tasks=9)
    world.reach("a", "doomed")
    world.lose_pool("doomed")
    world.add_pool("heir")
    world.reach("a", "heir")
    assert world.held("heir") == [0, 1]


def test_a_task_that_is_sent_again_is_not_run_twice_at_once(world):
    world.add_pool("pool")
    world.add_trainer("a", tasks=1)
    world.reach("a", "pool")
    world.tell("a", m.Task("a", 0, None, b""))
    assert world.held("pool") == [0]


def test_a_task_that_keeps_killing_workers_is_given_up(world):
    world.add_pool("pool")
    world.add_trainer("a", tasks=1)
    world.reach("a", "pool")
    for _ in range(MAX_ATTEMPTS):
        assert not world.abandoned()
        world.tell("pool", m.Lost(world.leases["pool"].pop().id, "it died"))
    assert [(given_up.number, "it died" in given_up.reason) for given_up in world.abandoned()] == [(0, True)]
    assert world.held("pool") == []


def test_a_lane_stays_on_one_pool_in_order_and_ends_with_it(world):
    world.add_pool("p")
    world.add_pool("q")
    world.add_trainer("a", tasks=12, lanes=2)
    world.reach("a", "p", "q")
    assert [world.finish("q").number for _ in range(6)] == [1, 3, 5, 7, 9, 11]
    assert world.finish("p").number == 0
    world.lose_pool("p")
    assert [given_up.number for given_up in world.abandoned()] == [None]
    assert world.held("q") == []


def test_a_stranger_is_refused(world):
    world.tell("stranger", m.Task("run", 0, None, b""))
    assert world.to_trainers == [m.Refused("unexpected Task message")]


@pytest.mark.parametrize("seed", range(40))
def test_every_task_is_done_once_while_pools_and_links_come_and_go(world, seed):
    dice = random.Random(seed)
    for trainer in "abc":
        world.add_trainer(trainer, tasks=15)
    done = Counter()
    for step in range(3000):
        pool = dice.choice([None, *world.leases])
        if pool is None:
            if len(world.leases) < 3:
                world.add_pool(f"pool{step}", workers=dice.randint(1, 3))
        elif dice.random() < 0.05:
            world.lose_pool(pool)
        elif dice.random() < 0.3:
            world.reach(dice.choice("abc"), *(name for name in world.leases if dice.random() < 0.8))
        elif world.leases[pool]:
            task = world.finish(pool)
            done[task.run, task.number] += 1
    assert done == {(trainer, number): 1 for trainer in "abc" for number in range(15)}
