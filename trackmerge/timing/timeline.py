"""The spans that are open on the training thread. Each begin or end of one finishes a stretch of time."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator

from trackmerge.rank.heartbeat import Activity
from trackmerge.timing.parts import ASIDE, GAP, PAUSE, Part, Span
from trackmerge.timing.step import Stretch
from trackmerge.timing.steps import Steps
from trackmerge.timing.stopwatch import Stopwatch

_MAX_STRETCHES = 2_000  # A longer step is added up in pieces.


class Timeline:
    """Only `thread` may use it, or autograd's threads while that one waits for them."""

    def __init__(self, steps: Steps, stopwatch: Stopwatch, activity: Activity) -> None:
        self.thread: int | None = None
        self.part = GAP
        self.open: list[Span] = []
        self._around: list[tuple[Part, object]] = []  # The part and the site before each open span.
        self._site: object = None
        self._steps, self._stretches, self._lap = steps, steps.stretches, stopwatch.lap
        self._activity = activity

    @property
    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()

    def enter(self, span: Span, site: object = None, entry: Hashable = None) -> None:
        """A span that has an `entry` may begin a step, if the last step had the same entry."""
        part = self.part
        if entry is not None:
            self._steps.enter(span, entry, may_end=not (part.in_step_block or part.computes))
        self.open.append(span)
        self._around.append((part, self._site))
        self._turn(part.inner.get(span) or part.within(span), site)

    def leave(self, span: Span) -> None:
        spans = self.open
        if spans and spans[-1] is span:
            spans.pop()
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
        """A span that the end of the job cuts short still counts."""
        self._stretches.append(self._lap(self.part, self._site, on_device=False))
        self._activity.phase, self._activity.paused = "", False

    def _turn(self, part: Part, site: object) -> None:
        ended, self.part = self.part, part  # First of all, so that an error below leaves no span open.
        stretch: Stretch = self._lap(ended, self._site)
        self._site = site
        self._stretches.append(stretch)
        self._activity.paused = part.kind == PAUSE
        self._activity.enter(part.pause or part.name)
