"""The parts that time one session of a tracker, joined to each other."""

from __future__ import annotations

import threading
from collections.abc import Callable

from trackmerge.rank.context import RankContext
from trackmerge.timing.books import Books
from trackmerge.timing.guard import TimingGuard
from trackmerge.timing.stacks import Stacks
from trackmerge.timing.steps import Steps
from trackmerge.timing.stopwatch import Stopwatch
from trackmerge.timing.surveyor import Surveyor
from trackmerge.timing.timeline import Timeline

_DEVICE_WAIT = 2.0


class Works:
    """Any thread may `flush` or `finish` it, but only the training thread asks the device."""

    def __init__(
        self,
        context: RankContext,
        world_size: int,
        framework_step: Callable[[], int | None],
        guard: TimingGuard,
    ) -> None:
        self.guard = guard
        self.stopwatch = Stopwatch(context.clock, context.devices)
        self.stacks = Stacks(context.clock)
        self.books = Books(context, self.stopwatch, self.stacks, guard)
        self.steps = Steps(self.books.take, self.stopwatch, context.clock, framework_step)
        self.timeline = timeline = Timeline(self.steps, self.stopwatch, context.activity, context.clock)
        self._surveyor = Surveyor(context, timeline, world_size)
        self._samples = "stacks" not in context.config.disabled_checks
        self.books.on_end = self._surveyor.add
        self.books.may_ask_device = lambda: timeline.is_mine

    def train_here(self) -> None:
        """The calling thread is the one that trains."""
        self.timeline.thread = threading.get_ident()

    def sample(self) -> None:
        """It is known by now what compute is, so the rest can be named."""
        if self._samples:
            with self.guard.minor:
                self.stacks.start(self.timeline)

    def flush(self) -> None:
        """Records the steps that are over, without waiting for a device."""
        if self.steps.looks_over and not self.timeline.open:
            self.steps.end()
        self.books.flush()

    def finish(self) -> None:
        with self.guard:
            self.timeline.finish()
            if self.steps.looks_over:
                self.steps.end()
            self.steps.end(last=True)
        with self.guard:
            self.books.flush(_DEVICE_WAIT, last=True)
        with self.guard.minor:
            self._surveyor.survey(ask_device=self.timeline.is_mine)

    def close(self) -> None:
        self.stacks.stop()
        self.books.close()
