"""Who races, and the settings worth trying for each."""

from __future__ import annotations

from typing import Any, NamedTuple

Setting = dict[str, Any]

INSTALL = "pip install -r benchmarks/peers/requirements.txt"
_INSTALL_TORCH = "pip install '.[torch]'"
_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it looks for its own address on the route to 8.8.8.8.
    "RAY_AUTH_MODE": "disabled",  # Or it wants a token in the home folder.
    "RAY_worker_niceness": "0",  # Or its workers give way to any other process.
}


class Peer(NamedTuple):
    title: str
    module: str
    packages: list[str]
    antialiases: bool  # Unless a setting has `antialias`.
    # The first took the least CPU time on two cores. `--tune` tries them all.
    settings: list[Setting]
    install: str = INSTALL
    environment: dict[str, str] = {}  # noqa: RUF012
    needs_namespace: bool = False


def _around(best: Setting, *changes: Setting) -> list[Setting]:
    return [best, *(best | change for change in changes)]


def roster(cores: int) -> dict[str, Peer]:
    each_core = {"workers": cores}
    more = [{"workers": cores + 1}, {"workers": 2 * cores}]
    opencv = "opencv-python-headless"
    return {
        "feedline": Peer(
            "Feedline", "feedline_torch", ["feedline", "torch"], True, [each_core], _INSTALL_TORCH
        ),
        "torch": Peer(
            "torch DataLoader, Pillow",
            "torch_pillow",
            ["torch", "torchvision", "pillow"],
            True,
            _around(each_core, *more),
            _INSTALL_TORCH,
        ),
        "torch-v2": Peer(
            "torch DataLoader, v2 tensors",
            "torch_tensors",
            ["torch", "torchvision"],
            True,
            _around(each_core, *more),
            _INSTALL_TORCH,
        ),
        "gluon": Peer(
            "Gluon DataLoader",
            "gluon",
            ["mxnet"],
            False,
            _around(each_core | {"threads": False}, *more, {"threads": True}),
            "pip install '.[mxnet]' in an environment of its own, and name that with --mxnet-python",
            {"OMP_NUM_THREADS": "1"},
        ),
        "dali": Peer(
            "DALI, CPU",
            "dali",
            ["nvidia-dali-cuda130"],
            True,
            _around(each_core, *more),
        ),
        "spdl": Peer(
            "SPDL",
            "spdl",
            ["spdl", opencv],
            False,
            _around(each_core | {"task": "batch"}, *more, {"task": "sample"}, {"antialias": True}),
        ),
        "grain": Peer(
            "Grain",
            "grain",
            ["grain", opencv],
            False,
            _around(
                each_core | {"task": "batch", "threads": True},
                *more,
                {"task": "sample"},
                {"threads": False},
                {"threads": False, "task": "sample"},
            ),
        ),
        "ray": Peer(
            "Ray Data",
            "ray_data",
            ["ray", opencv],
            False,
            _around(
                each_core | {"batches_a_task": 1}, more[0], {"batches_a_task": 2}, {"batches_a_task": None}
            ),
            environment=_RAY_ENVIRONMENT,
            needs_namespace=True,
        ),
        "opencv": Peer("Bare OpenCV loop", "opencv_loop", [opencv], False, _around(each_core, *more)),
    }
