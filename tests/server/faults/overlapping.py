"""Scenarios that mostly wait for time-outs, run side by side and reported one by one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import Cluster


def run_overlapped(request, tmp_path_factory):
    """For a module's fixture: starts each selected `scenario` on a Cluster, and yields their futures."""
    selected = [
        item.callspec.params["scenario"] for item in request.session.items if item.module is request.module
    ]

    def run(scenario, folder):
        with Cluster(folder) as cluster:
            scenario(cluster)

    with ThreadPoolExecutor(len(selected)) as threads:
        yield {one: threads.submit(run, one, tmp_path_factory.mktemp("scenario")) for one in selected}


def each_of(scenarios):
    """The first test waits while all the scenarios share the cores, so each has longer than usual."""
    cases = [pytest.param(each, id=each.__name__, marks=pytest.mark.timeout(400)) for each in scenarios]
    return pytest.mark.parametrize("scenario", cases)
