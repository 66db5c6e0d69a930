"""A sample takes its whole pool down, as under a container's memory limit, and the pool is started again."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from cluster import private_pool_of
from overlapping import each_of, run_overlapped
from puppet import Puppet

import feedline
from feedline.client.transport import killers


class Fatal:
    """Sample i is i, with a draw. `at` says what kills the pool of whichever worker does it."""

    def __init__(self, log, at, *, slow_s=0.0):
        self.log, self.at, self.slow_s = log, at, slow_s
        self.tester = os.getppid()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reach(index)
        time.sleep(self.slow_s)
        return index, random.random()

    def __setstate__(self, state):
        vars(self).update(state)
        self.reach("dataset")

    def collate(self, samples):
        self.reach("collate")
        return samples

    def reach(self, point):
        if point == self.at:
            top = next(each for each in psutil.Process().parents() if each.ppid() == self.tester)
            with open(self.log, "a") as log:
                log.write(".")
            self.kill(private_pool_of(top) or top)  # A service's pool, or the trainer whose fork this is.
            os.kill(os.getpid(), signal.SIGKILL)

    def kill(self, pool):
        pool.kill()


class FatalToTheTemplate(Fatal):
    def kill(self, pool):
        pool.kill()
        os.kill(os.getppid(), signal.SIGKILL)


class FatalStream:
    def __init__(self, log, at, *, slow_s):
        self.fatal, self.collate = Fatal(log, at), None

    def __iter__(self):
        for item in range(8):
            self.fatal.reach(item)
            yield item


class Trainer:
    def __init__(self):
        """Allow more slack, with holds as long as before. A death that comes late costs one more pool."""
        killers._LOCAL_SLACK_S *= 4
        killers._REMOTE_SLACK_S *= 4
        killers._HOLD_WINDOWS //= 4

    def start(self, kind, log, at, slow_s=0.0, **options):
        dataset = kind(log, at, slow_s=slow_s)
        self.loader = feedline.DataLoader(dataset, 2, collate_fn=dataset.collate, **options)

    def epoch(self):
        return list(self.loader)

    def skipped(self):
        return [bad["sample"] for bad in self.loader.stats()["bad_samples"]]


def start_trainer(cluster, at, kind=Fatal, variables=None, **options):
    trainer = Puppet(cluster, Trainer, env={**os.environ, "FEEDLINE_TENANT": "run", **(variables or {})})
    (cluster.folder / "deaths").touch()
    trainer.start(kind, cluster.folder / "deaths", at, **options)
    return trainer


def deaths(cluster):
    return len((cluster.folder / "deaths").read_text())


def indices_of(batches):
    return [[index for index, _ in batch] for batch in batches]


WITHOUT_3 = [[0, 1], [2], [4, 5], [6, 7]]


@contextmanager
def restarted(start):
    """Starts the process again whenever it has died, as Kubernetes does. Gives the list of all of them."""
    started, is_over = [start()], threading.Event()

    def keep_up():
        while not is_over.wait(0.1):
            if started[-1].poll() is not None:
                try:
                    started.append(start())
                except AssertionError:  # It was killed before its log showed that it was up.
                    continue

    keeper = threading.Thread(target=keep_up)
    keeper.start()
    try:
        yield started
    finally:
        is_over.set()
        keeper.join()


def it_is_skipped_after_three_pools_and_costs_none_later_while_others_lose_nothing(cluster):
    cluster.serve(workers=0)
    options = {"seed": 1, "on_error": "skip", **cluster.arguments}
    with restarted(lambda: cluster.add_pool(workers=2)):
        guilty = start_trainer(cluster, 3, **options)
        innocent = start_trainer(cluster, None, variables={"FEEDLINE_TENANT": "other"}, slow_s=0.3, **options)
        expected = innocent.epoch()
        for trainer in (innocent, guilty):
            trainer.begin("epoch")
        assert indices_of(guilty.result()) == WITHOUT_3
        assert indices_of(innocent.result()) == indices_of(expected)
        assert (guilty.skipped(), innocent.skipped(), deaths(cluster)) == (["sample 3"], [], 3)

        same_job = start_trainer(cluster, 3, **options)
        assert indices_of(guilty.epoch()) == indices_of(same_job.epoch()) == WITHOUT_3
        assert deaths(cluster) == 3
        # Under another rank an index may be another sample, so it is tried, once.
        assert indices_of(start_trainer(cluster, 3, variables={"RANK": "1"}, **options).epoch()) == WITHOUT_3
        assert indices_of(start_trainer(cluster, None, **options).epoch()) == indices_of(expected)
        assert deaths(cluster) == 4


def it_is_named_when_the_dispatcher_dies_with_the_pool(cluster):
    with restarted(lambda: cluster.serve(workers=1)):
        trainer = start_trainer(cluster, 3, variables={"FEEDLINE_TRANSPORT": "relay"}, **cluster.arguments)
        with pytest.raises(RuntimeError, match="loading sample 3 takes the whole pool down"):
            trainer.epoch()
    assert deaths(cluster) == 3


def the_stateful_workers_of_a_private_pool_pass_over_it_and_draw_as_if_it_had_raised(cluster):
    options = {"num_workers": 2, "generator": np.random.default_rng(7), "on_error": "skip"}
    batches = start_trainer(cluster, 3, **options).epoch()
    assert deaths(cluster) == 3
    assert batches == start_trainer(cluster, 3, kind=Raising, **options).epoch()
    assert indices_of(batches) == WITHOUT_3


def it_is_passed_over_when_the_trainers_fork_dies_with_the_pool(cluster):
    trainer = start_trainer(cluster, 3, kind=FatalToTheTemplate, num_workers=2, on_error="skip")
    assert indices_of(trainer.epoch()) == WITHOUT_3
    assert deaths(cluster) == 3


class Raising(Fatal):
    def reach(self, point):
        if point == self.at:
            raise ValueError


def a_streams_item_is_named(cluster):
    with pytest.raises(RuntimeError, match="item 5 of worker 0's stream takes the whole pool down"):
        start_trainer(cluster, 5, kind=FatalStream, num_workers=1).epoch()
    assert deaths(cluster) == 3


def what_is_no_sample_is_named_and_not_skipped(cluster):
    with pytest.raises(RuntimeError, match=r"batch of samples \[0, 1\] takes the whole pool down"):
        start_trainer(cluster, "collate", num_workers=1, on_error="skip").epoch()
    assert deaths(cluster) == 3


def a_dataset_that_is_too_much_to_load_is_named(cluster):
    cluster.serve(workers=0)
    with restarted(cluster.add_pool), pytest.raises(RuntimeError, match="the dataset takes the whole pool"):
        start_trainer(cluster, "dataset", **cluster.arguments).epoch()
    assert deaths(cluster) == 3


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    yield from run_overlapped(request, tmp_path_factory)


@each_of(
    [
        it_is_skipped_after_three_pools_and_costs_none_later_while_others_lose_nothing,
        it_is_named_when_the_dispatcher_dies_with_the_pool,
        the_stateful_workers_of_a_private_pool_pass_over_it_and_draw_as_if_it_had_raised,
        it_is_passed_over_when_the_trainers_fork_dies_with_the_pool,
        a_streams_item_is_named,
        what_is_no_sample_is_named_and_not_skipped,
        a_dataset_that_is_too_much_to_load_is_named,
    ]
)
def test_that(outcomes, scenario):
    outcomes[scenario].result()
