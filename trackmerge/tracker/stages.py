"""The one interface between a framework's adapter and its tracker.

The framework says when a stage begins and ends: a `fit`, a `test`, a `train`. The tracker closes at each end,
and opens again when there is more to log.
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
from trackmerge.model.frames import AxisNote
from trackmerge.model.records import ALONE, Op, Outcome
from trackmerge.rank import identity
from trackmerge.rank.identity import Identity
from trackmerge.rank.values import read_step, unboxed
from trackmerge.timing.bracket import Bracket
from trackmerge.timing.parts import PAUSE
from trackmerge.tracker import exits
from trackmerge.tracker.binding import HubBinding
from trackmerge.tracker.facade import Tracker
from trackmerge.tracker.lifecycle import Lifecycle, State

# Between stages often only rank 0 logs, and then the other ranks never connect.
_WAIT_BETWEEN_STAGES = 5.0


class Rule(NamedTuple):
    """How this rank's value of a key merges with the others."""

    op: Op = Op.MEAN
    weight: Any = 1.0
    rank_zero_only: bool = False
    batches: int = 0  # For the value of a single batch, how many batches make a step.


class Adapter:
    """What the tracker asks of a framework. A subclass drives `stages`, and hands `tracker` to the user."""

    def __init__(self, config: Config, name: str | None = None, token: str | None = None) -> None:
        self.config = config
        self.stages = Stages(self, config, name, token)
        self.tracker = Tracker(self.stages)

    def open_runs(self) -> list[RunHandle]:
        """Runs on rank 0, each time that the tracker binds."""
        raise NotImplementedError

    def target(self) -> Any:
        """For `Tracker.target`."""
        raise NotImplementedError

    def can_bind(self, *, closing: bool) -> bool:
        """Until it can, what is given to `log` waits in the buffer."""
        return True

    def stage_ended(self) -> None:
        """Also when the tracker had to end one itself."""

    def reduce_tracker(self) -> tuple[Any, ...] | None:
        """What to pickle for the tracker, if the adapter travels with it."""
        return None


