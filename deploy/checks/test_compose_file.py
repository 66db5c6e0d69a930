import json
import os

from cluster import FEEDLINE, eventually
from deploy_tools import DEPLOY, attempt, needs, run, train

from feedline.protocol.keys import find_key, write_new_key

pytestmark = needs("docker-compose")

CONFIG = "docker-compose", "--file", DEPLOY / "compose.yaml", "--profile=gpu", "config", "--format=json"


def services(key):
    return json.loads(run(*CONFIG, env=os.environ | {"FEEDLINE_KEY": key, "DATA": "/data"}))["services"]


def test_it_is_valid_and_publishes_on_loopback_only():
    found = services("key")
    assert {port["host_ip"] for each in found.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    assert [(each["source"], each["target"]) for each in found["pool"]["volumes"]] == [("/data", "/data")]
    assert found["gpu-pool"]["build"]["target"] == "cuda"


def test_it_asks_for_the_key():
    assert "contents of the key file" in attempt(*CONFIG, env=os.environ | {"DATA": "/data"}).stderr


def test_its_commands_become_healthy_and_serve_an_epoch(network, cluster):
    write_new_key(cluster.key_file)
    found = services(find_key(cluster.key_file).text())
    machines = {name: network.add_machine() for name in ("dispatcher", "pool")}
    host = machines["dispatcher"].host
    for name, machine in machines.items():
        arguments = [each.replace("//dispatcher:", f"//{host}:") for each in found[name]["command"]]
        cluster.start([*FEEDLINE, *arguments], env=os.environ | found[name]["environment"], on=machine)
        _, *probe = found[name]["healthcheck"]["test"]
        eventually(lambda probe=probe, machine=machine: attempt(*probe, on=machine).returncode == 0)
    train(host, cluster.key_file, on=network.add_machine())
