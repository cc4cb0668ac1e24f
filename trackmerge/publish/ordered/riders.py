"""The series of ours that make no row, and ride in the user's: times and rates, samples, and findings.

Times are averaged into their row before they are thinned, since the mean of what a thinner keeps would overweight
the spikes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from trackmerge.model import keys
from trackmerge.model.records import Key, Scope, Series
from trackmerge.publish.ordered.points import Point, mean_of
from trackmerge.publish.ordered.waiting import LONGEST_WAIT

_MAX_STEPS = 1_000  # Of one key. Past it, the steps that wait for the same row are averaged early.
_MAX_HEALTH_VALUES = 200
_LONGEST_CORRECTION = 100  # In points from a key's newest.


class Health(NamedTuple):
    """One value of a `health/` series."""

    series: Series
    value: float
    step: int
    time: float


class Riders(msgspec.Struct):
    """A row gets the mean of the times since the last row, the latest samples, and the findings that are new."""

    stepped: dict[Key, list[Point]] = {}
    sampled: dict[Key, list[Point]] = {}
    health: list[Health] = []
    has_ridden: bool = False  # Some row has had samples.
    timed_step: int | None = None
    timed_at: float = 0.0

    def timed_up_to(self, now: float) -> int | None:
        """The last step whose times are known. None if no step has been timed of late."""
        return self.timed_step if now - self.timed_at < LONGEST_WAIT else None

    def add(self, point: Point) -> None:
        """The correction of a point that has had its row stays in the journal."""
        waiting = (self.sampled if point.key.sampled else self.stepped).setdefault(point.key, [])
        if not point.revision:
            waiting.append(point)
            if point.key.phase:
                self.timed_step, self.timed_at = point.step, point.time
            return
        for index in range(len(waiting) - 1, max(len(waiting) - _LONGEST_CORRECTION, 0) - 1, -1):
            earlier = waiting[index]
            if (earlier.slot, earlier.visit, earlier.weight) == (point.slot, point.visit, None):
                waiting[index] = point

    def add_health(self, value: Health) -> None:
        if value.series.key == keys.DROPPED_KEY:  # It is a running total.
            self.health = [each for each in self.health if each.series != value.series]
        self.health = [*self.health[1 - _MAX_HEALTH_VALUES :], value]

    def shrink(self, before: float) -> None:
        """Keeps memory bounded while no row comes. No row before that time is still to be filled."""
        for waiting in self.sampled.values():
            del waiting[: max(_leading(waiting, lambda point: point.time < before) - 1, 0)]
        if any(len(waiting) > _MAX_STEPS for waiting in self.stepped.values()):
            for point in self._means(lambda point: point.time < before - LONGEST_WAIT):
                self.stepped.setdefault(point.key, []).insert(0, point)

    def take_stepped(self, step: int | None, time: float) -> list[Point]:
        """For a row of that step and time. The time decides where the steps do not, or are not the same count."""
        if step is None:
            return self._means(lambda point: point.time <= time)
        return self._means(lambda point: point.step <= step or point.time < time - LONGEST_WAIT)

    def take_sampled(self, time: float) -> list[Point]:
        """The first row of a job may be older than the first sample, and takes it all the same."""
        taken = []
        for waiting in self.sampled.values():
            count = _leading(waiting, lambda point: point.slot <= time * 1000)
            if count := count or min(len(waiting), not self.has_ridden):
                taken.append(waiting[count - 1])
                del waiting[:count]
        self.has_ridden |= bool(taken)
        return taken

    def take_health(self, step: int | None, time: float) -> dict[Series, float]:
        """A row holds one value of a series, so a finding's further ranks go in the next rows."""
        taken: dict[Series, float] = {}
        left = []
        for each in self.health:
            if each.series not in taken and (each.time <= time or (step is not None and each.step <= step)):
                taken[each.series] = each.value
            else:
                left.append(each)
        self.health = left
        return taken

    def _means(self, belongs: Callable[[Point], bool]) -> list[Point]:
        taken: dict[Key, list[Point]] = {}
        for key, waiting in self.stepped.items():
            if count := _leading(waiting, belongs):
                taken[key] = waiting[:count]
                del waiting[:count]
        # A rate over several steps is their work over their time, so each step counts by its length.
        seconds = {p.slot: 1 / p.value for p in taken.get(keys.STEP_RATE_KEY, ()) if 0 < p.value < 1e300}
        usual = sum(seconds.values()) / len(seconds) if seconds else 1.0
        means = []
        for key, points in taken.items():
            is_rate = key.scope == Scope.DERIVED and not key.phase
            weights = [p.weight or (seconds.get(p.slot, usual) if is_rate else 1.0) for p in points]
            means.append(mean_of(points, weights))
        return means


def _leading(points: list[Point], belongs: Callable[[Point], bool]) -> int:
    return next((index for index, point in enumerate(points) if not belongs(point)), len(points))