class _Runs:
    """Stands for an adapter's runs until they are opened. In another process it stands for none."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __call__(self) -> list[RunHandle]:
        return self._adapter.open_runs()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


class Stages(Lifecycle):
    """A life cycle that follows a framework's."""

    def __init__(self, adapter: Adapter, config: Config, name: str | None, token: str | None) -> None:
        super().__init__(_Runs(adapter), config, name, token)
        self.in_stage = self.has_run = False
        self._adapter, self._pid = adapter, os.getpid()
        self._rounds = 0  # Hubs that all ranks have used. The ranks find the next one by this number.
        self._closing = False
        self._brackets: list[Bracket] = []
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def who(self) -> Identity | None:
        return self.binding.who if self.binding else self._discovery.known()

    def begin(self, who: Identity, current_step: Callable[[], int | None] | None = None) -> None:
        """`current_step` gives the step under way, to which the phases' times then belong."""
        if self.state is State.INERT and os.getpid() != self._pid:
            self._begin_in_this_process()  # A launcher that had logged already has forked this rank.
        if self.binding and self.binding.who != who:
            self.end("finished")
        if self.state is State.CLOSED:
            self.enter(State.PAUSED)
        self.in_stage = self.has_run = True
        self._longest_wait, self._timers.framework_step = None, current_step
        self.bind(who)

    def end(self, outcome: Outcome) -> None:
        was_open = self.is_open
        try:
            if self.binding or self._discovery.has_watched:
                self.close(outcome)
        finally:
            if was_open and self.state is State.CLOSED:
                self.enter(State.PAUSED)
            self.in_stage, self._timers.framework_step = False, None
            self._adapter.stage_ended()

    def close_at_exit(self) -> None:
        """Even if the tracker has not bound by then, because the other ranks may need its hub."""
        exits.add(self)

    def time(self, model: Any) -> None:
        """Times the model's phases whenever the tracker is bound, unless that is switched off."""
        if self.config.instrument and not self.config.disabled and model not in self._models:
            self._models.add(model)
            if self.state is State.RUNNING:
                self._timers.instrument(model, None)

    def pause(self, name: str) -> AbstractContextManager[None]:
        """Times an evaluation or a checkpoint, unless timing is switched off."""
        return self._timers.timed(name, PAUSE) if self.config.instrument else contextlib.nullcontext()

    def pause_in(self, owner: Any, method: str, name: str) -> None:
        """Each call of that object's method is such a pause, until `forget_pauses`."""
        wanted = self.config.instrument and not self.config.disabled and hasattr(owner, method)
        if wanted and vars(owner).get(method) not in self._brackets:
            self._brackets.append(Bracket(owner, method, functools.partial(self.pause, name)))

    def note_work(self, flops: float, tokens: float) -> None:
        """What this rank has done in the step that the optimizer has just ended. Zero means unknown."""
        self._timers.note_work(flops, tokens)

    def forget_models(self) -> None:
        self._models.clear()
        self.forget_pauses()

    def forget_pauses(self) -> None:
        while self._brackets:
            self._brackets.pop().remove()

    def merges(self) -> bool:
        """Whether the framework's values are merged. If not, they take the way that they had without us."""
        if self.config.disabled:
            return False
        if self.binding and self.binding.who.world_size == 1 and not self.in_stage:
            who = identity.current()
            if who and who.world_size > 1:
                self.end("finished")  # This process logged alone, and has launched the other ranks since.
        self.bind()
        return self.state is State.RUNNING

    def can_place(self, step: Any) -> bool:
        """Points have whole steps, but the frameworks' own loggers also take a fraction of an epoch."""
        number = unboxed(step)
        if not isinstance(number, float) or number.is_integer():
            return True
        if not self.config.disabled:
            message = "step %r is no whole number, so such calls are not merged, and count on rank 0 only."
            self._once.warn(message, number)
        return False

    def observe(self, call: FrameworkCall) -> AxisNote | None:
        """Tells rank 0's runs of a call that they would have got. Give the result to `log`, with its numbers."""
        step = None if call.step is None else read_step(call.step)
        return (
            self.binding.observe_framework(call._replace(step=step))
            if isinstance(self.binding, HubBinding)
            else None
        )

    def log(
        self, metrics: Mapping[str, Any], step: int | None, rule: Rule, axes: AxisNote | None = None
    ) -> None:
        """Logs what the framework has reduced over time already: each call is one point."""
        self.bind()
        if self.state is State.RUNNING and not self.config.disabled:
            subject = ALONE if rule.rank_zero_only else ""
            self._context.recorder.record_any(
                metrics,
                step,
                rule.weight,
                rule.op,
                whole=True,
                batches=rule.batches,
                subject=subject,
                axes=axes,
            )
        elif rule.op != Op.SHARE:
            self.record(metrics, step, rule.weight, "mean")

    def monitor(self, key: str, by: str) -> None:
        """Each rank acts on its own value of the key, so there is a warning if the ranks' values differ."""
        self._context.remarks.monitored.setdefault(key, by)

    # The methods from here on fit the life cycle to stages. Adapters do not call them.

    def target(self) -> Any:
        return self._adapter.target()

    def reduce(self) -> tuple[Any, ...] | None:
        return self._adapter.reduce_tracker()

    def bind(self, who: Identity | None = None, training_thread: int | None = None) -> None:
        if self.state is State.PAUSED:
            with self._lock:
                self.binding = None
                self.enter(State.WAITING)
        if self.state is State.WAITING and (who or self._adapter.can_bind(closing=self._closing)):
            super().bind(who, training_thread)

    def _bind(self, who: Identity, training_thread: int | None) -> None:
        self._generation = self._rounds
        self._longest_wait = _WAIT_BETWEEN_STAGES if self._rounds and not self.in_stage else None
        super()._bind(who, training_thread)
        for model in list(self._models):
            self._timers.instrument(model, None)

    def _close(self, outcome: Outcome, at_exit: bool) -> None:
        self._closing = True
        try:
            super()._close(outcome, at_exit)
        finally:
            self._closing = False
            # A hub between stages may have served rank 0 alone, so counting it would part the ranks.
            between = self.has_run and not self.in_stage
            if self.binding and self.binding.who.world_size > 1 and not between:
                self._rounds += 1
