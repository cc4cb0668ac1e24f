"""What a rank's training thread is doing."""

from __future__ import annotations

from trackmerge.model.clock import Clock


class Activity:
    """The training thread writes it, and the heartbeat reads it."""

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
