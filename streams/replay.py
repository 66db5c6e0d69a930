"""Brings a stateful worker's new copy of a stream to the position where another copy stood.

It replays tasks, which must give the same checksum. A short replay starts from the stream's own saved state,
and a full one from the start of the pass. A short replay must also bring back the stream's variables, as what
a state leaves out, such as a shuffle buffer, need not show in those few tasks.
"""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..job.batch_maker import Fetched
from ..job.spec import BatchRequest, Job
from ..state.checksums import LOW_BITS, UNREADABLE
from ..state.own_state import OwnStates, Undo, epoch_of
from ..transforms.core import resampling_count
from .checkpoints import ATTRIBUTES, CUT_SHORT, Opening, Pass, ReplayError, Resume, WorkerCheckpoint
from .draws import StreamDraws, WorkerDraws
from .reader import StreamReader, begins_every_pass_from

log = logging.getLogger("feedline")

Load = Callable[[BatchRequest], Fetched]

_MAKE_IT_REPEAT = (
    "the same files in the same order, and random numbers from the global generators under seed="
)
_OR_TRUST = "Or pass trust_state=True to the loader to go on unchecked, which may repeat or miss samples"
_EXCUSED = (
    "the stream's items could not be checked against the checkpoint, which is of version 1 and has another "
    "checksum for resized or augmented images and for objects. It goes on from the same count of items"
)
_UNCHECKED = (
    "the stream goes on from its own state unchecked, as it gave other items when it was read again and the "
    "checkpoint, which is of version 1, holds too little to say why"
)
_MAX_DEPTH = 8


