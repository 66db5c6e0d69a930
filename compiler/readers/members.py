"""The readers that hold a fused dataset's samples: images with a plan, plain arrays, or anything else."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...compat.torchvision.array_steps import ArrayConversion, yielded
from ...job import progress
from ...job.batch_maker import LooseFields
from ...job.blame import blame
from ...job.reader import Output, Reader, RowSelection
from ...job.scopes import DrawScope
from ...protocol.memory import Allocate, aligned_empty
from ...sources.dataset import map_sample
from ...sources.sample_loop import load_each
from ...sources.storage.base import LocalStorage
from ...sources.storage.byte_source import ByteSource, Read, Rows, WholeFiles
from ...transforms.backends.choice import open_images
from ...transforms.compose import Transform
from ...transforms.core.deferred import stack_deferred
from ...transforms.core.drawn import Rewind
from ...transforms.core.plan import Plan, with_info
from ...transforms.core.program import Size
from ...transforms.core.randomness import Draws, current_draws
from ...transforms.decode.inputs import Arriving, Decoder, Files, Gathered, Inputs, TorchvisionDecoder
from ...transforms.decode.pillow_decode import open_as_torchvision
from ...transforms.decode.pillow_source import pillow_image_of
from .bucket_plans import BucketPlans
from .columns import Column, RecordLabels
from .pipeline import WRAPS, Kind, Pipeline


@dataclass(frozen=True)
class SampleMap:
    """A function that a view applies to each sample, or to its first field, by Gluon's rules."""

    function: Callable[..., Any]
    first_only: bool

    def __call__(self, sample: Any) -> Any:
        return map_sample(self.function, sample, first_only=self.first_only)


class Fields(NamedTuple):
    """The rest of each sample, where that is a dict with its image under `key`."""

    key: str
    read: Callable[[Rows], Sequence[Callable[[], dict[str, Any]]]]
    decode: Callable[[dict[str, Any]], dict[str, Any]] | None


@dataclass(slots=True)
class _ReadWithFields:
    """The read of an image, which carries that of its sample's other fields."""

    image: Read
    fields: Callable[[], dict[str, Any]]

    def __call__(self) -> bytes | memoryview:
        return self.image()


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """A dataset's encoded images, and how to decode them."""

    source: ByteSource
    decoder: Decoder
    channels: int = 3
    fields: Fields | None = None
    size = None

    def __len__(self) -> int:
        return len(self.source)

    def started(self, selection: RowSelection) -> RowSelection:
        """`selection` with every read under way, unless native code is to read the files itself."""
        source = self.source
        is_native = isinstance(source, WholeFiles) and type(source.storage) is LocalStorage
        if selection.reads is not None or (is_native and self.fields is None):
            return selection
        reads = source.read(selection.rows) if len(selection) else ()
        if reads and self.fields:  # These come second, so that they can share the images' reads.
            reads = list(map(_ReadWithFields, reads, self.fields.read(selection.rows)))
        return replace(selection, reads=reads)

    def dicts(self, selection: RowSelection) -> Iterator[dict[str, Any]]:
        """Each sample's other fields. They are decoded in turn, as users' code may have to shrink them."""
        for at, read in enumerate(self.started(selection).reads):
            try:
                yield read.fields()
            except Exception as error:
                self.blame(error, selection, at)
                raise

    def inputs(self, selection: RowSelection) -> Inputs:
        items: Files | Arriving
        if (reads := self.started(selection).reads) is not None:
            items = Arriving(reads)
        else:
            assert isinstance(self.source, WholeFiles)
            paths = self.source.paths
            items = Files(paths.blob, paths.offsets[selection.rows], paths.offsets[selection.rows + 1])
        return Inputs(items, self.channels, self.decoder, lambda error, at: self.blame(error, selection, at))

    def blame(self, error: Exception, selection: RowSelection, at: int) -> None:
        blame(error, selection.index(at), self.source.name(int(selection.rows[at])))


@dataclass(frozen=True, eq=False)
class ImageArray:
    """A dataset's images that are decoded in memory already."""

    column: Column  # uint8: (images, height, width), or with a last axis of 1 or 3 channels.

    def __len__(self) -> int:
        return len(self.column)

    @property
    def size(self) -> Size:
        _, height, width, *_ = self.column.values.shape
        return height, width

    @property
    def channels(self) -> int:
        values = self.column.values
        return 1 if values.ndim == 3 else int(values.shape[3])

    def inputs(self, selection: RowSelection) -> Inputs:
        values = self.column.values
        return Inputs(
            Gathered(values[..., None] if values.ndim == 3 else values, selection.rows),
            self.channels,
            on_error=lambda error, at: self.blame(error, selection, at),
        )

    def blame(self, error: Exception, selection: RowSelection, at: int) -> None:
        blame(error, selection.index(at))


