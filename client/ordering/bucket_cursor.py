"""The cursor over a `BucketSampler`, which needs no replay and chooses its own spares."""

from __future__ import annotations

from collections.abc import Iterator

from ...samplers.bucket_sampler import BucketSampler, GlobalStep
from ...samplers.sampling import Sampling
from ...state.checksums import checksum
from ...streams.checkpoints import ReplayError
from .checkpoint import Progress
from .sampler_cursor import SPARES, GlobalBatch, SamplerCursor


def cursor_class(sampling: Sampling) -> type[SamplerCursor]:
    is_bucketed = getattr(type(sampling.source), "__iter__", None) is BucketSampler.__iter__
    return BucketCursor if is_bucketed and sampling.batched else SamplerCursor


class BucketCursor(SamplerCursor):
    """A cursor that takes its batches, and their spare indices, from a `BucketSampler`.

    Positions count the samples of all ranks, and a checksum covers only the latest batch.
    """

    def _open_source(self) -> None:
        self._epoch: int = self.sampling.source.epoch
        self._steps: Iterator[GlobalStep] = self.sampling.source.steps(self._epoch)

    def next_batch(self) -> GlobalBatch | None:
        sampler: BucketSampler = self.sampling.source
        if not self._has_pulled:
            self.origin, self._has_pulled = self.settled_origin(), True
            sampler.epoch = self._epoch + 1
        if (step := next(self._steps, None)) is None:
            return None
        spares = step.spares(SPARES) if self._needs_spares else None
        end = step.start + len(step.indices)
        return GlobalBatch(step.start, end, sampler.share_of(step), checksum(step.indices, 0), None, spares)

    def seek(self, progress: Progress, *, trust_state: bool, is_old: bool) -> list[GlobalBatch]:
        self.open()
        self._steps = self.sampling.source.steps(
            self._epoch, min((progress.position - 1, *progress.overtaken))
        )
        overtaken, end, reached = [], 0, 0
        while end < progress.position and (batch := self.next_batch()):
            end, reached = batch.end, batch.checksum
            overtaken += [batch] * (batch.start in progress.overtaken)
        if not trust_state and (end != progress.position or progress.checksum not in (None, reached)):
            raise ReplayError(
                "the BucketSampler's batches are not those of the checkpoint: give it the same sizes, "
                "batch_size, max_total, seed and buckets. Or pass trust_state=True to the loader to go on "
                "unchecked, which may repeat or miss samples"
            )
        return overtaken
