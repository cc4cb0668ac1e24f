"""Watches the training thread from outside, so that the hub can tell what a quiet rank is doing.

The training thread only notes its phase and the time of its latest progress. The sender turns those into the
heartbeat of each frame. Once the rank has been idle for a while, the sender also looks at the training thread's
stack, its I/O counters and the state of its collectives, from which the hub explains a stall. None of that calls CUDA.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

import msgspec

from trackmerge.model.clock import Clock
from trackmerge.model.config import Config
from trackmerge.model.frames import Heartbeat, Queues
from trackmerge.model.notices import FailOpen
from trackmerge.probes import collectives, nccl
from trackmerge.rank.stirring import Stirring
from trackmerge.rank.threads import current_frames

_DISTRIBUTED = os.path.join("torch", "distributed", "")
_AUTOGRAD = os.path.join("torch", "autograd", "")
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_BLOCKED_AFTER = 1.5
_STACK_AFTER = 10.0
_STACK_DEPTH = 30
_INNERMOST = 4  # Beyond these, torch's frames are left out, so that the user's own are in sight.
_STACK_CHARACTERS = 8_000


class Activity:
    """What the training thread is doing. That thread writes these fields, and the sender reads them."""

    __slots__ = (
        "_wall",
        "loader",
        "model",
        "on_step",
        "paused",
        "phase",
        "progressed",
        "startup",
        "step",
        "wrapped",
    )

    def __init__(self, clock: Clock) -> None:
        self._wall = clock.wall
        self.progressed: float | None = None  # When a value or a timed phase last came.
        self.phase = ""
        self.paused = self.loader = False
        self.model = 0  # Equal on ranks that run the same instrumented models.
        self.wrapped = clock.wall()
        self.startup: float | None = None
        self.on_step: Callable[[int], None] = lambda step: None
        self.step: int | None = None  # The last update, in a loop that gives no steps of its own.

    def advance(self) -> None:
        self.progressed = self._wall()

    def enter(self, phase: str) -> None:
        self.phase, self.progressed = phase, self._wall()


class HeartbeatMonitor:
    """Makes the heartbeat of each frame. Create it on the training thread, or name that `thread`."""

    def __init__(self, activity: Activity, config: Config, thread: int | None = None) -> None:
        self._activity = activity
        self._thread = thread or threading.get_ident()
        native_ids = {each.ident: each.native_id for each in threading.enumerate()}
        # On Linux the main thread's id is the process's. After a fork, Python may still report the parent's.
        native_ids[threading.main_thread().ident] = os.getpid()
        self.stirring = Stirring(native_ids.get(self._thread))
        self._explains = "stall" not in config.disabled_checks
        self._stall_timeout = config.stall_patience
        self._queues_after = config.stall_patience / 3
        self._position: object = None
        self._since = self._stack_sent = 0.0
        self._counters: object = None
        self._counters_since = 0.0
        self._queues: Queues | None = None
        self._guard = FailOpen("the inspection of an idle rank")

    def heartbeat(self, step: int | None, now: float) -> Heartbeat:
        activity = self._activity
        progressed = activity.progressed
        beat = Heartbeat(step, None if progressed is None else max(now - progressed, 0.0), activity.phase)
        beat.model, beat.paused, beat.loader = activity.model, activity.paused, activity.loader
        beat.wrapped, beat.startup = activity.wrapped, activity.startup
        with self._guard:
            self._describe_nccl(beat)
            if beat.idle is not None and beat.idle < min(self._queues_after, 0.5):
                self.stirring.forget()
                self._counters = None
            else:
                self._inspect(beat, progressed, now)
        return beat

    def _describe_nccl(self, beat: Heartbeat) -> None:
        timeouts = nccl.timeouts()
        # The hub needs the evidence before NCCL's timeout ends the ranks.
        self._queues_after = min([self._stall_timeout, *timeouts]) / 3
        if timeouts:
            beat.nccl_timeout, beat.compiled = max(timeouts), _has_compiled()
            beat.can_show_starts = nccl.can_show_starts()

    def _inspect(self, beat: Heartbeat, progressed: float | None, now: float) -> None:
        """Adds to the heartbeat of an idle rank where its training thread is, and what it waits for."""
        if not (tops := _training_frames(self._thread)):
            return
        if (position := ([(id(top), top.f_lasti) for top in tops], progressed)) != self._position:
            self._position, self._since = position, now
        in_torch = any(_DISTRIBUTED in top.f_code.co_filename for top in tops)
        beat.in_collective = in_torch and now - self._since >= _BLOCKED_AFTER
        groups = nccl.counters()
        still = self._time_without_change(groups, now)
        if still >= _BLOCKED_AFTER and (busy := nccl.busy_timeouts(groups)):
            beat.waiting, beat.nccl_timeout = still, min(busy)
        if not self._explains:
            return
        self.stirring.look(tops[0], now)
        beat.busy = self.stirring.is_busy and not (in_torch or beat.waiting)
        if self.stirring.progressed > -math.inf:
            beat.since_io = now - self.stirring.progressed
        queues = self._stalled_queues(groups) if still >= self._queues_after else None
        if groups and queues and queues.exchanging:
            beat.waiting = still
        # A rank that never logs may still be the stuck one, but a stack in its every frame would be costly.
        if (now - self._stack_sent if beat.idle is None else beat.idle) >= min(
            self._queues_after, _STACK_AFTER
        ):
            self._stack_sent, beat.stack, beat.queues = now, _stack(tops), queues

    def _time_without_change(self, groups: list[nccl.Counters], now: float) -> float:
        on_hosts = collectives.dump(entries=False, ask_device=False)
        counters = collectives.issued(), len(collectives.process_groups()), on_hosts, groups
        if counters != self._counters:
            self._counters, self._counters_since, self._queues = counters, now, None
        return now - self._counters_since

    def _stalled_queues(self, groups: list[nccl.Counters]) -> Queues | None:
        """A full dump is slow. So it is taken once, when no group has moved for long."""
        if self._queues is None:
            recording = collectives.read(collectives.dump(ask_device=False), collectives.groups())
            self._queues = collectives.queues(recording)
            nccl.add_to(self._queues, groups)
            if self._looks_idle(groups):
                nccl.IDLE_CHECK.begin()
                return None
        if self._looks_idle(groups) and nccl.IDLE_CHECK.found_work:
            return msgspec.structs.replace(self._queues, exchanging=True)
        return self._queues

    @staticmethod
    def _looks_idle(groups: list[nccl.Counters]) -> bool:
        return bool(groups) and not any(group.is_busy for group in groups)


def _has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def _training_frames(thread: int) -> list[FrameType]:
    """The innermost frame of the training thread, and in backward those of the threads that do its work.

    On a GPU, autograd runs hooks and functions on threads of its own, which Python did not start.
    """
    # With this thread's own frame among them, a cycle would keep the user's frames and their tensors alive.
    own = None if thread == threading.get_ident() else threading.get_ident()
    frames = {other: top for other, top in current_frames().items() if other != own}
    if (top := frames.get(thread)) is None:
        return []
    if _AUTOGRAD not in top.f_code.co_filename:
        return [top]
    started = {each.ident for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}
    return [top, *(frame for other, frame in frames.items() if other not in started and other != thread)]


def _stack(tops: list[FrameType]) -> str:
    text = "\n  In backward, on autograd's thread:\n".join(map(_lines_of, tops))
    return text[-_STACK_CHARACTERS:].encode(errors="replace").decode()


def _lines_of(top: FrameType) -> str:
    frames = [each for each in traceback.walk_stack(top) if each[0] is top or not _is_ours(each[0])]
    frames[_INNERMOST:] = [each for each in frames[_INNERMOST:] if not _is_torchs(each[0])]
    lines = [f'  File "{f.f_code.co_filename}", line {n}, in {f.f_code.co_name}' for f, n in frames]
    return "\n".join(reversed(lines[:_STACK_DEPTH]))


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
