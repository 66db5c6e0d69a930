"""Each node of the Ray cluster is a machine of a network that leads nowhere else."""

import contextlib
import importlib.util
import json
import os
import sys
from pathlib import Path

import psutil
import pytest
from cluster import Cluster, eventually, is_gone
from docs.manual import page
from docs.manual_files import write_example_files
from gated_epoch import GatedEpoch, undisturbed
from namespaces import network_or_skip
from puppet import Puppet
from ray_driver import Driver

from feedline import ServiceError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

HERE = Path(__file__).parent
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it looks for its own address on the route to 8.8.8.8.
    "RAY_AUTH_MODE": "disabled",  # Or it wants a token in the home folder.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class RayCluster:
    def __init__(self, network, processes):
        self.network = network
        self._processes = processes
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._environment = {
            **inherited,
            **QUIET_RAY,
            "CUDA_VISIBLE_DEVICES": "99",  # What Ray takes for a GPU is none, on any machine.
            "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parents[1])]),
        }
        (self.head,) = self.add_nodes({"CPU": 0})

    def add_nodes(self, *resources):
        machines = [self.network.add_machine() for _ in resources]
        head = self.network.machines[0]
        nodes = [
            self._processes.start(
                [sys.executable, HERE / "ray_node.py", machine.host, head.host, json.dumps(has)],
                on=machine,
                env=self._environment,
            )
            for machine, has in zip(machines, resources, strict=True)
        ]
        for node in nodes:
            self._processes.await_line(node, "the node is up")
        return machines

    def driver(self):
        environment = {**self._environment, "RAY_ADDRESS": f"{self.head.host}:6379"}
        return Puppet(self._processes, Driver, on=self.head, env=environment)

    def driver_elsewhere(self):
        blind = ["unshare", "--pid", "--fork", "--mount-proc"]  # Ray looks for a cluster among the processes.
        return Puppet(
            self._processes, Driver, under=blind, on=self.network.add_machine(), env=self._environment
        )

    def running(self, command):
        """The processes of `feedline COMMAND`, each with its machine."""
        found = {}
        for machine in self.network.machines:
            for process in machine.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    parent = process.parent()  # None if it has just ended.
                    is_forked = parent is not None and "supervised-command" in str(parent.cmdline())
                    if process.cmdline()[4:5] == [command] and not is_forked:
                        found[process] = machine
        return found


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("ray")) as processes, network_or_skip() as network:
        started = RayCluster(network, processes)
        started.add_nodes({"CPU": 4, "GPU": 1, "special": 1}, {"CPU": 4})
        yield started
        # Whatever looked for an address outside, as a probe would, has found no route.
        assert {machine.counter("Ip", "OutNoRoutes") for machine in network.machines} == {0}


@pytest.fixture(scope="module")
def _shared_driver(ray_cluster):
    return ray_cluster.driver()


@pytest.fixture
def driver(ray_cluster, _shared_driver):
    yield _shared_driver
    with contextlib.suppress(AttributeError):
        _shared_driver.close()
    eventually(lambda: _shared_driver.in_use("CPU") == 0)
    # Closing does not wait for an actor that is slow to answer, and the next test counts these processes.
    eventually(lambda: not ray_cluster.running("serve") and not ray_cluster.running("worker"))