class Speculator:
    """Loads a batch's images at once, although users' code runs between one image's draws and the next's.

    That code may draw from the same global generators, but seldom does. So the images are made ahead as if it
    did not. When an image is due, its draws are made again, and it is used if they are the same.
    """

    def __init__(self) -> None:
        self._user_code_draws = False  # Once users' code has drawn, making images ahead would be wasted.

    def images(self, reader: ImageReader, selection: RowSelection) -> Iterator[Any]:
        """As each image is yielded, the generators are where loading it as written would leave them."""
        plan, load, done = reader.pipeline.plan, reader._load, 0
        for image, drawn in [] if self._user_code_draws else _made_ahead(reader, selection):
            done += 1
            try:
                values = plan.recorder.draw_now(drawn[0]) if drawn else None
            except ValueError as error:
                reader.images.blame(error, selection, done - 1)
                raise
            if values is None or values == drawn[1]:
                yield image
                continue
            self._user_code_draws = True
            draws = Draws(None, (0,), recorded=[[value] for value in values])
            yield from load(selection.part(slice(done - 1, done)), draws)
            break
        for one in selection.part(slice(done, None)).one_by_one():
            yield from load(one, Draws(one.key, one.positions))


def _made_ahead(reader: ImageReader, selection: RowSelection) -> list[tuple[Any, Any]]:
    """Each image, with its size and draws if it drew. The generators are left as they were."""
    draws, rewind = Draws(None, selection.positions, log=[]), Rewind()
    try:
        with suppress(Exception):  # It is raised again in its turn, after the samples before it have drawn.
            images = reader._load(selection, draws)
            return list(zip(images, draws.log or [None] * len(images), strict=True))
        return []
    finally:
        if reader.pipeline.plan.draws_in_turn:
            rewind()


