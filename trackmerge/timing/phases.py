"""Shares out the time between the hooks' events, so that the phases of a step add up to the whole.

    data ─▶ forward ─▶ backward ─▶ sync ─▶ optimizer ─▶ data
          │          │           │       │            └ the optimizer returns
          │          │           │       └ the optimizer is called, or its closure returns
          │          │           └ the last gradient is ready
          │          └ a gradient reaches the model's output
          └ the model is called

No public hook tells when `backward()` returns. So the wait for other ranks is what follows the last gradient.
A gap between two of the model's passes in which the rank talks to others is `other`, as in a pipeline.
"""

from __future__ import annotations

import logging

from trackmerge.rank import identity
from trackmerge.rank.heartbeat import Activity
from trackmerge.timing.iterations import Iterations
from trackmerge.timing.parts import EVALUATION, OTHER
from trackmerge.timing.stopwatch import Moment, Stopwatch
from trackmerge.timing.timeline import Timeline

logger = logging.getLogger(__name__)

_UNSEEN_STEPS = 3
_UNSEEN = ""  # Part of the step, but of no known phase.


class Phases:
    """The phase that the training thread is in. Each method is an event that a hook has seen."""

    def __init__(
        self, iterations: Iterations, timeline: Timeline, stopwatch: Stopwatch, activity: Activity
    ) -> None:
        self.phase = "data"
        self.averages = False  # The latest forward's backward waits for other ranks.
        self._iterations, self._stopwatch, self._activity = iterations, stopwatch, activity
        self._timeline = timeline
        self._unseen: int | None = 0  # Backward passes so far, as long as no forward has been seen.
        self._since = stopwatch.mark()
        self._work_end: Moment | None = None  # When forward returned, or the latest gradient was ready.
        self._logged: Moment | None = None
        # The start of data and of a forward in eval mode.
        self._doubtful: tuple[Moment, Moment] | None = None
        self._loading: tuple[Moment, Moment] | None = None  # The latest data phase that held no waiting.
        # The latest evaluation, until it is sure to be one.
        self._outside: tuple[Moment, Moment] | None = None

    @property
    def updates(self) -> int:
        return self._iterations.updates

    def forward(self, *, averages: bool, replicated: bool) -> None:
        self._begin_forward(self._stopwatch.mark())
        self.averages = averages
        if replicated:
            self._iterations.note_averaging()

    def returned(self) -> None:
        if self.phase == "forward":
            self._work_end = self._stopwatch.mark()

    def waiting(self, begins: bool) -> None:
        """Around a collective that forward starts with."""
        if self.phase == ("forward" if begins else "sync"):
            self._turn("sync" if begins else "forward", self._stopwatch.mark())

    def evaluation(self, begins: bool, may_train: bool = False) -> None:
        """Time from the last training phase to the end of an evaluation forward belongs to no step."""
        self._activity.advance()
        if self.phase == "forward":
            return
        now = self._stopwatch.mark()
        if begins:
            self._add_evaluation()
            self._settle(now)
            self._doubtful = (self._since, now) if may_train else None
        self._outside = (self._outside[0] if self._outside else self._since, now)
        self._iterations.evaluating = True
        self._since, self.phase = now, "data"
        self._show("evaluation")

    def backward(self) -> bool:
        """Says whether this proves that a forward in eval mode was part of training."""
        doubtful = self._doubtful
        if doubtful:
            self._since, self._outside = doubtful[0], None
            self._begin_forward(doubtful[1])
        if self.phase != "backward" or self._work_end:
            now = self._stopwatch.mark()
            if self._work_end and self._timeline.communicated(self._work_end, now):
                self._turn(OTHER, self._work_end)
            if self.phase != "backward":
                self._turn("backward", now)
        return doubtful is not None

    def gradient(self) -> None:
        now = self._stopwatch.mark()
        if self.phase == "forward":
            self._turn("backward", self._work_end or now)
        elif self.phase not in ("backward", _UNSEEN):
            # The forward ran where hooks cannot, such as inside a compiled function.
            self._iterations.enter("backward")
            self._iterations.evaluating, self.phase = False, _UNSEEN
            self._miss_forward()
        self._work_end, self._logged = now, None
        self._activity.advance()

    def last_gradient(self) -> None:
        self._show("sync")

    def logged(self) -> None:
        if self.phase == "backward" and self._work_end and self._logged is None:
            self._logged = self._stopwatch.mark()

    def optimizer(self) -> None:
        now = self._stopwatch.mark()
        if self.phase in ("backward", _UNSEEN) and self._work_end:
            self._turn("sync", self._work_end)
        elif self.phase == "data":
            self.phase = _UNSEEN
        self._iterations.enter("optimizer", may_end=False)
        self._turn("optimizer", now)

    def stepped(self, optimizer: object) -> None:
        self._turn("data", self._stopwatch.mark())
        self._iterations.count(optimizer)
        self._iterations.evaluating = False

    def finish(self) -> None:
        """Adds the work of a step that no optimizer will end."""
        self._add_evaluation()
        if self._work_end:
            self._turn("data", self._work_end)

    def catch_up(self, now: Moment) -> None:
        """Adds the time so far, although a later event might have put it in another phase."""
        self._doubtful, work_end = None, self._work_end and now
        self._turn(self.phase, now)
        self._work_end = work_end

    def _begin_forward(self, now: Moment) -> None:
        self._unseen = None
        pure = self.phase == "data"
        self._add_evaluation()
        self._settle(now)
        self._iterations.enter("forward")
        self._iterations.evaluating, self._doubtful = False, None
        if pure and not self._timeline.communicated(self._since, now):
            self._loading = (self._since, now)
        self._turn("forward", now)

    def _add_evaluation(self) -> None:
        if self._outside:
            self._timeline.add(EVALUATION, *self._outside)
            self._outside = None

    def _miss_forward(self) -> None:
        self._unseen = None if self._unseen is None else self._unseen + 1
        if self._unseen == _UNSEEN_STEPS and identity.settled().rank == 0:
            logger.warning(
                "trackmerge: the instrumented model gets gradients, but its forward cannot be seen, so some phases "
                "are missing. Pass `instrument` the module that is called, such as the result of torch.compile, "
                "or time those phases with `timed`."
            )

    def _settle(self, now: Moment) -> None:
        """Ends a forward or backward that no optimizer followed."""
        if self.phase not in ("forward", "backward", _UNSEEN):
            return
        waited = self.phase == "backward" and self.averages
        bound = self._logged
        self._turn("data", self._work_end or now)
        if waited and bound:
            self._timeline.add("sync", self._since, bound)
            self._since = bound
        elif waited and self._timeline.overruled:
            self._timeline.add("sync", self._since, now)
            self._since = now
        elif waited and self._loading and self._iterations.counted:
            self._iterations.split(self._since, now, self._loading)
            self._since = now

    def _turn(self, phase: str, at: Moment) -> None:
        if self._outside:
            self._add_evaluation()
        if at is not self._since:
            self._timeline.add(self.phase, self._since, at)
        self.phase, self._since, self._work_end, self._logged = phase, at, None, None
        self._show(phase)

    def _show(self, phase: str) -> None:
        self._activity.enter(self._timeline.label.block or phase)
