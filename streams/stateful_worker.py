"""Reads one copy of a stream task by task, and reports where it stands after each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..job.batch_maker import Fetched
from ..job.blame import blame_on
from ..job.spec import BatchRequest, Job
from ..state.generators import States
from ..state.leftovers import Leftovers
from ..state.own_state import OwnStates, epoch_of, has_own_state, is_hugging_faces
from ..state.variables import Sums
from .checkpoints import ATTRIBUTES, CUT_SHORT, Opening, Pass, ReplayError, WorkerCheckpoint, WorkerProgress
from .draws import StreamDraws
from .reader import StreamReader
from .replay import Load, Replay


class StatefulWorker:
    """A logical worker that reads one copy of a stream. Another process can take over from its checkpoint."""

    def __init__(
        self,
        job: Job,
        reader: StreamReader,
        draws: StreamDraws,
        on_replay: Callable[[int, int], None] | None = None,
    ) -> None:
        """`on_replay` is told how many tasks have been replayed, and of how many."""
        self._job = job
        self._reader = reader
        self._draws = draws
        self._on_replay = on_replay
        self._own_states = OwnStates("stream")
        self._leftovers: Leftovers | None = None  # Set if this copy lives on into the next epoch.
        self._last_position: int | None = None
        self._failed = False
        self._replay_error: ReplayError | None = None
        self._pass = Pass()
        # The rest are for the next `WorkerProgress`.
        self._pass_as_sent: Pass | None = None
        self._opening: Opening | None = None
        self._follows_snapshot = True
        self._before_task: States | None = None
        self._leaves_version_1 = False

    def open(self, key: int, shared_seed: int | None, carried: WorkerCheckpoint) -> None:
        """Begin the pass now, and not at the first request. `carried` is what the last epoch left."""
        self._last_position = -1
        self._note_pass(Pass(key, shared_seed=shared_seed, changed=(carried.about or Pass()).changed))
        self._begin(is_first=carried.about is None, was_cut_short=CUT_SHORT in (carried.states or ()))

    def fetch(self, request: BatchRequest, load: Load, reload: Load) -> Fetched:
        """Make the next batch with `load`. `reload` makes replayed batches, which are thrown away."""
        if self._replay_error is not None:
            raise self._replay_error
        self._failed = True
        self._prepare(request, reload)
        if self._follows_snapshot:
            self._before_task = self._draws.before_task()
        with self._draws.scope(request.key, "task", request.position):
            loaded = load(request)
        self._failed = False
        return loaded

    def progress(self) -> WorkerProgress:
        """Report where the latest task left the worker, even if the task failed."""
        reader, snapshot = self._reader, None
        variables: Sums = {}

        def take_variables() -> None:
            variables.update(reader.variables())

        if reader.ended:
            states = self._own_states.take(reader.state_owners)
            # Under `seed=`, the next pass seeds the generators afresh.
            generators = {} if self._job.seeded else self._draws.at_snapshot()
            snapshot = reader.items, self._with_leftovers(states), generators
            if self._pass.unsaved:
                take_variables()
        else:
            if self._pass_as_sent is None:  # The pass may be cut short at any time after its first task.
                self._look_for_leftovers()
            if not self._failed and (
                states := self._own_states.take_if_due(reader.state_owners, take_variables)
            ):
                snapshot = reader.items, states, self._draws.at_snapshot()
        about, state_error = self._pass, self._own_states.error
        if (about.unreadable, about.state_error) != (reader.unreadable, state_error):
            about = self._pass = about._replace(unreadable=reader.unreadable, state_error=state_error)
        news = None if about is self._pass_as_sent else about
        progress = WorkerProgress(
            reader.checksum,
            reader.ended,
            self._opening,
            snapshot,
            news,
            self._before_task,
            self._leaves_version_1,
            variables,
        )
        self._pass_as_sent = about
        self._opening, self._before_task, self._leaves_version_1 = None, None, False
        self._follows_snapshot = snapshot is not None
        return progress

    def _look_for_leftovers(self) -> None:
        if self._leftovers is not None:
            unsaved = self._leftovers.look(has_own_state=has_own_state(self._job.dataset))
            self._pass = self._pass._replace(changed=self._leftovers.changed, unsaved=unsaved)

    def _with_leftovers(self, states: dict[str, Any] | None) -> dict[str, Any] | None:
        """Add the attributes that a finished pass has changed to its `states`, if they can be saved."""
        self._look_for_leftovers()
        if self._leftovers is not None and (saved := self._leftovers.saved()):
            self._pass = self._pass._replace(unsaved=())
            return {**(states or {}), ATTRIBUTES: saved}
        return states

    def _prepare(self, request: BatchRequest, reload: Load) -> None:
        # Positions rise through a pass, and begin again in the next. Epochs' numbers may repeat.
        last, self._last_position = self._last_position, request.position
        size = len(request.indices) if self._job.batched else 1
        if last is not None and request.position > last:
            if self._pass.batch_size != size:
                self._pass = self._pass._replace(batch_size=size)
            return
        if last is not None and self._job.seeded:  # An epoch that is repeated has the same draws.
            self._draws.seed(request.base_seed)
        about = Pass(request.key, request.base_seed, request.shared_seed, size, changed=self._pass.changed)
        if request.resume is not None:
            self._resume(request, about, reload)
            return
        was_cut_short = not self._reader.ended
        self._reader.close()
        self._note_pass(about)
        try:
            self._begin(is_first=last is None, was_cut_short=was_cut_short)
        except Exception as error:
            blame_on(error, "a batch of the stream")
            raise

    def _note_pass(self, about: Pass) -> None:
        dataset = self._job.dataset
        self._pass = about._replace(dataset_epoch=epoch_of(dataset))
        self._pass_as_sent, self._follows_snapshot = None, True
        self._reader.draw_by_position(about.by_position)
        if self._job.keeps_copies and not is_hugging_faces(dataset):
            self._leftovers = self._leftovers or Leftovers(dataset)
            self._leftovers.begin_pass(about.changed)

    def _begin(self, *, is_first: bool, was_cut_short: bool) -> None:
        # The trainer knows only where the last pass stood at its last yield, and this copy may be further.
        states: dict[str, Any] | None = None
        if not is_first:
            dataset = self._job.dataset
            states = self._own_states.take({"dataset": dataset} if has_own_state(dataset) else {}) or {}
            if states and was_cut_short:
                states[CUT_SHORT] = True
            if self._leftovers is not None and (saved := self._leftovers.saved()):
                states[ATTRIBUTES] = saved
        self._opening = Opening(self._draws.at_opening(), states)
        with self._draws.scope(self._pass.key, "stream", 0):
            self._reader.open(self._pass.shared_seed, WorkerCheckpoint(), self._draws.loading_state)

    def _resume(self, request: BatchRequest, about: Pass, reload: Load) -> None:
        resume, request = request.resume, request._replace(resume=None, traced=False)
        known = resume.checkpoint.about or Pass()
        self._note_pass(about._replace(by_position=known.by_position, changed=tuple(known.changed)))
        replay = Replay(
            self._job, self._reader, self._draws, resume, request, self._pass, reload, self._on_replay
        )
        try:
            replay.run()
        except ReplayError as error:
            self._replay_error = error
            raise
        self._pass = self._pass._replace(dataset_epoch=epoch_of(self._job.dataset))
        self._reader.unreadable = known.unreadable
        self._opening, self._leaves_version_1 = replay.opening, replay.leaves_version_1
