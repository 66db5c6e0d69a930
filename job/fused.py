"""A recognised dataset: flat arrays of paths and labels, and the plans that its transform became."""

from __future__ import annotations

import io
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..sources.paths import PathTable
from ..transforms.compose import Transform
from ..transforms.deferred import stack_deferred
from ..transforms.inputs import Files, Inputs
from ..transforms.pillow_decode import open_as_torchvision
from ..transforms.plan import Allocate, Plan
from ..transforms.program import Array
from ..transforms.randomness import Draws, current_draws, sample_scope
from .blame import blame

# Turns a plan's result into the type that the steps it replaces would have returned.
Wrap = Callable[[Array], Any]


def as_array(result: Array) -> Array:
    return result


def as_pillow_image(result: Array) -> Image.Image:
    return Image.fromarray(result)


def as_tensor(result: Array) -> Any:
    import torch  # Only a job that asks for single samples pays for this.

    return torch.from_numpy(result)


@dataclass(frozen=True)
class Stretch:
    """Fused steps that follow user code, which may hand them anything."""

    plan: Plan
    wrap: Wrap
    as_written: tuple[Transform, ...]

    def __call__(self, image: Any) -> Any:
        if isinstance(image, Image.Image) and image.mode in ("RGB", "L"):
            result = self.plan(image)
            return self.wrap(result) if isinstance(result, np.ndarray) else result
        for step in self.as_written:
            image = step(image)
        return image


@dataclass(frozen=True)
class Pipeline:
    """What happens to a file: `plan` runs as it is decoded, then `wrap`, then each of `rest`."""

    plan: Plan
    wrap: Wrap
    rest: tuple[Transform, ...] = ()


@dataclass(frozen=True, eq=False)
class FusedDataset:
    files: PathTable
    labels: NDArray[np.int64] | list[Any]  # A list if they are not all plain ints.
    pipeline: Pipeline
    target_transform: Transform | None = None
    as_torchvision: bool = False  # Decode odd and damaged files as torchvision does.

    def __len__(self) -> int:
        return len(self.files)

    @property
    def stacks(self) -> bool:
        """Whether `batch` can be used: default collation would give stacked images and int64 labels."""
        return (
            self._is_all_fused
            and self.pipeline.wrap is not as_pillow_image
            and self.pipeline.plan.output_size() is not None
            and isinstance(self.labels, np.ndarray)
        )

    @property
    def _is_all_fused(self) -> bool:
        return not self.pipeline.rest and self.target_transform is None

    def batch(
        self, indices: Sequence[Any], key: int, positions: Sequence[int], *, allocate: Allocate, defer: bool
    ) -> list[Any]:
        """`[images, labels]`, the images in `allocate`'s memory. With `defer` they may be a Deferred."""
        if not self.stacks:
            raise ValueError("this dataset's samples do not stack: collate the result of samples()")
        rows = self._rows(indices, positions)
        plan, inputs, draws = self.pipeline.plan, self._inputs(rows, indices), Draws(key, positions)
        images = (
            stack_deferred(plan, inputs, draws, allocate) if defer else plan.stack(inputs, draws, allocate)
        )
        return [images, np.asarray(self.labels)[rows]]

    def samples(self, indices: Sequence[Any], key: int, positions: Sequence[int]) -> list[Any]:
        """`(image, label)` pairs, in the types that the original dataset gives."""
        rows = self._rows(indices, positions)
        labels = self.labels
        targets = labels[rows].tolist() if isinstance(labels, np.ndarray) else [labels[row] for row in rows]
        inputs, pipeline = self._inputs(rows, indices), self.pipeline
        if self._is_all_fused and pipeline.wrap is not as_pillow_image:
            images = map(pipeline.wrap, pipeline.plan.run(inputs, Draws(key, positions)))
            return list(zip(images, targets, strict=True))

        samples = []
        for slot, target in enumerate(targets):
            try:
                with sample_scope(key, positions[slot]):
                    image = self._load(inputs.part(slice(slot, slot + 1)))
                    for stage in pipeline.rest:
                        image = stage(image)
                    if self.target_transform is not None:
                        target = self.target_transform(target)
            except Exception as error:
                blame(error, indices[slot], self.files[rows[slot]])
                raise
            samples.append((image, target))
        return samples

    def _load(self, one: Inputs) -> Any:
        plan, wrap = self.pipeline.plan, self.pipeline.wrap
        if wrap is not as_pillow_image or not self.as_torchvision:
            return wrap(plan.run(one, current_draws())[0])
        # User code may read the image's `info`, for its EXIF data say, so that must be what it always was.
        assert isinstance(one.items, Files)
        data = one.items.read(0)
        if not data.startswith(b"\xff\xd8"):
            return plan(open_as_torchvision(data))
        info = Image.open(io.BytesIO(data)).info
        image = wrap(plan.run(Inputs([data], as_torchvision=True), current_draws())[0])
        image.info = info
        return image

    def _rows(self, indices: Sequence[Any], positions: Sequence[int]) -> NDArray[np.int64]:
        if len(indices) != len(positions):
            raise ValueError(f"got {len(indices)} indices but {len(positions)} positions")
        count, rows = len(self), []
        for index in indices:
            try:
                row = operator.index(index)
                if not -count <= row < count:
                    raise IndexError(f"index {row} is out of range for {count} samples")
            except (TypeError, IndexError) as error:
                blame(error, index)
                raise
            rows.append(row % count)
        return np.array(rows, np.int64)

    def _inputs(self, rows: NDArray[np.int64], indices: Sequence[Any]) -> Inputs:
        offsets = self.files.offsets
        return Inputs(
            Files(self.files.blob, offsets[rows], offsets[rows + 1]),
            as_torchvision=self.as_torchvision,
            on_error=lambda error, slot: blame(error, indices[slot], self.files[rows[slot]]),
        )
