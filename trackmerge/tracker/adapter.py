"""The base class through which a framework drives a tracker.

The framework says when a stage begins and ends: a `fit`, a `test`, a `train`. Each stage is one session of the
tracker. What is logged between stages starts a session too, which the next stage takes over if the rank is the same.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from trackmerge.backends.handle import FrameworkCall, RunHandle
from trackmerge.model.config import Config
from trackmerge.model.records import ALONE, Op, Outcome
from trackmerge.rank import identity
from trackmerge.rank.context import RankContext
from trackmerge.rank.identity import Identity
from trackmerge.rank.values import unboxed
from trackmerge.timing.bracket import Bracket
from trackmerge.timing.parts import PAUSE
from trackmerge.timing.timers import Timers
from trackmerge.tracker import exits
from trackmerge.tracker.tracker import State, Tracker

# Between stages often only rank 0 logs, and then the other ranks never connect.
_WAIT_BETWEEN_STAGES = 5.0


class Rule(NamedTuple):
    """How this rank's value of a key merges with the others."""

    op: Op = Op.MEAN
    weight: Any = 1.0
    rank_zero_only: bool = False
    batches: int = 0  # For the value of a single batch, how many batches make a step.


class Adapter:
    """A subclass answers the tracker's questions, calls the methods below them, and gives `tracker` to the user."""

    def __init__(self, config: Config, name: str | None = None, token: str | None = None) -> None:
        self.config = config
        self.tracker = Tracker(self.open_runs, config, name, token, self)
        self.name, self.token = self.tracker._name, self.tracker._token
        self.in_stage = self.has_run = False
        self.shared_sessions = 0  # How many all ranks have had together. They find the next by this number.
        self._pid = os.getpid()
        self._brackets: list[Bracket] = []
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    # What a subclass provides

    def open_runs(self) -> list[RunHandle]:
        """Called on rank 0 at the start of each session."""
        raise NotImplementedError

    def target(self) -> Any:
        """The value of `Tracker.target`."""
        raise NotImplementedError

    def can_bind(self, *, closing: bool) -> bool:
        """Whether a session may start outside a stage. Until then, what is logged waits in the buffer."""
        return True

    def has_trained(self) -> bool:
        """Whether the journal is worth keeping if the tracker stands down."""
        return self.context.activity.progressed is not None

    def before_close(self) -> None:
        """Called before a session sends its last values."""

    def stage_ended(self) -> None:
        """Called after each `end_stage`, even if closing has raised."""

    def reduce_tracker(self) -> tuple[Any, ...] | None:
        """What to pickle for the tracker, if the adapter is pickled with it."""
        return None

    # The tracker's state

    @property
    def who(self) -> Identity | None:
        session = self.tracker._session
        return session.who if session else self.tracker._discovery.known()

    @property
    def is_open(self) -> bool:
        return self.tracker._is_open()

    @property
    def is_running(self) -> bool:
        return self.tracker._state is State.RUNNING

    @property
    def context(self) -> RankContext:
        return self.tracker._context

    @property
    def timers(self) -> Timers:
        return self.tracker._timers

    # Stages and sessions

    def begin_stage(self, who: Identity, current_step: Callable[[], int | None] | None = None) -> None:
        """`current_step` gives the step under way, to which the phases' times then belong."""
        tracker = self.tracker
        if tracker._state is State.INERT and os.getpid() != self._pid:
            tracker._reset()  # A launcher that had logged already has forked this rank.
        if tracker._session and tracker._session.who != who:
            self.end_stage("finished")
        if tracker._state is State.CLOSED:
            tracker._enter(State.WAITING)
        self.in_stage = self.has_run = True
        self.timers.framework_step = current_step
        tracker._bind(who)

    def end_stage(self, outcome: Outcome) -> None:
        """Closes the session. Unless the user has closed the tracker, a later log starts another."""
        tracker, was_open = self.tracker, self.is_open
        try:
            if tracker._session or tracker._discovery.has_watched:
                tracker._close(outcome)
        finally:
            if was_open and tracker._state is State.CLOSED:
                tracker._enter(State.WAITING)
            self.in_stage, self.timers.framework_step = False, None
            self.stage_ended()

    def bind_when_launched(self) -> None:
        """Starts a session as soon as this process is a rank, even if it never logs."""
        if self.is_open and not self.is_running and not self.config.disabled:
            self.tracker._start()

    def close(self) -> None:
        """Closes the tracker as finished. Only `begin_stage` opens it again."""
        self.tracker._close("finished")

    def close_at_exit(self) -> None:
        """Even if the tracker has not bound by then, because the other ranks may need its hub."""
        exits.add(self.tracker._exit_hooks)

    def stand_down(self) -> None:
        """Ends a tracker that `trackmerge run` made. If nothing has been trained under it, it leaves no journal."""
        if self.has_trained():
            self.close()
        self.tracker._discard()

    def note_handed_on(self) -> None:
        """The adapter is being pickled, so this process may be only the launcher of the ranks."""
        self.tracker._handed_on = True

    def session_started(self) -> None:
        """Called by the tracker. The last session has removed its hooks from the models."""
        for model in list(self._models):
            self.timers.instrument(model, None)

    def session_ending(self, who: Identity) -> float | None:
        """Called by the tracker. Returns a cap on rank 0's wait for the other ranks, if they may not come."""
        self.before_close()
        longest_wait = _WAIT_BETWEEN_STAGES if self.shared_sessions and not self.in_stage else None
        # A session between stages may have been rank 0's alone. If it counted, the ranks' numbers would differ.
        between_stages = self.has_run and not self.in_stage
        if who.world_size > 1 and not between_stages:
            self.shared_sessions += 1
        return longest_wait

    # Timing

    def time(self, model: Any) -> None:
        """Times the model's phases in each session, unless timing is switched off."""
        if self.config.instrument and not self.config.disabled and model not in self._models:
            self._models.add(model)
            if self.is_running:
                self.timers.instrument(model, None)

    def pause(self, name: str) -> AbstractContextManager[None]:
        """Times an evaluation or a checkpoint, unless timing is switched off."""
        return self.timers.timed(name, PAUSE) if self.config.instrument else contextlib.nullcontext()

    def pause_in(self, owner: Any, method: str, name: str) -> None:
        """Times each call of that object's method as such a pause, until `forget_pauses`."""
        self.bracket(owner, method, functools.partial(self.pause, name))

    def bracket(self, owner: Any, method: str, around: Callable[[], AbstractContextManager[None]]) -> None:
        """Runs each call of that object's method within `around()`, likewise."""
        wanted = self.config.instrument and not self.config.disabled and hasattr(owner, method)
        if wanted and vars(owner).get(method) not in self._brackets:
            self._brackets.append(Bracket(owner, method, around))

    def forget_models(self) -> None:
        self._models.clear()
        self.forget_pauses()

    def forget_pauses(self) -> None:
        while self._brackets:
            self._brackets.pop().remove()

    # Logging

    def merges(self) -> bool:
        """Whether the framework's values are merged. If not, they go to its logger as they would without us."""
        if self.config.disabled:
            return False
        session = self.tracker._session
        if session and session.who.world_size == 1 and not self.in_stage:
            who = identity.current()
            if who and who.world_size > 1:
                # This process logged alone, and has launched the other ranks since.
                self.end_stage("finished")
        self.tracker._bind()
        return self.is_running

    def accepts_step(self, step: Any) -> bool:
        """Points have whole steps, but the frameworks' own loggers also take a fraction of an epoch."""
        number = unboxed(step)
        if not isinstance(number, float) or number.is_integer():
            return True
        if not self.config.disabled:
            message = "step %r is no whole number, so such calls are not merged, and count on rank 0 only."
            self.tracker._once.warn(message, number)
        return False

    def log(
        self, metrics: Mapping[str, Any], step: int | None, rule: Rule, call: FrameworkCall | None = None
    ) -> None:
        """Logs what the framework has reduced over time already: each call is one point.

        `call` says what the framework's logger would have got, for a run that counts its own steps.
        """
        self.tracker._bind()
        if self.is_running and not self.config.disabled:
            subject = ALONE if rule.rank_zero_only else ""
            self.context.recorder.record_any(
                metrics,
                step,
                rule.weight,
                rule.op,
                whole=True,
                batches=rule.batches,
                subject=subject,
                origin=call,
            )
        elif rule.op != Op.SHARE:
            self.tracker._record(metrics, step, rule.weight, "mean")

    def monitor(self, key: str, by: str) -> None:
        """Each rank acts on its own value of the key, so there is a warning if the ranks' values differ."""
        self.context.remarks.monitored.setdefault(key, by)
