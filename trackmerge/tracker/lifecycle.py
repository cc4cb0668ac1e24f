"""A tracker's states, and the steps between them.

WAITING ──bind──▶ RUNNING ──close──▶ CLOSED
   ▲                 │
   └──── PAUSED ◀────┘   only between a framework's stages
In a child of a rank, any of them becomes INERT.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from trackmerge.backends.handle import RunHandle
from trackmerge.model.config import Config
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome
from trackmerge.rank import crash, identity
from trackmerge.rank.context import RankContext
from trackmerge.rank.identity import Identity
from trackmerge.timing.timers import Timers
from trackmerge.tracker import claims, exits, forks, targets
from trackmerge.tracker.binding import DirectBinding, HubBinding
from trackmerge.tracker.discovery import RankDiscovery
from trackmerge.tracker.idle import CannotStart, IdleBinding

_numbers = itertools.count()
living: weakref.WeakValueDictionary[str, Lifecycle] = weakref.WeakValueDictionary()  # By token.


class State(enum.Enum):
    """Each says what becomes of a call of `log`."""

    WAITING = "The rank is not settled yet. A log binds the tracker."
    RUNNING = "Logs are recorded."
    PAUSED = "A framework's stage is over. A log begins another attempt at the same run."
    CLOSED = "Logs are dropped, with one warning."
    INERT = "This process is no rank. Logs are ignored."


class Lifecycle:
    """Binding opens the user's run on rank 0 and starts the threads. Any thread may close.

    `name` pairs a tracker with those of the other ranks, and `token` with its own copies.
    """

    def __init__(self, given: Any, config: Config, name: str | None = None, token: str | None = None) -> None:
        targets.parts(given)
        claims.claim()
        self.given, self.config = given, config
        self.name = name or str(next(_numbers))  # The nth wrap of each rank belong together.
        self.token = token or os.urandom(16).hex()
        self.facade: Any = None  # The user's `Tracker`.
        self.handed_on = False  # It has been pickled or forked, so this process may be a mere launcher.
        self._begin_in_this_process()
        living[self.token] = self
        forks.watch(self)

    @property
    def is_open(self) -> bool:
        return self.state in (State.WAITING, State.RUNNING)

    def start(self) -> None:
        """Binds now if the rank is known. Otherwise it watches for a process group."""
        if identity.current():
            self.bind()
            return
        self.given = targets.watch_early(self.given, self.config, self._on_finish)
        if not self.config.disabled:
            self._discovery.watch(self.bind)
            exits.watch_signals()  # Only the main thread can, and the watcher may be the one to bind.
            exits.add(self)

    def bind(self, who: Identity | None = None, training_thread: int | None = None) -> None:
        if self.state is not State.WAITING:
            return
        with self._lock:
            if identity.is_loader_worker():
                self.disown()
            if self.state is State.WAITING:
                self._bind(self._discovery.settle(who), training_thread)

    def bound_timers(self) -> Timers:
        self.bind()
        return self._timers

    def describe(self, stage: Any, flops_per_step: Any, peak_flops: Any) -> None:
        self._context.facts.describe(stage, flops_per_step, peak_flops)

    def target(self) -> Any:
        self.bind()
        return self.binding.opened.wrapped if self.binding and self.binding.opened else None

    def flush(self) -> None:
        if self.binding and self.state is State.RUNNING:
            self._timers.flush()
            self.binding.flush()

    def interrupt(self) -> None:
        """A signal has come, and the job may go on."""
        if self.binding and self.state is State.RUNNING:
            self._timers.flush()
            self.binding.interrupt()

    def close(self, outcome: Outcome, *, at_exit: bool = False) -> None:
        with exits.closing():
            self._discovery.stop(wait=self.is_open)
            with self._lock:
                if self.is_open:
                    self._close("killed" if exits.signalled(self) else outcome, at_exit)

    def stand_down(self) -> None:
        """For an automatic tracker. If nothing has been trained under it, it leaves no journal."""
        if self._has_trained():
            self.close("finished")
        self._discovery.stop(wait=False)
        with self._lock:
            running = self.state is State.RUNNING
            self._timers.disown()
            self.enter(State.INERT)
            exits.remove(self)
            if running and isinstance(self.binding, HubBinding):
                self.binding.discard()

    def _has_trained(self) -> bool:
        return self._context.activity.progressed is not None

    def disown(self) -> None:
        """In a new process, which has none of our threads. A launcher's child may still become a rank."""
        self._lock = threading.RLock()
        self._discovery.forget_thread()
        if self.binding or identity.is_loader_worker():
            self.enter(State.INERT)
            self._timers.disown()
        if self.binding:
            self.binding.disown()

    def reduce(self) -> tuple[Any, ...] | None:
        """What to pickle in place of the usual."""
        return None

    def enter(self, state: State) -> None:
        self.state = state
        self.record: Callable[..., None] = self._record_unbound
        if self.binding and state is State.RUNNING:
            self.record = self.binding.record

    def _begin_in_this_process(self) -> None:
        self.binding: HubBinding | DirectBinding | IdleBinding | None = None  # It stays after closing.
        self._context = RankContext(self.config)
        self._timers = Timers(self._context)
        self._discovery = RankDiscovery()
        self._lock = threading.RLock()
        self._once = Once()
        self._generation = 0  # Tells apart the hubs of a tracker that binds more than once.
        self._longest_wait: float | None = None  # Caps rank 0's wait for the others, where they may not come.
        self.enter(State.WAITING)

    def _bind(self, who: Identity, training_thread: int | None) -> None:
        self.given = targets.arrived(self.given, needed=who.rank == 0)
        setup = (self.given, self._context, who, f"{self.name}.{self._generation}")
        if self.config.disabled:
            self.binding = DirectBinding(*setup)
        else:
            try:
                self.binding = HubBinding(*setup, self._on_finish, training_thread)
            except CannotStart as failure:
                self.binding = IdleBinding(*setup, failure)
            else:
                self._timers.start(who.world_size)
                exits.watch_signals()
        self.enter(State.RUNNING)
        exits.add(self)

    def _close(self, outcome: Outcome, at_exit: bool) -> None:
        # Other ranks may be waiting for this one. A launcher that only handed the tracker on has no run.
        if self._discovery.known() or not (self.handed_on or at_exit):
            with contextlib.suppress(RuntimeError) if at_exit else contextlib.nullcontext():
                self.bind()  # Python 3.12 can start no thread at exit, which opening a run may need.
        if outcome != "finished":
            self._note_crash()
        self._timers.stop()
        self.enter(State.CLOSED)
        try:
            if self.binding:
                self.binding.close(outcome, at_exit, self._longest_wait)
        finally:
            exits.remove(self)

    def _note_crash(self) -> None:
        error, off = exits.current_error(), self.config.disabled_checks
        if error and exits.outcome_of(error) == "failed" and "crash" not in off:
            now = self._context.clock.wall()
            self._context.reports.crash = crash.describe(error, now, with_traceback="traceback" not in off)

    def _record_unbound(self, *call: Any) -> None:
        self.bind()
        if self.state is State.RUNNING:
            self.record(*call)
        elif self.state is State.WAITING:  # A framework is not ready yet.
            self._context.recorder.record(*call)
        elif self.state is State.CLOSED:
            self._once.warn("this tracker is closed, so what is logged now is dropped.")

    def _on_finish(self, handle: RunHandle, outcome: Outcome) -> None:
        """The user is ending a run themselves."""
        self.bind()
        binding = self.binding
        if not isinstance(binding, HubBinding) or not binding.opened or self.state is not State.RUNNING:
            return
        if len(binding.opened.handles) == 1:
            self.close(outcome)
        else:
            binding.finish_run(handle, outcome)
