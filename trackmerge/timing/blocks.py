"""The blocks that are open on the training thread: the user's, a framework's, and the calls of a loader."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from trackmerge.rank.context import RankContext
from trackmerge.timing.iterations import Iterations
from trackmerge.timing.parts import OTHER, PAUSE, PHASES, UNLABELLED, Label
from trackmerge.timing.phases import Phases
from trackmerge.timing.stopwatch import Moment, Stopwatch
from trackmerge.timing.timeline import Timeline


class _Open(NamedTuple):
    """A block that has been entered, and not yet left."""

    name: str
    kind: str
    start: Moment


class Blocks:
    """With `phases`, hooks say what lies around the blocks. Without, that is `other`."""

    def __init__(self, context: RankContext, iterations: Iterations, stopwatch: Stopwatch) -> None:
        self.timeline = Timeline(iterations)
        self.phases: Phases | None = None
        self._iterations, self._stopwatch = iterations, stopwatch
        self._activity, self._wall = context.activity, context.clock.wall
        self._open: list[_Open] = []
        self._loading = 0  # One loader may draw from another.
        self._since: Moment | None = None  # Without phases, how far the timeline has been added.
        self._pause: tuple[str, Moment] | None = None  # The innermost. Pauses do not overlap.
        self._paused = 0.0

    def __contains__(self, name: str) -> bool:
        return any(block.name == name for block in self._open)

    def begin_steps(self) -> None:
        """The start of the job is over."""
        if self._activity.startup is None:
            self._activity.startup = max(self._wall() - self._activity.wrapped - self._paused, 0.0)

    def enter(self, name: str, kind: str) -> None:
        if kind != PAUSE:
            self.begin_steps()
        # Between hooks a pause is no sign that a step is over, since one may hold several.
        may_end = "step" not in self and not (kind == PAUSE and self.phases)
        self._iterations.enter(name, by_hand=True, may_end=may_end)
        now = self._stopwatch.mark()
        self._open.append(_Open(name, kind, now))
        self._activity.loader |= name == "data"
        self._change(now)

    def leave(self, name: str) -> None:
        block = next(block for block in self._open if block.name == name)
        self._open.remove(block)  # First of all, so that an error below does not leave the block open.
        now = self._stopwatch.mark()
        if block.kind != PAUSE:
            self._iterations.add_block(name, block.start, now)
        self._change(now)
        if name == "optimizer" and not self.phases:
            self._iterations.count(name)

    def loading(self, begins: bool) -> None:
        self._loading = max(self._loading + (1 if begins else -1), 0)
        if self._loading == begins:
            self._activity.loader |= not self._iterations.evaluating and self._pause is None
            self._change(self._stopwatch.mark())

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For slow work of our own, which belongs to no step."""
        label = self.timeline.label
        self.timeline.relabel(self._stopwatch.mark(), Label(kind=PAUSE))
        try:
            yield
        finally:
            self.timeline.relabel(self._stopwatch.mark(), label)

    def finish(self) -> None:
        """A pause that the end of the job cuts short still counts."""
        if self._pause:
            self._end_pause(self._stopwatch.mark_on_host())

    def _change(self, now: Moment) -> None:
        label, pause = UNLABELLED, None
        for block in self._open:
            label = label.within(block.name, block.kind)
            pause = block.name if block.kind == PAUSE else pause
        if self._loading and label.phase != "data" and not pause:
            label = Label("data", "", "data", loading=True)
        if pause != (self._pause and self._pause[0]):
            self._end_pause(now)
            self._pause = None if pause is None else (pause, now)
        self.timeline.relabel(now, label)
        if self.phases is None:
            self.timeline.add(OTHER, self._since or now, now)
            self._since = now
        elif self.timeline.full:
            self.phases.catch_up(now)
        self._activity.paused = pause is not None
        self._activity.enter(label.block or (self.phases.phase if self.phases else ""))

    def _end_pause(self, now: Moment) -> None:
        if self._pause:
            name, start = self._pause
            around = [
                block.name
                for block in self._open
                if block.name in (*PHASES, "step") and block.kind != PAUSE and block.start.host <= start.host
            ]
            self._iterations.add_block(name, start, now, pause_in=around)
            self._pause, self._paused = None, self._paused + now.host - start.host
