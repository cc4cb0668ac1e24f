"""The source of time for a rank or for the hub."""

from __future__ import annotations

import time


class Clock:
    """Tests inject one that they set by hand. The attributes are the functions themselves, to save a call."""

    def __init__(self) -> None:
        self.wall = time.time
        self.precise = time.perf_counter  # For durations. It never goes back.
        self.monotonic = time.monotonic  # For deadlines. All processes of a host share it.
