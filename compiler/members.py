"""Makes a reader from a dataset's fields and the transforms that it and the views over it apply."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, cast

import numpy as np

from ..compat.compose_hooks.chains import UnfusedTail
from ..job.reader import Reader
from ..job.report import Note, Outcome
from ..transforms.compose import Compose, Transform
from ..transforms.core.program import Layout, Size
from .dataset_spec import DatasetSpec
from .explain.composes import describe
from .explain.definitions import as_written_by
from .option_watch import OptionWatch
from .provenance import Unfusable
from .readers.columns import Column
from .readers.members import ImageArray, ImageFiles, ImageReader, SampleMap, TableReader
from .readers.pipeline import FusedSegment, Kind, Pipeline
from .segments.builder import compile_chain, name_of
from .segments.check import first_unlike, longest_checked
from .segments.library_draws import LibraryDraws, OwnCall, calls_of, compiled_from, starting_with

Maps = tuple[SampleMap, ...]  # In the order in which they run.


class MemberCompiler:
    """Makes the reader for each member: a dataset that holds samples, as opposed to a view of others."""

    def __init__(self, collated: bool, by_position: bool, options: OptionWatch) -> None:
        self._collated, self._by_position, self._options = collated, by_position, options
        # A thousand folders in one ConcatDataset usually share one transform.
        self._chains: dict[tuple[Any, ...], tuple[Pipeline, list[Note]]] = {}

    def compile(self, spec: DatasetSpec, maps: Maps) -> tuple[Reader, list[Note]]:
        # A map of bare images may return a tuple, which the next map takes for a sample's fields.
        on_image = maps[:1] if spec.bare else tuple(takewhile(lambda each: each.first_only, maps))
        if isinstance(spec.first, ImageFiles) and spec.first.fields:
            on_image = ()  # A dict has no first field, so every map takes all of it.
            if decode := spec.first.fields.decode:
                maps = SampleMap(decode, first_only=False), *maps
        later = maps[len(on_image) :]
        transforms = [] if spec.transform is None else [spec.transform]
        transforms += [each.function for each in on_image]

        first, kind = spec.first, spec.kind
        is_plain_array = isinstance(first, Column) and kind is not Kind.PILLOW
        if isinstance(first, Column) and is_plain_array and not transforms:
            return self._table(first, spec, later), [Note(Outcome.FUSED, "gathering")]
        if kind is None:
            raise Unfusable("Feedline fuses no transform of tensors that it did not make")
        images = _image_array(first, kind) if isinstance(first, Column) else first
        pipeline, notes = self._chain(transforms, kind, images, self._collated and not later)
        if isinstance(first, Column) and is_plain_array:
            _require_use_for(pipeline, first, notes)

        if spec.target_transform is not None:
            notes = [*notes, as_written_by(spec.target_transform, "target_transform")]
        notes = notes + [as_written_by(one.function, name_of(one.function), _why_later(one)) for one in later]
        gives_arrays = kind is Kind.ARRAY
        return ImageReader(images, spec.others, pipeline, spec.target_transform, later, gives_arrays), notes

    def _table(self, first: Column, spec: DatasetSpec, maps: Maps) -> TableReader:
        table = TableReader((first, *cast("tuple[Column, ...]", spec.others)))
        if maps:
            raise Unfusable(f"{name_of(maps[0].function)} takes the whole sample: use transform_first")
        if spec.bare:
            raise Unfusable("it is one array, with no transform")
        if not self._collated:
            raise Unfusable("it has no transform, and the default collation is not in use")
        if not table.stacks:
            raise Unfusable("it has no transform, and a field that is not an array of a common number type")
        return table

    def _chain(
        self, transforms: list[Transform], kind: Kind, images: ImageFiles | ImageArray, stacked: bool
    ) -> tuple[Pipeline, list[Note]]:
        key = (kind, images.size, images.channels, stacked, *map(id, transforms))
        if key not in self._chains:
            start = "reading, decoding" if isinstance(images, ImageFiles) else "gathering"
            given = kind, start, images.size, images.channels
            try:
                transform = Compose(transforms) if len(transforms) > 1 else next(iter(transforms), None)
            except (TypeError, ValueError) as error:
                raise Unfusable(f"its transforms do not fit together: {error}") from None
            if self._by_position:
                self._chains[key] = compile_chain(transform, *given, first_unlike)
            else:
                self._chains[key] = _compile_with_library_draws(transforms, *given, stacked)
            self._options.value_of(tuple(transforms))
        return self._chains[key]


def _compile_with_library_draws(
    transforms: Sequence[Transform], kind: Kind, start: str, size: Size | None, channels: int, stacked: bool
) -> tuple[Pipeline, list[Note]]:
    """`compile_chain` for a loader with no seed, whose draws and bits must be the library's.

    `stacked` says that the last transform's results go straight to the default collation.
    """
    leaves = [leaf for transform in transforms for leaf in calls_of(transform)]
    empty = starting_with(kind, channels, LibraryDraws(exact=True), size=size)
    if stacked:
        segment, why = longest_checked(empty, leaves, keeps_memory_order=False)
        stacked = len(segment.originals) == len(leaves)
    if not stacked:
        segment, why = longest_checked(empty, leaves, keeps_memory_order=True)
    left = leaves[len(segment.originals) :]
    rest = tuple(leaf.as_written if type(leaf) is OwnCall else leaf for leaf in left)
    notes = [segment.note(start), *describe(rest, exact=True, kind=segment.kind, why=why)]
    plan = compiled_from(segment, keeps_memory_order=not stacked).plan
    return Pipeline(plan, segment.kind, (UnfusedTail(rest),) if rest else ()), notes


def _image_array(column: Column, kind: Kind) -> ImageArray:
    dtype, shape = column.values.dtype, column.values.shape[1:]
    is_image = shape[2:] in ((1,), (3,)) or (len(shape) == 2 and kind is not Kind.NDARRAY)
    if dtype != np.uint8 or not is_image or 0 in shape:
        raise Unfusable(f"its items are {dtype} of shape {shape}, not uint8 HWC images with 1 or 3 channels")
    return ImageArray(column)


def _require_use_for(pipeline: Pipeline, column: Column, notes: list[Note]) -> None:
    plan, makes_pillow_images = pipeline.plan, pipeline.kind is Kind.PILLOW
    has_segment = any(isinstance(stage, FusedSegment) for stage in pipeline.rest)
    if pipeline.rest and not (plan.steps or makes_pillow_images or has_segment):
        raise Unfusable(f"no step can be fused ({notes[1]})")
    if column.values.ndim == 3 and plan.output_layout() is Layout.HWC and not makes_pillow_images:
        raise Unfusable("its images have no channel axis, and no fused step gives them one")


def _why_later(function: SampleMap) -> str:
    return "it follows a function of the whole sample" if function.first_only else "it takes the whole sample"
