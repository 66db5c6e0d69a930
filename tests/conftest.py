import os
import signal

import pytest
from cluster import Cluster

# Few tests to a file, and long ones. Left until last, they would keep one process busy and the rest idle.
_STARTED_FIRST = {"on_ray", "faults", "autopatch", "trainers", "server"}


def pytest_configure():
    # A shell's background jobs ignore Ctrl-C, and so would the programs that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in _STARTED_FIRST)


@pytest.fixture(scope="session", autouse=True)
def _own_configuration(tmp_path_factory):
    """No test may find the developer's service or key."""
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - {"FEEDLINE_BACKEND", "FEEDLINE_VECTOR_LEVEL"}:
            if name.startswith("FEEDLINE_"):
                patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each process would compile Feedline again.
        patch.setenv("XDG_CONFIG_HOME", os.fspath(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cluster(tmp_path_factory):
    """Starts `feedline` processes for one test, which may kill them."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """The loader arguments for a two-worker service that tests share, and must leave running."""
    with Cluster(tmp_path_factory.mktemp("service")) as started:
        started.serve(workers=2)
        yield started.arguments


def _place(request, monkeypatch):
    if request.param == "in-process":
        return {"num_workers": 0}
    if request.param == "private":
        return {"num_workers": 2}
    arguments = request.getfixturevalue("service")
    monkeypatch.setenv("FEEDLINE_TRANSPORT", "tcp")
    return {"num_workers": 2, **arguments}


@pytest.fixture(params=["in-process", "private", "tcp"])
def anywhere(request, monkeypatch):
    """Loader arguments for each place that work can run."""
    return _place(request, monkeypatch)


@pytest.fixture(params=["private", "tcp"])
def on_workers(request, monkeypatch):
    """Loader arguments for a private pool, and for a service reached over TCP."""
    return _place(request, monkeypatch)
