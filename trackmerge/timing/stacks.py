"""The thread that samples the training thread's stack."""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType

from trackmerge.model.clock import Clock
from trackmerge.model.notices import FailOpen
from trackmerge.rank.threads import current_frames
from trackmerge.timing.naming import Level, Namer, levels_of
from trackmerge.timing.parts import OTHER, UNSPLIT
from trackmerge.timing.step import Sample, Stretch
from trackmerge.timing.timeline import Timeline

_INTERVAL = 1 / 11  # On average. Regular samples could keep step with the loop.
_MAX_WAITING = 8_192  # Beyond this, they are thinned.


class Stacks:
    """Samples wait here until their stretch of time is added up. None is taken while the model computes."""

    def __init__(self, clock: Clock) -> None:
        self.namer = Namer()
        # It is shown each stack's innermost frame, on this thread, and says whether a model is at work in it.
        self.is_in_model: Callable[[FrameType], bool] = lambda frame: False
        self._now = clock.precise
        self._waiting: deque[tuple[float, float, list[Level], bool]] = deque()
        self._sparseness = 1
        self._lock = threading.Lock()
        self._running = threading.Lock()  # Held until `stop`. Waiting on it costs far less than on an Event.
        self._running.acquire()
        self._thread: threading.Thread | None = None

    def start(self, timeline: Timeline) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._run, args=[timeline], name="trackmerge-stacks", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """It does not wait, since a forked child has no such thread."""
        if self._running.locked():
            self._running.release()

    def hand_out(self, stretches: list[Stretch]) -> None:
        """Gives each the samples of the time in which it held the device up."""
        waiting = self._waiting
        if not (stretches and waiting and waiting[0][0] <= stretches[-1].ended):
            return
        with self._lock:
            self._sparseness = 1
            for stretch in stretches:
                is_gap = stretch.part.phase == OTHER and not (stretch.part.pause or stretch.part is UNSPLIT)
                since, samples = stretch.ended - stretch.host / 1000 if is_gap else stretch.began, []
                while waiting and waiting[0][0] <= stretch.ended:
                    time, weight, levels, in_model = waiting.popleft()
                    if time >= since:
                        place, computes = self.namer.name(levels)
                        samples.append(Sample(time, weight, place, computes or in_model))
                stretch.samples = tuple(samples)

    def _run(self, timeline: Timeline) -> None:
        chance, guard = random.Random(), FailOpen("the sampling of stacks")
        while True:
            interval = _INTERVAL * self._sparseness
            due = self._now() + (delay := interval * chance.uniform(0.2, 1.8))
            if self._running.acquire(timeout=delay):
                return
            if not timeline.part.computes:
                with guard:
                    # A call that holds Python's lock makes the sample late, and it then stands for that time too.
                    self._sample(timeline.thread or 0, interval + max(self._now() - due, 0.0))

    def _sample(self, thread: int, weight: float) -> None:
        time, top = self._now(), current_frames().get(thread)
        if top is None:
            return
        sample = time, weight, levels_of(top), self.is_in_model(top)
        with self._lock:
            self._waiting.append(sample)
            if len(self._waiting) > _MAX_WAITING:
                kept = [(at, 2 * stands_for, *rest) for at, stands_for, *rest in list(self._waiting)[::2]]
                self._waiting.clear()
                self._waiting.extend(kept)  # type: ignore[arg-type]
                self._sparseness *= 2