@dataclass(frozen=True, eq=False)
class ImageReader(Reader):
    """Reads images through a pipeline. A sample is `(image, *columns)`, a dict, or a bare image."""

    images: ImageFiles | ImageArray
    columns: tuple[Column | RecordLabels, ...]
    pipeline: Pipeline
    target_transform: Transform | None = None
    maps: tuple[SampleMap, ...] = ()
    gives_arrays: bool = False  # Whether the dataset hands its transform a NumPy array, as Feedline's do.
    _speculator: Speculator = field(default_factory=Speculator, repr=False)

    @property
    def stacks(self) -> bool:
        return (
            self._is_all_fused
            and self._gives_one_shape(self.plan_for(None))
            and self.pipeline.kind is not Kind.PILLOW
            and (bool(self.columns) or self.key is not None)
            and all(column.stacks for column in self.columns)
        )

    @property
    def key(self) -> str | None:
        """The image's key, if the samples are dicts."""
        return self.images.fields.key if isinstance(self.images, ImageFiles) and self.images.fields else None

    @property
    def has_loose_fields(self) -> bool:
        return self.key is not None

    @property
    def sources(self) -> Sequence[ByteSource]:
        return (self.images.source,) if isinstance(self.images, ImageFiles) else ()

    def with_sources(self, wrap: Callable[[Any, Any], Any]) -> Reader:
        if not isinstance(files := self.images, ImageFiles):
            return self
        decoding = None if self.hands_on_file_info else (files.decoder, files.channels)
        return replace(self, images=replace(files, source=wrap(files.source, decoding)))

    def started(self, selection: RowSelection) -> RowSelection:
        return self.images.started(selection) if isinstance(self.images, ImageFiles) else selection

    @property
    def _is_all_fused(self) -> bool:
        return not self.pipeline.rest and self.target_transform is None and not self.maps

    @property
    def has_one_shape(self) -> bool:
        return self._gives_one_shape(self.pipeline.plan)

    def _gives_one_shape(self, plan: Plan) -> bool:
        images = self.images
        return plan.output_size(images.size) is not None and plan.output_channels(images.channels) is not None

    @cached_property
    def buckets(self) -> BucketPlans | None:
        return BucketPlans.of(self.pipeline.plan) if isinstance(self.images, ImageFiles) else None

    def plan_for(self, inputs: Inputs | None) -> Plan:
        """The plan that stacks these images. With None, one that is like the plan of any batch."""
        return self.pipeline.plan if self.buckets is None else self.buckets.for_batch(inputs)

    @property
    def hands_on_file_info(self) -> bool:
        """Whether users' code gets Pillow images as torchvision opens them, each with its file's `info`."""
        decoder = self.images.decoder if isinstance(self.images, ImageFiles) else None
        return isinstance(decoder, TorchvisionDecoder) and self.pipeline.kind is Kind.PILLOW

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        images = self.stack(self.images.inputs(selection), Draws(selection.key, selection.positions), output)
        return [images, *self.others(selection, output.allocate)]

    def others(self, selection: RowSelection, allocate: Allocate) -> list[Any]:
        """The batch's fields after its images."""
        if isinstance(self.images, ImageFiles) and self.key is not None:
            return [LooseFields(self.key, list(self.images.dicts(selection)))]
        return [column.stack(selection.rows, allocate) for column in self.columns]

    def stack(self, inputs: Inputs, draws: Draws, output: Output) -> Any:
        plan, size = self.plan_for(inputs), self.images.size
        if output.defer:
            return stack_deferred(plan, inputs, draws, output.allocate, size)
        return plan.stack(inputs, draws, output.allocate, size)

    def samples(self, selection: RowSelection) -> list[Any]:
        draws = Draws(selection.key, selection.positions)
        if len(selection) < 2 or self._is_all_fused or (selection.key is not None and self.has_one_shape):
            return self._finished(selection, self._load(selection, draws), draws)
        if self.has_one_shape and not self.hands_on_file_info:
            images = self._speculator.images(self, selection)
            return self._finished(selection, images, draws)
        # User code has yet to shrink these, and a batch of whole photographs may not fit in memory.
        return [self.samples(one)[0] for one in selection.one_by_one()]

    def _finished(self, selection: RowSelection, images: Iterable[Any], draws: Draws) -> list[Any]:
        fields: list[Iterable[Any]] = [column.items(selection.rows) for column in self.columns]
        images = map(yielded, images) if self.gives_arrays else images
        if isinstance(self.images, ImageFiles) and self.key is not None:
            fields = [self.images.dicts(selection)]
        elif self._is_all_fused:
            return list(zip(images, *fields, strict=True)) if fields else list(images)
        samples, begin_sample = [], progress.begin_sample.get()
        for at, (image, *others) in enumerate(zip(images, *fields, strict=True)):
            begin_sample(selection.positions[at])
            try:
                with DrawScope(selection.key, selection.positions[at]):
                    current_draws().calls.update(draws.calls)  # A step called again must draw afresh.
                    samples.append(self._finish(image, others))
            except Exception as error:
                self.images.blame(error, selection, at)
                raise
        return samples

    def _finish(self, image: Any, others: list[Any]) -> Any:
        with ArrayConversion() if self.gives_arrays else nullcontext():
            for stage in self.pipeline.rest:
                image = stage(image)
        if self.target_transform is not None:
            others[0] = self.target_transform(others[0])
        sample = (image, *others) if others else image
        if self.key is not None:
            sample = {**others[0], self.key: image}
        for function in self.maps:
            sample = function(sample)
        return yielded(sample) if self.gives_arrays else sample

    def _load(self, selection: RowSelection, draws: Draws) -> list[Any]:
        plan, wrap = self.pipeline.plan, WRAPS[self.pipeline.kind]
        if self.hands_on_file_info:
            return [self._load_with_info(one, draws) for one in selection.one_by_one()]
        inputs = self.images.inputs(selection)
        if self.has_one_shape:
            return list(map(wrap, plan.stack(inputs, draws, aligned_empty, self.images.size)))
        return list(map(wrap, plan.run(inputs, draws)))

    def _load_with_info(self, one: RowSelection, draws: Draws) -> Any:
        """Load one image with the `info` that torchvision gives it, where users' code may read EXIF data."""
        plan, inputs = self.pipeline.plan, self.images.inputs(one)
        rewind = Rewind() if plan.draws_in_turn else None
        try:
            with DrawScope(one.key, one.positions[0]):
                data = bytes(inputs.read(0))
                if not plan.steps:
                    image = open_as_torchvision(data)
                elif data.startswith(b"\xff\xd8"):
                    opened = open_images(replace(inputs, items=[data]))
                    pixels, info = plan.run_one(opened, 3, Image.open(io.BytesIO(data)).info)
                    image = with_info(pillow_image_of(pixels), info)
                else:
                    image = plan(open_as_torchvision(data))
                draws.calls = current_draws().calls  # The same for every sample.
        except Exception as error:
            if rewind and isinstance(error, OSError):  # As written, a damaged file fails before any draw.
                rewind()
            self.images.blame(error, one, 0)
            raise
        return image


@dataclass(frozen=True, eq=False)
class TableReader(Reader):
    """Reads rows of arrays that have no transform. Its samples are tuples."""

    columns: tuple[Column, ...]

    @property
    def stacks(self) -> bool:
        return all(column.stacks for column in self.columns)

    def batch(self, selection: RowSelection, output: Output) -> list[Any]:
        return [column.stack(selection.rows, output.allocate) for column in self.columns]

    def samples(self, selection: RowSelection) -> list[Any]:
        return list(zip(*(column.items(selection.rows) for column in self.columns), strict=True))

    def blocks(self, blocks: Sequence[Any]) -> list[Any]:
        """The batch in which each sample is several rows, chosen by a slice or a list."""
        return [np.stack(list(map(column.block, blocks))) for column in self.columns]


@dataclass(frozen=True, eq=False)
class UnfusedReader(Reader):
    """Reads a dataset as written, in a concatenation whose other datasets are fused."""

    dataset: Any
    maps: tuple[SampleMap, ...]

    def samples(self, selection: RowSelection) -> list[Any]:
        def load(at: int) -> Any:
            sample = self.dataset[int(selection.rows[at])]
            for function in self.maps:
                sample = function(sample)
            return sample

        return load_each(selection, load)
