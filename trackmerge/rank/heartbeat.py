"""Watches the training thread from outside, so that the hub can tell what a quiet rank is doing.

The training thread only notes its phase and the time of its latest progress. The sender turns those into the
heartbeat of each frame. Once the rank has been idle for a while, the sender also looks at the training thread's
stack, its I/O counters and the state of its collectives, from which the hub explains a stall.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import traceback
from types import FrameType

from trackmerge.model.clock import Clock
from trackmerge.model.config import Config
from trackmerge.model.frames import Heartbeat, Queues
from trackmerge.model.notices import FailOpen
from trackmerge.probes import collectives
from trackmerge.probes.io import Transfers

_DISTRIBUTED = os.path.join("torch", "distributed", "")
_BLOCKED_AFTER = 1.5
_STACK_DEPTH = 30
_INNERMOST = 4  # Beyond these, torch's frames and ours are left out, so that the user's own are in sight.
_STACK_CHARACTERS = 8_000


class Activity:
    """What the training thread is doing. That thread writes these fields, and the sender reads them."""

    __slots__ = ("_wall", "loader", "model", "paused", "phase", "progressed", "startup", "wrapped")

    def __init__(self, clock: Clock) -> None:
        self._wall = clock.wall
        self.progressed: float | None = None  # When a value or a timed phase last came.
        self.phase = ""
        self.paused = self.loader = False
        self.model = 0  # Equal on ranks that run the same instrumented models.
        self.wrapped = clock.wall()
        self.startup: float | None = None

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
        self._transfers = Transfers(native_ids.get(self._thread))
        self._explains = "stall" not in config.disabled_checks
        self._stack_after, self._queues_after = min(config.stall_timeout / 3, 10.0), config.stall_timeout / 3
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
        if beat.idle is not None and beat.idle < min(self._stack_after, 0.5):
            self._transfers.forget()
            return beat
        with self._guard:
            self._inspect(beat, progressed, now)
        return beat

    def _inspect(self, beat: Heartbeat, progressed: float | None, now: float) -> None:
        """Adds to the heartbeat of an idle rank where its training thread is, and what it waits for."""
        if (top := sys._current_frames().get(self._thread)) is None:
            return
        if (position := (id(top), top.f_lasti, progressed)) != self._position:
            self._position, self._since = position, now
        beat.in_collective = _DISTRIBUTED in top.f_code.co_filename and now - self._since >= _BLOCKED_AFTER
        if not self._explains:
            return
        if (moved := self._transfers.latest(now)) > -math.inf:
            beat.since_io = now - moved
        queues = self._stalled_queues(now)
        # A rank that never logs may still be the stuck one, but a stack in its every frame would be costly.
        if (now - self._stack_sent if beat.idle is None else beat.idle) >= self._stack_after:
            self._stack_sent, beat.stack, beat.queues = now, _stack(top), queues

    def _stalled_queues(self, now: float) -> Queues | None:
        """A full dump is slow, and asks the device. So it is taken once, when no group has moved for long."""
        counters = collectives.issued(), len(collectives.groups()), collectives.dump(entries=False)
        if counters != self._counters:
            self._counters, self._counters_since, self._queues = counters, now, None
        if self._queues is None and now - self._counters_since >= self._queues_after:
            self._queues = collectives.queues(collectives.read(collectives.dump(), collectives.groups()))
        return self._queues


def _stack(top: FrameType) -> str:
    frames = list(traceback.walk_stack(top))
    frames[_INNERMOST:] = [each for each in frames[_INNERMOST:] if not _is_library_frame(each[0])]
    lines = [f'  File "{f.f_code.co_filename}", line {n}, in {f.f_code.co_name}' for f, n in frames]
    return "\n".join(reversed(lines[:_STACK_DEPTH]))[-_STACK_CHARACTERS:].encode(errors="replace").decode()


def _is_library_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "trackmerge")
