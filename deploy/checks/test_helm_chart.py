"""The chart on a real control plane. There is no kubelet: pods' commands are run by hand."""

import base64
import json
import os
import sys

import pytest
import yaml
from cluster import FEEDLINE, Cluster, eventually
from control_plane import ControlPlane
from deploy_tools import DEPLOY, TRAINER, attempt, fetch, needs, run, train

from feedline.protocol.keys import Key

pytestmark = [
    needs("helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager", "openssl", "curl"),
    pytest.mark.timeout(600),
]

CHART = DEPLOY / "helm" / "feedline"
VALUES = {
    "image": "feedline:cpu",
    "gpuImage": "feedline:cuda",
    "poolDefaults": {
        "replicas": 1,
        "workers": 1,
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
        "autoscaling": {"enabled": True},
    },
    "pools": {
        "gpu": {"gpu": True, "runtimeClassName": "nvidia"},
        "spare": {"replicas": 0, "autoscaling": {"enabled": False}},
    },
}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}


@pytest.fixture(scope="module")
def kubernetes(network, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kubernetes")) as daemons:
        plane = ControlPlane(daemons, network.add_machine())
        plane.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        plane.kubectl("create", "--filename=-", input=json.dumps(RUNTIME_CLASS))
        plane.helm("install", "feedline", CHART, "--values=-", input=json.dumps(VALUES))
        yield plane


def pods(kubernetes, selector):
    return eventually(lambda: kubernetes.get("pods", f"--selector={selector}")["items"])


def key_of(kubernetes, secret="feedline"):
    return base64.b64decode(kubernetes.get("secret", secret)["data"]["key"]).decode()


def start_pod(kubernetes, selector, cluster, machine, dispatcher):
    """Do a kubelet's part, up to where the pod is ready."""
    (container,) = pods(kubernetes, selector)[0]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert os.path.dirname(variables["FEEDLINE_KEY_FILE"]) in [
        each["mountPath"] for each in container["volumeMounts"]
    ]
    cluster.key_file.write_text(key_of(kubernetes))
    variables["FEEDLINE_KEY_FILE"] = str(cluster.key_file)
    arguments = [each.replace("//feedline:", f"//{dispatcher.host}:") for each in container["args"]]
    process = cluster.start([*FEEDLINE, *arguments], env=os.environ | variables, on=machine)
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    for kind in ("startup", "liveness", "readiness"):
        probe = container[f"{kind}Probe"]["httpGet"]
        url = f"http://{machine.host}:{ports[probe['port']]}{probe['path']}"
        eventually(lambda url=url: fetch(url, on=dispatcher))
    return process


def render(*settings):
    return attempt("helm", "template", "feedline", CHART, *(f"--set-json={each}" for each in settings))


def test_helm_finds_nothing_wrong():
    run("helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(VALUES))


@pytest.mark.parametrize(
    ("setting", "said"),
    [('image=""', "set `image`"), ("pools.a.gpu=true", "gpuImage"), ("pools.cpu.wokers=1", "wokers")],
)
def test_a_mistake_in_the_values_is_named(setting, said):
    assert said in render('image="feedline"', setting).stderr


def test_empty_lists_of_peers_admit_nobody():
    manifests = render('image="feedline"', "networkPolicy.trainers=[]", "networkPolicy.scrapers=[]").stdout
    (policy,) = [each for each in yaml.safe_load_all(manifests) if each["kind"] == "NetworkPolicy"]
    assert [rule["from"] for rule in policy["spec"]["ingress"]] == [
        [{"podSelector": policy["spec"]["podSelector"]}]
    ]


def test_every_field_is_one_that_the_api_server_knows(kubernetes):
    name = "a-release-whose-name-is-as-long-as-helm-lets-it-be-53"
    manifests = kubernetes.helm("template", name, CHART, "--values=-", input=json.dumps(VALUES))
    kubernetes.kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", input=manifests)


def test_pods_meet_the_restricted_standard_and_a_gpu_pool_asks_for_a_gpu(kubernetes):
    (container,) = pods(kubernetes, "feedline/pool=gpu")[0]["spec"]["containers"]
    assert (container["image"], container["resources"]["limits"]) == (
        "feedline:cuda",
        {"nvidia.com/gpu": "1"},
    )
    assert kubernetes.get("deployment", "feedline-pool-spare")["spec"]["replicas"] == 0


def test_only_the_pool_that_names_a_runtime_class_gets_it(kubernetes):
    gpu, cpu = (pods(kubernetes, f"feedline/pool={name}")[0]["spec"] for name in ("gpu", "cpu"))
    assert (gpu.get("runtimeClassName"), cpu.get("runtimeClassName")) == ("nvidia", None)


def test_an_upgrade_keeps_the_key_and_another_release_gets_its_own(kubernetes):
    key = key_of(kubernetes)
    kubernetes.helm("upgrade", "feedline", CHART, "--reuse-values")
    kubernetes.helm("install", "other", CHART, "--set=image=feedline,pools.cpu=null")
    other = Key.parse(key_of(kubernetes, "other-feedline"), "the chart")
    kubernetes.helm("upgrade", "other", CHART, "--reuse-values", "--set=existingSecret=mine")
    assert key_of(kubernetes) == key != other.text() + "\n"
    assert not kubernetes.succeeds("get", "secret", "other-feedline")


DISPATCHER = "app.kubernetes.io/instance=feedline,app.kubernetes.io/component=dispatcher"


def test_the_pods_commands_pass_their_probes_serve_an_epoch_and_drain(kubernetes, network, cluster):
    first, second, trainer = (network.add_machine() for _ in range(3))
    start_pod(kubernetes, DISPATCHER, cluster, first, first)
    pool = start_pod(
        kubernetes, "feedline/pool=cpu,app.kubernetes.io/instance=feedline", cluster, second, first
    )
    train(first.host, cluster.key_file, on=trainer)
    pool.terminate()
    assert pool.wait() == 0
    assert "drained" in [json.loads(line)["event"] for line in pool.log.read_text().splitlines()]


def test_a_waiting_trainer_grows_the_pool_of_its_kind(kubernetes, network, cluster):
    machine = network.add_machine()
    start_pod(kubernetes, DISPATCHER, cluster, machine, machine)
    ready = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
    for pool in ("cpu", "gpu"):
        name = pods(kubernetes, f"feedline/pool={pool},app.kubernetes.io/instance=feedline")[0]["metadata"][
            "name"
        ]
        kubernetes.kubectl("patch", "pod", name, "--subresource=status", f"--patch={ready}")
    kubernetes.serve_external_metrics(f"http://{machine.host}:7412/metrics")
    variables = {"FEEDLINE_ADDRESS": machine.host, "FEEDLINE_KEY_FILE": str(cluster.key_file)}
    cluster.start([sys.executable, "-c", TRAINER], env=os.environ | variables, on=machine)

    def replicas(pool):
        return kubernetes.get("deployment", f"feedline-pool-{pool}")["spec"]["replicas"]

    eventually(lambda: replicas("cpu") == 2, 240)
    assert replicas("gpu") == 1