@dataclass
class Replay:
    """One attempt to bring a new copy of a stream to a worker checkpoint."""

    job: Job
    reader: StreamReader
    draws: StreamDraws
    resume: Resume
    request: BatchRequest  # The first that this copy gets, without its `resume`.
    about: Pass
    reload: Load
    on_replay: Callable[[int, int], None] | None
    opening: Opening | None = None  # Set if the stream is opened at the start of its pass.
    leaves_version_1: bool = False  # Set if the reader's checksum replaces a version 1 checkpoint's.
    _version_1: _Version1Check | None = None
    _left_out: Sequence[str] = ()  # The variables that the latest short replay did not bring back.

    def run(self) -> None:
        saved = self.resume.checkpoint
        if saved.ended:
            self.reader.close()
        elif saved.items or saved.tasks_since:
            if saved.about is not None and not saved.from_version_1:
                self._set_epoch(saved.about.dataset_epoch)
            with self.draws.replaying():
                self._resume_pass(saved)
        else:
            self._begin_pass(saved)

    def _resume_pass(self, saved: WorkerCheckpoint) -> None:
        if self.resume.trust_state or not (saved.tasks_since or saved.earlier):
            self._reach_unchecked(saved)
            return
        if saved.from_version_1:
            self._version_1 = _Version1Check(self.job, saved, self.resume.trainer_has_resampled)
        if self._reach_checked(saved):
            return
        if saved.from_version_1 and saved.earlier:
            self.draws.forget()
            self._reach_unchecked(saved)
            warnings.warn(_UNCHECKED, RuntimeWarning, stacklevel=1)
        elif saved.earlier:
            raise ReplayError(
                "the stream gave other items when it was read again, so nothing shows that its state_dict() "
                "holds all that decides them. Add what is missing, or make it repeatable: "
                f"{_MAKE_IT_REPEAT}. {_OR_TRUST}"
            )
        else:
            raise ReplayError(
                f"the stream gave other items when {saved.tasks_since:,} of its batches were replayed, so "
                "its place cannot be found again. Give it state_dict() and load_state_dict(), or make it "
                f"repeatable: {_MAKE_IT_REPEAT}. {_OR_TRUST}"
            )

    def _begin_pass(self, saved: WorkerCheckpoint) -> None:
        epoch = epoch_of(self.job.dataset)
        if saved.last_pass and not self.resume.trust_state and not self._forgets_breaks(saved):
            self._end_last_pass(saved.last_pass[0])
            # The copy is as that pass left it, so it needs no states.
            saved = WorkerCheckpoint(generators=saved.generators)
        self.draws.restore(saved.generators)
        self.opening = Opening(self.draws.at_opening(), None)

        def bring_up_to_date() -> None:
            """Set the epoch and seed again, as the loaded states are older than both."""
            self._set_epoch(epoch)
            if self.job.seeded and ATTRIBUTES in (saved.states or ()):
                self.draws.seed(self.about.base_seed)

        try:
            self._open(saved, once_loaded=bring_up_to_date)
        except Exception as error:
            raise _cannot_open(error) from error

    def _forgets_breaks(self, saved: WorkerCheckpoint) -> bool:
        """Whether the last pass was cut short, and the stream is of a kind that takes nothing from that."""
        states = saved.states or {}
        if CUT_SHORT not in states or "dataset" not in states:
            return False
        with self.draws.scope(self.about.key, "stream", 0):
            return begins_every_pass_from(self.job.dataset, states["dataset"])

    def _end_last_pass(self, last: WorkerCheckpoint) -> None:
        """Read the end of the pass before again, which brings back whatever that left in the stream."""
        assert last.about is not None
        request, about, then = self.request, self.about, last.about
        position = last.from_start.tasks_since * then.batch_size
        indices = [None] * then.batch_size if self.job.batched else None
        self.request = request._replace(
            key=then.key, base_seed=then.base_seed, position=position, indices=indices
        )
        self.about = then
        self.reader.draw_by_position(then.by_position)
        self._set_epoch(then.dataset_epoch)
        with self.draws.in_last_pass(then.base_seed, about.base_seed):
            is_reached = self._reach_checked(last)
            self.reader.close()
        self.request, self.about = request, about
        self.reader.draw_by_position(about.by_position)
        self._set_epoch(about.dataset_epoch)
        if not is_reached:
            raise ReplayError(
                f"the stream keeps {', '.join(then.unsaved)} from one epoch to the next, and reading the "
                "last epoch again did not bring that back. Save it in the stream's state_dict(), and make "
                f"the stream repeatable: {_MAKE_IT_REPEAT}. {_OR_TRUST}"
            )

    def _set_epoch(self, epoch: int | None) -> None:
        dataset = self.job.dataset
        if epoch is None or epoch_of(dataset) in (None, epoch):
            return
        # A worker's copy is never told its epoch, and `set_epoch` might write to shared memory.
        if not isinstance(self.draws, WorkerDraws):
            dataset.set_epoch(epoch)
        elif "epoch" in vars(dataset):
            dataset.epoch = epoch

    def _reach_unchecked(self, saved: WorkerCheckpoint) -> None:
        try:
            self._reach(saved)
        except Exception as error:
            raise _cannot_open(error) from error
        self.reader.checksum = saved.checksum

    def _reach_checked(self, saved: WorkerCheckpoint) -> bool:
        """Try the shortest replay that has a batch to check, then the full one. Failing leaves no trace."""
        if saved.checksum & UNREADABLE:
            raise ReplayError(
                f"the stream's items hold {(saved.about or Pass()).unreadable}, which has no checksum, so "
                "nothing can show that the stream is back at its place. Yield items that pickle can save, "
                f"and that do not refer to the whole dataset. {_OR_TRUST}"
            )
        short, full = (*saved.earlier, saved)[0], saved.from_start
        undo = Undo(self.job.dataset)

        def is_back(reached: int | None) -> bool:
            return reached == saved.checksum and not self._left_out

        def attempt(start: WorkerCheckpoint, *, owned: bool = False) -> int | None:
            reached = None
            try:
                self.draws.restore(full.generators)
                reached = self._reach(start, owned=owned, compared_with=None if start is full else saved)
            except Exception as error:
                if not saved.earlier:
                    raise _cannot_open(error) from error
            # Only a full replay is known to bring back what the states leave out.
            if start is full and reached not in (None, saved.checksum) and self._is_excused():
                return saved.checksum
            if not is_back(reached):
                self.reader.close()  # First, as a generator may have a `finally`.
                undo()
            return reached

        if is_back(reached := attempt(short)) or short is full:
            return is_back(reached)
        # The state may have left out only the stream's own generators, which the checkpoint has.
        if is_back(attempt(short, owned=True)):
            return True
        # If the short replay differs each time, so will the full one, which may take hours.
        if is_back(again := attempt(short)) or again != reached:
            return is_back(again)
        log.warning(
            "the stream's state_dict() did not bring back %s, so %d of its batches are read again. "
            "trust_state=True goes on from that state at once",
            ", ".join(self._left_out[:5]) or "its last batch",
            full.tasks_since,
        )
        return is_back(attempt(full))

    def _compare_variables(self, saved: WorkerCheckpoint) -> None:
        if saved.variables is None:
            self._left_out = ["variables that can be checked, as the checkpoint is of version 1"]
            return
        OwnStates("stream").take(self.reader.state_owners)  # As the first copy did, since it may set some.
        self._left_out = self.reader.variables_unlike(saved.variables)

    def _is_excused(self) -> bool:
        if self._version_1 is None or not self._version_1.excuses(self.reader):
            return False
        self.leaves_version_1 = True
        warnings.warn(_EXCUSED, RuntimeWarning, stacklevel=1)
        return True

    def _open(self, saved: WorkerCheckpoint, once_loaded: Callable[[], None] | None = None) -> None:
        with self.draws.scope(self.about.key, "stream", 0):
            self.reader.open(self.about.shared_seed, saved, self.draws.loading_state, once_loaded)

    def _reach(
        self, start: WorkerCheckpoint, *, owned: bool = False, compared_with: WorkerCheckpoint | None = None
    ) -> int:
        """Open the stream at the snapshot of `start`, and replay its tasks. Returns the checksum.

        The variables are compared on passing the later snapshot of `compared_with`.
        """
        self._left_out = []
        if not start.items:
            self.draws.restore(start.generators)
            self.opening = Opening(self.draws.at_opening(), None)
        self._open(start)
        if start.items:  # Only now, as opening the stream may draw.
            self.draws.restore(start.generators, owned=owned)
        self.draws.restore(start.before_task, owned=False)
        request, size = self.request, self.about.batch_size  # A stream's requests are all alike.
        if self._version_1 is not None:
            self._version_1.begin()
        for done in range(start.tasks_since):
            batch, position = None, request.position - (start.tasks_since - done) * size
            # An old error was raised when the task first ran. A new one shows in the checksum.
            with suppress(Exception), self.draws.scope(request.key, "task", position):
                _, batch = self.reload(request._replace(position=position))
            if self._version_1 is not None:
                self._version_1.see(self.reader, batch)
            if compared_with is not None and start.tasks_since - done - 1 == compared_with.tasks_since:
                self._compare_variables(compared_with)
            if self.on_replay is not None:
                self.on_replay(done + 1, start.tasks_since)
        return self.reader.checksum