def sizes(pools):
    flags = [flag for pool in pools for flag in pool.cmdline() if flag.startswith("--workers=")]
    return sorted(int(flag.partition("=")[2]) for flag in flags)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"workers": -1}, "workers must be a whole number of at least 0, not -1"),
        ({"workers": "4"}, "workers must be a whole number"),
        ({"workers": 1, "pool_size": 0}, "pool_size must be"),
        ({"workers": 1, "gpus_per_pool": 2}, "gpus_per_pool must be a number from 0 to 1"),
        ({"workers": 1, "gpu_memory": "1GiB"}, "add gpus_per_pool"),
        ({"workers": 1, "timeout": float("nan")}, "timeout must be"),
    ],
)
def test_a_bad_argument_is_named(driver, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        driver.launch(**options)


def test_with_no_cluster_it_says_so_and_starts_none(ray_cluster):
    lonely = ray_cluster.driver_elsewhere()
    with pytest.raises(ServiceError, match=r"call ray.init\(\) first"):
        lonely.launch(1)
    assert not lonely.ray_is_running()


def test_a_gpu_pool_goes_to_the_gpus_node_and_its_failure_is_raised(ray_cluster, driver):
    with pytest.raises(ServiceError, match=r"a pool could not start on machine2: .*cuda:0 cannot serve"):
        driver.launch(1, gpus_per_pool=0.5)
    eventually(lambda: driver.in_use("GPU") == 0 and not ray_cluster.running("serve"))


def test_it_grows_and_shrinks_in_an_epoch_keeps_its_key_secret_and_leaves_nothing(
    ray_cluster, driver, tmp_path
):
    service = driver.launch(3)
    assert sizes(ray_cluster.running("worker")) == [1, 2]
    assert len(set(ray_cluster.running("worker").values())) == 2
    eventually(lambda: driver.in_use("CPU") == 3)
    epoch = GatedEpoch(driver, tmp_path, **service)
    epoch.advance()

    earlier = ray_cluster.running("worker")
    assert driver.scale(5) == 5
    (newcomer,) = ray_cluster.running("worker").keys() - earlier.keys()
    epoch.await_pools(3)
    epoch.advance()
    epoch.held_worker(newcomer)

    epoch.open_next_segment()
    assert driver.scale(2) == 2
    assert sizes(ray_cluster.running("worker")) == [2]
    eventually(lambda: driver.in_use("CPU") == 2)
    assert epoch.finish() == undisturbed()
    assert driver.train_in_a_task(resources={"special": 1}) == ("machine2", 0o600, undisturbed())

    key_file = ray_cluster.head.temporary_folder.joinpath(*service["key_file"].parts[-2:])
    secret = key_file.read_text().strip().partition(":")[2]
    texts = [driver.process.log.read_bytes()]
    for machine in ray_cluster.network.machines:
        texts += [log.read_bytes() for log in machine.temporary_folder.glob("ray/*/logs/**/*.*")]
        for process in machine.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                texts.append(str([process.cmdline(), process.environ()]).encode())
    assert any(b"joined" in text for text in texts)
    assert not any(secret.encode() in text or bytes.fromhex(secret) in text for text in texts)

    family = [*ray_cluster.running("serve"), *ray_cluster.running("worker")]
    family += [child for process in family for child in process.children(recursive=True)]
    driver.close()
    eventually(lambda: all(map(is_gone, family)))
    assert not key_file.exists()
    with pytest.raises(ServiceError, match="closed"):
        driver.scale(1)


def test_the_manuals_example_runs(driver, tmp_path):
    driver.follow_in(write_example_files(tmp_path), page("cluster"))


def test_workers_with_no_room_are_warned_of_and_leave_first(ray_cluster, driver):
    driver.launch(1, resources={"special": 1})
    placed = ray_cluster.running("worker")
    driver.scale(2, timeout=0.1)
    assert "1 of 2 workers have not started" in driver.process.log.read_text()
    driver.scale(1)
    assert ray_cluster.running("worker") == placed


def test_the_epoch_survives_the_loss_of_each_process_each_actor_and_a_node(ray_cluster, driver, tmp_path):
    epoch = GatedEpoch(driver, tmp_path, **driver.launch(1))
    for command in ("worker", "serve"):
        for victim in (lambda process: process, psutil.Process.parent):  # The parent is the actor.
            epoch.advance()
            epoch.held_worker()
            (process,) = ray_cluster.running(command)
            victim(process).kill()
            eventually(lambda process=process: is_gone(process))
    epoch.advance()
    epoch.held_worker()
    (lost,) = ray_cluster.running("worker").values()
    lost.power_off()
    epoch.await_pools(0)
    lost.plug_in()  # Empty now. Ray would wait minutes on a silent machine.
    assert epoch.finish() == undisturbed()
    assert list(ray_cluster.running("worker").values()) not in ([], [lost])


def test_the_service_ends_with_ray_and_closing_it_then_starts_no_cluster(ray_cluster, driver):
    other = ray_cluster.driver()
    other.launch(0)
    (dispatcher,) = ray_cluster.running("serve")
    other.shut_ray_down()
    eventually(lambda: is_gone(dispatcher))
    other.close()
    assert not other.ray_is_running()
