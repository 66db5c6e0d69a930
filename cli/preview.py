"""`feedline preview`: what a pipeline does to samples, through the same path as a loader."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from ..server.monitoring.text import printable
from .options import ScaledDecodeOption
from .source import MEDIA_HELP, open_images_or_videos, training_recipe


def preview(
    source: Annotated[
        str,
        typer.Argument(help=f"{MEDIA_HELP} Or a dataset as module:attribute."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG file to write.")] = Path(
        "preview.png"
    ),
    transform: Annotated[
        str | None,
        typer.Option(help="For files, as module:attribute. Default: the ImageNet training recipe."),
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=256, help="Rows: different samples.")] = 6,
    draws: Annotated[int, typer.Option(min=1, max=64, help="Columns: augmentations of each.")] = 6,
    seed: Annotated[int, typer.Option(help="Chooses the samples and the draws.")] = 0,
    scaled_decode: ScaledDecodeOption = False,
) -> None:
    """Write a PNG sheet of augmented samples. A clip is shown as four of its frames."""
    from ..compiler.explain.scaled_decode import scaling_notes
    from ..compiler.jobs import compile_job
    from ..job.batch_maker import BatchMaker
    from ..job.seeding import derive, seed_globals
    from ..job.spec import BatchRequest, Job
    from ..samplers.plain import seeded_permutation
    from .sheet import draw_sheet

    if output.suffix.lower() != ".png":
        raise ValueError(f"--output must name a .png file, not {str(output)!r}")
    dataset = _open_dataset(source, transform)
    key = derive(seed)
    rows = sorted(list(seeded_permutation(len(dataset), key))[:samples])
    job, notes = compile_job(Job("numpy", dataset, collate_fn=list, seeded=True, scaled_decode=scaled_decode))
    seed_globals(key)
    _, loaded = BatchMaker(job).fetch(
        BatchRequest(0, key, key, 0, [row for row in rows for _ in range(draws)])
    )
    draw_sheet(loaded, dataset, columns=draws).save(output)
    print("\n".join(printable(str(note)) for note in [*notes, *scaling_notes(job)]))
    print(f"Wrote {printable(str(output))}: {draws} draws each of samples {rows}, from the top.")


def _open_dataset(source: str, transform: str | None) -> Any:
    from .. import transforms

    is_pattern = ":" not in source and source.lower().endswith((".rec", ".tar"))
    if is_pattern or "://" in source or os.path.exists(os.path.expanduser(source)):
        recipe = _look_up(transform) if transform else training_recipe(transforms)
        return open_images_or_videos(source, recipe)
    if ":" not in source:
        raise ValueError(f"{source!r} is neither a folder nor a dataset named as module:attribute")
    if transform:
        raise ValueError("--transform is for files: a dataset has its own")
    dataset = _look_up(source)
    if callable(dataset) and (isinstance(dataset, type) or not hasattr(dataset, "__getitem__")):
        dataset = dataset()
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ValueError(f"{source} is a {type(dataset).__name__}, not a dataset with a length and indexing")
    if not len(dataset):
        raise ValueError(f"{source} is empty")
    return dataset


def _look_up(name: str) -> Any:
    """The object named as module:attribute. The module may be in the working folder, or be a file's path."""
    module, _, attributes = name.rpartition(":")
    if not module or not attributes:
        raise ValueError(f"{name!r} must be written as module:attribute")
    is_file = module.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    try:
        namespace = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except ModuleNotFoundError as error:
        raise ValueError(f"cannot import {module}: {error}") from error
    try:
        return attrgetter(attributes)(SimpleNamespace(**namespace))
    except AttributeError:
        raise ValueError(
            f"{module} has no {attributes!r}. It must exist on import, outside `if __name__ == '__main__'`"
        ) from None
