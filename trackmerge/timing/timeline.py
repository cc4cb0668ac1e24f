"""The spans that are open on the training thread. Each begin or end of one finishes a stretch of time.

In a step that is not split, forward, backward and the optimizer finish none. Only their time on the host is added up.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator

from trackmerge.model.clock import Clock
from trackmerge.rank.heartbeat import Activity
from trackmerge.timing.parts import (
    ASIDE,
    BACKWARD,
    FORWARD,
    GAP,
    LOADING,
    OPTIMIZER,
    PAUSE,
    UNSPLIT,
    Part,
    Span,
)
from trackmerge.timing.steps import Steps
from trackmerge.timing.stopwatch import Stopwatch

_MAX_STRETCHES = 2_000  # A longer step is added up in pieces.
_BRIEF = {span: GAP.within(span) for span in (FORWARD, BACKWARD, OPTIMIZER)}


class Timeline:
    """Only `thread` may use it, or autograd's threads while that one waits for them."""

    def __init__(self, steps: Steps, stopwatch: Stopwatch, activity: Activity, clock: Clock) -> None:
        self.thread: int | None = None
        self.part = GAP
        self.open: list[Span] = []
        self._around: list[tuple[Part, object]] = []  # The part and the site before each open span.
        self._site: object = None
        self._steps, self._stretches, self._lap = steps, steps.stretches, stopwatch.lap
        self._activity, self._now = activity, clock.precise
        self._brief_since: float | None = None  # When the span began that has not finished a stretch.
        self._busy = 0.0  # The seconds of such spans in the stretch under way.

    @property
    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()

    def enter(self, span: Span, site: object = None, entry: Hashable = None) -> None:
        """A span that has an `entry` may begin a step, if the last step had the same entry."""
        part, steps = self.part, self._steps
        is_brief = part is GAP and steps.is_brief and span in _BRIEF
        # The later spans of such a step tell nothing about which step it is.
        if entry is not None and not (is_brief and steps.current.hooked and not steps.current.stepped):
            steps.enter(span, entry, may_end=not (part.in_step_block or part.computes))
        self.open.append(span)
        self._around.append((part, self._site))
        if is_brief:
            self.part, self._brief_since, self._activity.phase = _BRIEF[span], self._now(), span.name
        else:
            self._turn(part.inner.get(span) or part.within(span), site)

    def leave(self, span: Span) -> None:
        spans = self.open
        if spans and spans[-1] is span:
            spans.pop()
            if self._brief_since is not None and span is not OPTIMIZER:
                self._busy += self._now() - self._brief_since
                self.part, self._brief_since, self._activity.phase = self._around.pop()[0], None, GAP.name
                return
            self._turn(*self._around.pop())
        elif span in spans:  # Generators and frameworks' hooks may close spans in any order.
            spans.remove(span)
            parts = [functools.reduce(Part.within, spans[:depth], GAP) for depth in range(len(spans) + 1)]
            self._around = [(part, None) for part in parts[:-1]]
            self._turn(parts[-1], None)
        if len(self._stretches) > _MAX_STRETCHES:
            self._steps.hand_over_piece()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For slow work of our own, which belongs to no step."""
        self.enter(ASIDE)
        try:
            yield
        finally:
            self.leave(ASIDE)

    def finish(self) -> None:
        """A span that the end of the job cuts short still counts. But a loader that has not returned fed no step."""
        self._finish_stretch(GAP if self.part.phase == LOADING.phase else self.part, on_device=False)
        self._activity.phase, self._activity.paused = "", False

    def _turn(self, part: Part, site: object) -> None:
        ended, self.part = self.part, part  # First of all, so that an error below leaves no span open.
        self._finish_stretch(ended, on_device=True)
        self._site, self._activity.paused = site, part.kind == PAUSE
        self._activity.enter(part.pause or part.name)

    def _finish_stretch(self, part: Part, *, on_device: bool) -> None:
        if self._brief_since is None and not self._busy:
            self._stretches.append(self._lap(part, self._site, on_device))
            return
        stretch = self._lap(UNSPLIT, None, on_device)
        busy = self._busy + (0.0 if self._brief_since is None else stretch.ended - self._brief_since)
        stretch.host, self._brief_since, self._busy = max(stretch.ms - 1000 * busy, 0.0), None, 0.0
        self._stretches.append(stretch)
