import os

import pytest
from cluster import FEEDLINE, Cluster
from namespaces import network_or_skip


@pytest.fixture(scope="session", autouse=True)
def _own_configuration(tmp_path_factory):
    """No check may find the developer's service, key or cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("FEEDLINE_", "KUBE", "HELM_", "SLURM_", "SBATCH_", "COMPOSE_", "DOCKER_")):
                patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", os.fspath(tmp_path_factory.mktemp("config")))
        patch.setenv(
            "PATH", os.pathsep.join([os.path.dirname(FEEDLINE[0]), *os.get_exec_path(), "/usr/sbin"])
        )
        yield


@pytest.fixture(scope="module")
def network():
    """Machines with no route to anywhere else."""
    if os.geteuid():
        pytest.skip("needs root")
    with network_or_skip() as made:
        yield made


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started
