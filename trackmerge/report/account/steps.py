"""Sums one attempt's phases by step, in bounded memory."""

from __future__ import annotations

import numpy as np

from trackmerge.model import keys
from trackmerge.model.records import Points, Table

PHASES = (
    "step",
    "data",
    "forward",
    "backward",
    "sync",
    "optimizer",
    "other",
    "wait",
    "evaluation",
    "checkpoint",
)
# Beside those: the number of steps, of steps with measured waiting, and their length less data; and the
# same two by the logs, for a loop whose steps are not timed.
COLUMNS = (*PHASES, "steps", "sampled", "sampled_rest", "logged", "logged_steps")
_COLUMN = {name: column for column, name in enumerate(COLUMNS)}
_MAX_BUCKETS = 8_192
_MAX_RECENT = 10_000


class StepSums:
    """Seconds, summed over ranks. A bucket is one step at first, and `width` steps once there are too many."""

    def __init__(self) -> None:
        self.width = 1
        self.ranks = 1  # The most that have timed a step.
        self._buckets: dict[int, list[float]] = {}
        # What each point has added, for a correction to replace: its step, its sum, and its number of rank-steps.
        self._recent: dict[tuple[str, int, int], tuple[int, float, float]] = {}
        self._last_logged: int | None = None

    def add(self, points: Points, every_n_steps: int) -> None:
        names = ["logged" if key == keys.STEP_RATE_KEY else key.phase for key in points.keys]
        wanted = np.array([name in (*PHASES, "logged") for name in names])[points.table["key"]]
        table = points.table[wanted]
        # A share's weight is the number of steps that it stands for.
        starts = (np.cumsum(points.table["count"], dtype=np.int64) - points.table["count"])[wanted]
        weights = (
            points.shares["weight"][starts] if len(points.shares) else np.full(len(table), every_n_steps)
        )
        rows = table[["key", "visit", "slot", "step", "count", "value", "revision"]].tolist()
        for (key, visit, slot, step, count, value, revision), weight in zip(
            rows, weights.tolist(), strict=True
        ):
            if names[key] == "logged":
                self._add_rate(step, value, revision)
            elif 0 <= value < np.inf:
                self.ranks = max(self.ranks, count)
                self._add_phase((names[key], visit, slot), step, value / 1000, count * weight, revision)
        if len(self._recent) > 2 * _MAX_RECENT:
            self._recent = dict(list(self._recent.items())[-_MAX_RECENT:])
        while len(self._buckets) > _MAX_BUCKETS:
            self._widen()

    def table(self) -> tuple[Table, dict[str, Table]]:
        """Each bucket's first step, and the columns as means over the ranks."""
        order = sorted(self._buckets)
        rows = np.array([self._buckets[bucket] for bucket in order]).reshape(-1, len(COLUMNS))
        rows[:, : _COLUMN["logged"]] /= self.ranks
        return np.array(order, np.int64) * self.width, dict(zip(COLUMNS, rows.T, strict=True))

    def _add_phase(
        self, place: tuple[str, int, int], step: int, mean: float, count: float, revision: int
    ) -> None:
        name, visit, slot = place
        if revision and place not in self._recent:
            return
        if name == "wait":
            if revision or (whole := self._recent.get(("step", visit, slot))) is None:
                return
            step, seconds, count = whole
            self._bump(step, "sampled", count)
            self._bump(step, "sampled_rest", seconds - self._recent.get(("data", visit, slot), (0, 0.0))[1])
        earlier, self._recent[place] = self._recent.get(place), (step, mean * count, count)
        for sign, (at, seconds, steps) in ((1, self._recent[place]), *([(-1, earlier)] if earlier else ())):
            self._bump(at, name, sign * seconds)
            if name == "step":
                self._bump(at, "steps", sign * steps)

    def _add_rate(self, step: int, rate: float, revision: int) -> None:
        if not revision and rate > 0:
            steps = 1 if self._last_logged is None or step <= self._last_logged else step - self._last_logged
            self._last_logged = step
            self._bump(step, "logged", steps / rate)
            self._bump(step, "logged_steps", steps)

    def _bump(self, step: int, column: str, amount: float) -> None:
        if (bucket := self._buckets.get(step // self.width)) is None:
            bucket = self._buckets[step // self.width] = [0.0] * len(COLUMNS)
        bucket[_COLUMN[column]] += amount

    def _widen(self) -> None:
        narrow, self._buckets, self.width = self._buckets, {}, self.width * 2
        for number, row in narrow.items():
            wide = self._buckets.get(number // 2)
            self._buckets[number // 2] = [a + b for a, b in zip(wide, row, strict=True)] if wide else row