def _cannot_open(error: Exception) -> ReplayError:
    return ReplayError(f"the stream could not be opened where it had got to: {error!r}")


class _Version1Check:
    """Decides whether to excuse a replay that does not match a checkpoint of version 1.

    The release that wrote that version rounded resizes and warps in another way, seeded albumentations
    itself, and did not read the contents of objects. Only a stream that one of those concerns is excused.
    """

    def __init__(self, job: Job, checkpoint: WorkerCheckpoint, trainer_has_resampled: bool) -> None:
        self._checkpoint = checkpoint
        self._image_dimensions = 3 if job.batched else 2
        # In these cases, images may differ although no resize runs during the replay.
        self._images_may_differ = trainer_has_resampled or (job.as_torch and "albumentations" in sys.modules)
        self._count_before = resampling_count.so_far()
        self._saw_images = False
        self._passed_states = False

    def begin(self) -> None:
        """Call it before each attempt."""
        self._passed_states = not self._checkpoint.items

    def see(self, reader: StreamReader, batch: Any) -> None:
        """Call it after each replayed task."""
        if self._images_may_differ and not self._saw_images:
            self._saw_images = _holds_array(batch, self._image_dimensions)
        if reader.items == self._checkpoint.items:
            self._passed_states = OwnStates("stream").take(reader.state_owners) == self._checkpoint.states

    def excuses(self, reader: StreamReader) -> bool:
        """Whether to excuse the mismatch. The replay must have got as far, and passed the saved states."""
        has_other_pixels = resampling_count.so_far() != self._count_before or self._saw_images
        differs_only_in_objects = reader.checksum & LOW_BITS == self._checkpoint.checksum
        return (has_other_pixels or differs_only_in_objects) and self._passed_states and not reader.ended


def _holds_array(value: Any, dimensions: int, depth: int = 0) -> bool:
    """Whether it holds an array or tensor with at least that many dimensions."""
    if isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return depth < _MAX_DEPTH and any(_holds_array(each, dimensions, depth + 1) for each in members)
    ndim = getattr(value, "ndim", None)
    return isinstance(ndim, int) and ndim >= dimensions
