"""`feedline pack`: a dataset as one RecordIO file, with its JPEGs made quicker to crop."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from ..server.monitoring.text import printable
from .options import usable_cores
from .source import SOURCE_HELP, open_source
from .terminal import console, progress_bar, unwinding_on_sigterm

if TYPE_CHECKING:
    from ..sources import ImageFolder, RecordIO, TarShards

_LONGEST_JPEG_SIDE = 65_500
_LARGEST_WITH_FRACTIONS = 2**23  # Above this, float32 holds only whole numbers, and soon not all of those.


def pack(
    source: Annotated[str, typer.Argument(metavar="SRC", help=f"{SOURCE_HELP} Or a URL.")],
    destination: Annotated[
        str, typer.Argument(metavar="DEST.rec", help="Its .idx and .classes.json go beside it.")
    ],
    max_side: Annotated[
        int | None,
        typer.Option(min=1, max=_LONGEST_JPEG_SIDE, help="Shrink images whose longer side is over this."),
    ] = None,
    quality: Annotated[int, typer.Option(min=1, max=100, help="The JPEG quality of shrunk images.")] = 95,
    image_root: Annotated[
        str | None, typer.Option(help="What a list's paths start from. Default: the list's folder.")
    ] = None,
    path_column: Annotated[str | None, typer.Option(help="The name of a table's column of paths.")] = None,
    label_column: Annotated[str | None, typer.Option(help="The name of a table's column of labels.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Leave out, and name, images that cannot be decoded.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing DEST.")] = False,
) -> None:
    """Write a dataset as RecordIO that loads faster, with the same pixels."""
    from PIL import Image

    from ..sources import RecordIO
    from ..sources.formats.recordio import image_record
    from ..transforms.backends.choice import missing_native_reason
    from .pack_files import checked_destination, record_files
    from .pack_images import Sizes, prepare_all

    path = checked_destination(destination, overwrite)
    dataset = open_source(source, image_root=image_root, path_column=path_column, label_column=label_column)
    if isinstance(dataset, RecordIO) and os.path.realpath(path) in map(os.path.realpath, dataset.files):
        raise ValueError(f"{path} is being read: pack to another name")
    _require_exact_labels(dataset)
    errors = console(stderr=True)
    if reason := missing_native_reason():
        errors.print(f"JPEGs are stored as they are. {reason}")
    sizes, outcomes = Sizes(), Counter[str]()

    with unwinding_on_sigterm(), ExitStack() as stack:
        # A command has no other way to lift Pillow's limit. Feedline's own still holds.
        stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
        writer = stack.enter_context(record_files(path, dataset.classes))
        advance = stack.enter_context(progress_bar("Packing", len(dataset), errors))
        results = prepare_all(dataset._encoded, max_side, quality, threads or usable_cores())
        for row, result in enumerate(stack.enter_context(closing(results))):
            advance(1)
            if isinstance(result, Exception):
                fault = f"cannot decode {dataset._encoded.name(row)}: {result}"
                if not skip_damaged:
                    raise OSError(f"{fault}\nMend or remove it, or pass --skip-damaged") from result
                errors.print(printable(f"Skipped: {fault}"))
                continue
            data, outcome = sizes.choose(result)
            key = outcomes.total()
            try:
                writer.write(key, image_record(data, dataset.labels[row], key))
            except ValueError as error:
                raise ValueError(f"cannot pack {dataset._encoded.name(row)}: {error}") from None
            outcomes[outcome] += 1
        if not outcomes:
            raise ValueError("no image in SRC can be decoded")

    count = outcomes.total()
    outcomes["skipped"] = len(dataset) - count
    print(
        f"Wrote {printable(str(path))}: {count:,} images, {filesize.decimal(writer.size)}, "
        f"{writer.size / sizes.before - 1:+.1%} on the originals "
        f"({', '.join(f'{number:,} {outcome}' for outcome, number in outcomes.most_common() if number)})."
    )


def _require_exact_labels(dataset: ImageFolder | RecordIO | TarShards) -> None:
    """Raise if float32 would cost a label more than the last digits of its fraction."""
    import numpy as np

    if dataset.labels.dtype not in (np.int64, np.float64):  # Vectors are float32 already.
        return
    labels = dataset.labels
    with np.errstate(over="ignore"):
        is_rounded = labels.astype(np.float32).astype(np.float64) != labels
    if (inexact := is_rounded & (abs(labels) > _LARGEST_WITH_FRACTIONS)).any():
        row = int(inexact.argmax())
        raise ValueError(
            f"the label of {dataset._encoded.name(row)}, {labels[row]}, would be rounded: RecordIO "
            f"keeps labels as float32, so keep them below {_LARGEST_WITH_FRACTIONS:,}"
        )
