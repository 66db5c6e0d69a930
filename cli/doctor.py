"""`feedline doctor`: what this machine can run, found by trying it."""

from __future__ import annotations

import platform
import re
from importlib import metadata

import typer

from ..protocol.messages import GpuShare
from ..server.monitoring.text import printable
from ..system.device_names import describe_size, memory_limit
from .options import usable_cores

_LIBRARIES = re.compile(r"numpy|pillow|torch|torchvision|mxnet.*|cupy.*")
# The libraries that each kind of data needs, by the extra that installs them.
_EXTRAS = {
    "tables": ["pyarrow"],
    "text": ["huggingface-hub", "tokenizers"],
    "video": ["av"],
    "audio": ["soundfile", "soxr"],
    "s3": ["aiohttp", "fsspec", "s3fs", "yarl"],
}


def doctor() -> None:
    """Show the extras, the image decoders and the GPUs, and check each GPU against the CPU."""
    from ..gpu import driver
    from ..gpu.errors import DeviceError
    from ..gpu.probe import probe

    limit, healthy = memory_limit(), True
    _describe_host()
    try:
        gpus = driver.list_gpus()
    except DeviceError as error:
        _say("GPUs", f"none, as {error}")
        _say("Self-check", "not run, as it needs a GPU")
        return
    _say("GPU memory", f"at most {describe_size(limit)} for each job")
    for index, gpu in enumerate(gpus):
        _say(f"cuda:{index}", f"{gpu.name}, {describe_size(gpu.memory_bytes)}, capability {gpu.capability}")
        try:
            _say("Self-check", f"passed: {probe(GpuShare(index, limit))}")
        except DeviceError as error:
            healthy = False
            _say("Self-check", f"FAILED: {error}")
    if not healthy:
        raise typer.Exit(1)


def _describe_host() -> None:
    from ..transforms.backends.choice import (
        describe_backend,
        missing_decoders_reason,
        missing_native_reason,
        vector_levels,
    )

    installed = {str(each.name).lower().replace("_", "-"): each for each in metadata.distributions()}
    version = installed["feedline"].version if "feedline" in installed else "not installed"
    _say("Feedline", f"{version}, on Python {platform.python_version()}, with {usable_cores()} cores")
    names = sorted(filter(_LIBRARIES.fullmatch, installed))
    _say("Libraries", ", ".join(f"{name} {metadata.version(name)}" for name in names))
    for extra, needed in _EXTRAS.items():
        if missing := [name for name in needed if name not in installed]:
            _say(f"Extra {extra}", f'lacks {", ".join(missing)}: in a clone, run pip install ".[{extra}]"')
        else:
            _say(f"Extra {extra}", ", ".join(f"{name} {metadata.version(name)}" for name in needed))
    _say("Decoder", describe_backend())
    if reason := missing_native_reason() or missing_decoders_reason():
        _say("Missing", reason)
    _say("Vector levels", ", ".join(vector_levels()) or "none")


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<15}{printable(finding)}", flush=True)
