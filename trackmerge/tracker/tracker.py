"""The `Tracker` that `wrap` returns.

A tracker *binds* once its rank is known. Binding starts a `Session`, which opens the user's run on rank 0 and starts
the threads. The tracker holds that session until it closes, which any thread may do.

    WAITING ──bind──▶ RUNNING ──close──▶ CLOSED

Under a framework, an `Adapter` closes the tracker at the end of each stage and sets it back to WAITING, so the next
stage gets a new session. In a child process of a rank the tracker is INERT.

The names without an underscore are the public API. Outside this file, only `Adapter` uses the others.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from trackmerge.backends.handle import RunHandle
from trackmerge.model.config import Config
from trackmerge.model.notices import Once
from trackmerge.model.records import Outcome
from trackmerge.rank import identity
from trackmerge.rank.context import RankContext
from trackmerge.rank.identity import Identity
from trackmerge.timing.timers import Timers
from trackmerge.tracker import claims, exits, pickling, sigterm, targets
from trackmerge.tracker.discovery import RankDiscovery
from trackmerge.tracker.session import Session

if TYPE_CHECKING:
    from trackmerge.tracker.adapter import Adapter

_numbers = itertools.count()
_by_token: weakref.WeakValueDictionary[str, Tracker] = weakref.WeakValueDictionary()


class State(enum.Enum):
    """Each says what becomes of a call of `log`."""

    WAITING = "No session is running. A log binds the tracker."
    RUNNING = "Logs go to the session."
    CLOSED = "Logs are dropped, with one warning."
    INERT = "This process is not a rank. Logs are ignored."


class Tracker:
    """Logs from one rank into the job's run. `trackmerge.wrap` makes it.

    A copy or an unpickled tracker in the same process is the same tracker. In a forked child of a rank, such
    as a DataLoader worker, it does nothing.
    """

    def __init__(
        self,
        target: Any,
        config: Config,
        name: str | None = None,
        token: str | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        targets.parts(target)  # It raises for what cannot be wrapped.
        claims.claim()
        self._given, self._config, self._adapter = target, config, adapter
        self._name = name or str(next(_numbers))  # Pairs it with the nth tracker of each other rank.
        self._token = token or os.urandom(16).hex()  # Pairs it with its own copies.
        self._handed_on = False  # It has been pickled or forked, so this process may be only a launcher.
        self._exit_hooks = exits.Hooks(config.close_timeout, self._close, self._interrupt, self._disown)
        self._reset()
        _by_token[self._token] = self
        if "torch._dynamo" in sys.modules:
            self._hide_log()

    def log(
        self,
        metrics: Mapping[str, Any],
        step: int | None = None,
        *,
        weight: Any = 1.0,
        reduce: Literal["mean", "sum", "min", "max"] = "mean",
    ) -> None:
        """Records this rank's values. It does no I/O, and waits for no rank and no device.

        All values of one key at one step, from all calls and ranks, make one point, combined by `reduce`.
        `weight` applies to the mean: a scalar weighs each element, and a 1-D tensor gives one for each.
        Without `step`, a key takes its last step on this rank plus 1, from 0.
        """
        if "torch._dynamo" in sys.modules:
            self._hide_log()
            return self.log(metrics, step, weight=weight, reduce=reduce)
        return self._record(metrics, step, weight, reduce)

    def timed(
        self, name: str, *, kind: Literal["work", "wait", "pause"] | None = None
    ) -> AbstractContextManager[None]:
        """Times a block as `time/<name>_ms`, summed over each step.

        `kind` says whether it is this rank's own work, a wait for other ranks, or a pause, which belongs to no
        step. Blocks named `checkpoint` and `evaluation` are pauses unless it says otherwise.
        """
        self._bind()
        return self._timers.timed(name, kind)

    def describe(
        self,
        *,
        stage: int | None = None,
        flops_per_step: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        """States facts about this rank. What is left out stays as it was.

        Ranks of one pipeline `stage` are compared with each other. `flops_per_step` is the model FLOPs that this
        rank does in one optimizer step, and `peak_flops` what its card can do in a second.
        """
        self._context.facts.describe(stage, flops_per_step, peak_flops)

    def instrument(self, model: Any, optimizer: Any = None) -> None:
        """Times the phases of each training step through hooks, until the tracker closes."""
        self._bind()
        self._timers.instrument(model, optimizer)

    def flush(self) -> None:
        """Seals this rank's open steps and sends them, without waiting for other ranks."""
        if self._session and self._state is State.RUNNING:
            self._timers.flush()
            self._session.flush()

    def close(self) -> None:
        """Sends what is left. It may be repeated, and also runs at exit.

        Rank 0 waits, up to the close timeout, for the other ranks' last values, and delivers them. A run that
        trackmerge opened is ended, and a run that it was given stays open.
        """
        self._close(exits.outcome_of(sys.exc_info()[1]))

    @property
    def target(self) -> Any:
        """The wrapped object on rank 0, and None on the other ranks."""
        if self._adapter:
            return self._adapter.target()
        self._bind()
        return self._session.runs.wrapped if self._session and self._session.runs else None

    def __enter__(self) -> Tracker:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(exits.outcome_of(error))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._adapter and (reduced := self._adapter.reduce_tracker()):
            return reduced
        self._handed_on, session = True, self._session
        given = None if self._adapter else self._given
        packed = pickling.pack(session.runs.handles if session and session.runs else given, self._config)
        # A process that a rank starts is not a rank itself.
        inert = not self._is_open() or (session is not None and session.who.world_size > 1)
        return _unpickle, (packed, self._config, f"{self._name}-copy", self._token, inert)

    def _hide_log(self) -> None:
        """Hides `log` from torch.compile, which would otherwise trace it and specialise on its arguments."""

        def log(metrics: Any, step: Any = None, *, weight: Any = 1.0, reduce: str = "mean") -> None:
            self._record(metrics, step, weight, reduce)

        if "log" not in vars(self):
            vars(self)["log"] = sys.modules["torch"].compiler.disable(log)

    def _reset(self) -> None:
        """Makes all that belongs to one process. The buffer and the timers serve one session after another."""
        self._session: Session | None = None  # It stays after closing, until the tracker binds again.
        self._context = RankContext(self._config)
        self._timers = Timers(self._context)
        self._discovery = RankDiscovery()
        self._lock = threading.RLock()
        self._once = Once()
        self._enter(State.WAITING)

    def _enter(self, state: State) -> None:
        self._state = state
        # `log` calls `_record` without looking at the state, which keeps it fast.
        running = self._session if state is State.RUNNING else None
        self._record: Callable[..., None] = running.record if running else self._record_without_session

    def _record_without_session(self, *call: Any) -> None:
        self._bind()
        if self._state is State.RUNNING:
            self._record(*call)
        elif self._state is State.WAITING:  # The framework is not ready, so the call waits in the buffer.
            self._context.recorder.record(*call)
        elif self._state is State.CLOSED:
            self._once.warn("this tracker is closed, so what is logged now is dropped.")

    def _is_open(self) -> bool:
        """Whether there is anything to close. Between a framework's stages there is not."""
        return self._state is State.RUNNING or (self._state is State.WAITING and self._session is None)

    def _start(self) -> None:
        """Binds now if the rank is known. Otherwise it watches for a process group."""
        if identity.current():
            self._bind()
            return
        self._given = targets.watch_early(self._given, self._config, self._on_finish)
        if not self._config.disabled:
            self._discovery.watch(self._bind)
            exits.watch_signals()  # Only the main thread can, and another thread may be the one to bind.
            exits.add(self._exit_hooks)

    def _bind(
        self, who: Identity | None = None, training_thread: int | None = None, *, closing: bool = False
    ) -> None:
        """Starts a session if the tracker is waiting for one."""
        if self._state is not State.WAITING:
            return
        with self._lock:
            if self._state is not State.WAITING:
                return  # Another thread was first.
            self._session, adapter = None, self._adapter
            if adapter and not (who or adapter.can_bind(closing=closing)):
                return
            if identity.is_loader_worker():
                self._disown()
                return
            who = self._discovery.settle(who)
            self._given = pickling.unpack(self._given, needed=who.rank == 0)
            name = f"{self._name}.{adapter.shared_sessions if adapter else 0}"
            self._session = Session(self._given, self._context, who, name, self._on_finish, training_thread)
            if self._session.is_connected:
                self._timers.start(who.world_size)
                exits.watch_signals()
            self._enter(State.RUNNING)
            exits.add(self._exit_hooks)
            if adapter:
                adapter.session_started()

    def _interrupt(self) -> None:
        """A signal has come, and the job may go on."""
        if self._session and self._state is State.RUNNING:
            self._timers.flush()
            self._session.interrupt()

    def _on_finish(self, handle: RunHandle, outcome: Outcome) -> None:
        """The user is ending a run themselves, as with `wandb.finish`."""
        self._bind()
        session = self._session
        if not (self._state is State.RUNNING and session and session.is_connected and session.runs):
            return
        if len(session.runs.handles) == 1:
            self._close(outcome)
        else:
            session.finish_run(handle, outcome)

    def _close(self, outcome: Outcome, at_exit: bool = False) -> None:
        with sigterm.closing():
            self._discovery.stop(wait=self._is_open())
            with self._lock:
                if self._is_open():
                    self._end_session("killed" if exits.signalled(self._exit_hooks) else outcome, at_exit)

    def _end_session(self, outcome: Outcome, at_exit: bool) -> None:
        # Other ranks may be waiting for this one. A launcher that only handed the tracker on has no run.
        if self._discovery.known() or not (self._handed_on or at_exit):
            # Python 3.12 can start no thread at exit, which opening a run may need.
            with contextlib.suppress(RuntimeError) if at_exit else contextlib.nullcontext():
                self._bind(closing=True)
        session, adapter = self._session, self._adapter
        longest_wait = adapter.session_ending(session.who) if session and adapter else None
        if outcome != "finished":
            exits.note_crash(self._context)
        self._timers.stop()
        self._enter(State.CLOSED)
        try:
            if session:
                session.close(outcome, at_exit, longest_wait)
        finally:
            exits.remove(self._exit_hooks)

    def _discard(self) -> None:
        """Stops for good, and leaves no journal."""
        self._discovery.stop(wait=False)
        with self._lock:
            running = self._session if self._state is State.RUNNING else None
            self._timers.disown()
            self._enter(State.INERT)
            exits.remove(self._exit_hooks)
            if running:
                running.discard()

    def _disown(self) -> None:
        """In a new process, which has none of our threads. A launcher's child may still become a rank."""
        self._lock = threading.RLock()
        self._discovery.forget_thread()
        if self._session or identity.is_loader_worker():
            self._enter(State.INERT)
            self._timers.disown()
        if self._session:
            self._session.disown()


def start_tracker(target: Any, config: Config) -> Tracker:
    """The tracker for a target that belongs to no framework."""
    tracker = Tracker(target, config)
    tracker._start()
    return tracker


def _unpickle(packed: Any, config: Config, name: str, token: str, inert: bool) -> Tracker:
    if (tracker := _by_token.get(token)) is None:
        tracker = Tracker(packed, config, name, token)
        if inert:
            tracker._enter(State.INERT)
    return tracker


def _after_fork() -> None:
    """The children may be the ranks, and this process only their launcher."""
    for tracker in list(_by_token.values()):
        tracker._handed_on = True


os.register_at_fork(after_in_parent=_after_fork)
