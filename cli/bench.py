"""`feedline bench`: the ImageNet training recipe on one dataset, through Feedline and through torch."""

from __future__ import annotations

import importlib
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress
from rich.table import Table

from ..gpu.pending import wait_for_devices
from ..server.monitoring.text import printable
from .options import KeyFileOption, ScaledDecodeOption, usable_cores
from .source import MEDIA_HELP, open_images_or_videos, training_recipe
from .terminal import console, unwinding_on_sigterm

_GENERATED_IMAGES = 100
_DEFAULT_SIZES = {"images": (64, 3200), "clips": (4, 64)}  # Of a batch, and of an epoch.
_FEEDLINE, _TORCH = "Feedline", "torch DataLoader"


def bench(
    path: Annotated[
        str | None,
        typer.Argument(help=f"{MEDIA_HELP} Default: generated images.", show_default=False),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Default: one a core.", show_default=False)
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: 64 images, or 4 clips.", show_default=False)
    ] = None,
    images: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Samples an epoch. A small dataset is repeated. Default: 3,200 images, or 64 clips.",
            show_default=False,
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Epochs for each loader, taken in turn.")] = 3,
    address: Annotated[str | None, typer.Option(help="Use this service, not a private pool.")] = None,
    key_file: KeyFileOption = None,
    worker_device: Annotated[str, typer.Option(help="Where Feedline decodes: cpu, cuda or auto.")] = "cpu",
    scaled_decode: ScaledDecodeOption = False,
) -> None:
    """Time the ImageNet training recipe on images or videos, beside torch's loader if it is installed."""
    from ..samplers.plain import seeded_permutation
    from ..sources import VideoFolder
    from ..sources.storage.redaction import redacted

    screen = console()
    with unwinding_on_sigterm(), ExitStack() as stack:
        if path is None:
            from .sample_images import write_sample_folder

            screen.print(
                f"No folder given: using {_GENERATED_IMAGES} generated JPEG images, not photographs."
            )
            path = stack.enter_context(tempfile.TemporaryDirectory(prefix="feedline-bench-"))
            write_sample_folder(Path(path), _GENERATED_IMAGES)
        dataset, loader_class, peer = _choose_libraries(path, screen.print)
        files, unit = ("videos", "clips") if isinstance(dataset, VideoFolder) else ("images", "images")
        batch_size, images = batch_size or _DEFAULT_SIZES[unit][0], images or _DEFAULT_SIZES[unit][1]
        shuffled = seeded_permutation(len(dataset), 0)
        shared = {
            "batch_size": batch_size,
            "sampler": list(itertools.islice(itertools.cycle(shuffled), images)),
            "num_workers": workers or usable_cores(),
        }
        added = {
            "address": address,
            "key_file": key_file,
            "worker_device": worker_device,
            "scaled_decode": scaled_decode,
        }
        ours = stack.enter_context(loader_class(dataset, **shared, **added))
        loaders = {_FEEDLINE: ours} | ({_TORCH: peer(**shared)} if peer else {})
        where = printable(redacted(path))
        screen.print(f"{len(dataset):,} {files} in {where}; epochs of {images:,}, batches of {batch_size}.")
        rates = _measure(loaders, images, rounds)
        screen.print(ours.explain(), soft_wrap=True)
    screen.print(_table(rates, unit))
    if _TORCH in rates:
        ratio = statistics.median(rates[_FEEDLINE]) / statistics.median(rates[_TORCH])
        screen.print(f"Feedline ran at {ratio:.1f} times the speed of torch's loader.")


def _choose_libraries(root: str, say: Callable[[str], None]) -> tuple[Any, Any, Any]:
    """The dataset, Feedline's loader class and a maker of torch's loader. They share a dataset of images."""
    from .. import transforms
    from ..client.loaders.numpy import DataLoader
    from ..sources import VideoFolder

    ours = open_images_or_videos(root, training_recipe(transforms))  # Its errors for a wrong folder say more.
    if isinstance(ours, VideoFolder):
        return ours, DataLoader, _torchcodec_loader(ours, say)
    if not os.path.isdir(os.path.expanduser(root)):
        say("torch's loader is left out, as torchvision reads only a local folder.")
        return ours, DataLoader, None
    try:
        torchvision = importlib.import_module("torchvision")
    except (ImportError, RuntimeError) as error:
        say(f"torch's loader is left out, as torchvision cannot be imported ({printable(str(error))}).")
        return ours, DataLoader, None
    from ..compat.torch import loader

    dataset = torchvision.datasets.ImageFolder(
        root, training_recipe(torchvision.transforms), allow_empty=True
    )
    return dataset, loader.DataLoader, _torchs_loader(dataset)


def _torchs_loader(dataset: Any) -> Callable[..., Any]:
    return partial(importlib.import_module("torch.utils.data").DataLoader, dataset)


def _torchcodec_loader(videos: Any, say: Callable[[str], None]) -> Callable[..., Any] | None:
    if videos.spans is not None or not os.path.isfile(videos.files[0]):
        say("torch's loader is left out, as it is timed only on whole local videos.")
        return None
    try:
        clips = _TorchcodecClips(videos)
        clips[0]  # torchcodec looks for FFmpeg only when it first opens a video.
    except (ImportError, RuntimeError, OSError, ValueError) as error:
        reason = printable(str(error).partition("\n")[0].removesuffix(" Likely causes:"))
        say(f"torch's loader is left out, as torchcodec and torchvision could not make a clip ({reason}).")
        return None
    say("torch's loader decodes with torchcodec.")
    return _torchs_loader(clips)


class _TorchcodecClips:
    """Clips like a `VideoFolder`'s, as torchcodec and torchvision make them."""

    def __init__(self, videos: Any) -> None:
        self._videos = videos
        self._decoder = importlib.import_module("torchcodec.decoders").VideoDecoder
        self._recipe = training_recipe(importlib.import_module("torchvision.transforms.v2"), on_tensors=True)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        videos = self._videos
        decoder = self._decoder(videos.files[index], num_ffmpeg_threads=1)
        offsets, last = range(0, videos.frames * videos.stride, videos.stride), len(decoder) - 1
        start = random.randint(0, max(last - offsets[-1], 0))
        frames = decoder.get_frames_at([min(start + offset, last) for offset in offsets])
        return self._recipe(frames.data), videos.labels[index]


def _measure(loaders: dict[str, Iterable[Any]], images: int, rounds: int) -> dict[str, list[float]]:
    """Samples a second, for each loader and round. A first, untimed epoch fills the page cache."""
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    with Progress(console=console(), refresh_per_second=4) as progress:
        warm_up = progress.add_task("warm-up", total=images)
        for _, labels in loaders[_FEEDLINE]:
            progress.advance(warm_up, len(labels))
        bars = {name: progress.add_task(name, total=images * rounds) for name in loaders}
        for _, (name, loader) in itertools.product(range(rounds), loaders.items()):
            wait_for_devices()
            began = time.perf_counter()
            for pixels, labels in loader:
                pixels.reshape(-1)[::1024].sum()  # Touch every page, as a trainer would.
                progress.advance(bars[name], len(labels))
            wait_for_devices()
            rates[name].append(images / (time.perf_counter() - began))
    return rates


def _table(rates: dict[str, list[float]], unit: str) -> Table:
    table = Table("loader")
    for heading in (f"{unit}/s (median)", "slowest", "fastest"):
        table.add_column(heading, justify="right")
    digits = int(unit == "clips")
    for name, measured in rates.items():
        table.add_row(
            name, *(f"{summary(measured):,.{digits}f}" for summary in (statistics.median, min, max))
        )
    return table
