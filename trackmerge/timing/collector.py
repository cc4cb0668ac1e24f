"""Times Python's garbage collector, which stops every thread while it runs."""

from __future__ import annotations

import contextlib
import gc
import time
from collections import deque
from typing import Any

_MAX_PAUSES = 4_096


class Collector:
    """Keeps the pauses from the first `take` until `remove`."""

    def __init__(self) -> None:
        self._began = 0.0
        self._pauses: deque[tuple[float, float]] = deque(
            maxlen=_MAX_PAUSES
        )  # When each ended, and its seconds.
        self._watching = False

    def take(self, since: float, until: float) -> float:
        """The milliseconds between these moments, which are on `time.perf_counter`."""
        if not self._watching:
            self._watching, self._began = True, time.perf_counter()
            gc.callbacks.append(self._note)
        seconds = 0.0
        while self._pauses and self._pauses[0][0] <= until:
            ended, length = self._pauses.popleft()
            seconds += length * (ended > since)
        return seconds * 1000

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._note)

    def _note(self, phase: str, info: Any) -> None:
        now = time.perf_counter()
        if phase == "stop":
            self._pauses.append((now, now - self._began))
        self._began = now
