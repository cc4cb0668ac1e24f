"""Keeps all that we add to a run within an allowance, for trackers that slow down or fill up.

It works on the rows that the budget per minute has let through. A run begins with an allowance that is enough
for a short job at full resolution, and gains more with its age. Once it is spent, each of our series is sent as
windows that keep their lowest, highest and first non-finite value. The user's own curves always pass.
"""

from __future__ import annotations

import enum
import math

import msgspec

from trackmerge.merge.thinning import HOLDERS
from trackmerge.model import keys
from trackmerge.model.manifest import Ration, Volume
from trackmerge.model.records import Scope, Series, SeriesRow, Statistic

DAY = 86_400.0
_AT_START, _PER_DAY = 240_000, 240_000  # Under the promised 500,000 and 250,000 by more than a last window.
# Of a quota, this much is there at once. The rest comes ever more slowly, half of it in the first day.
_QUOTA_AT_START, _QUOTA_LATER = 0.35, 0.6

_VITAL_KEYS = ("gpu/utilization_percent", "gpu/memory_used_gib")
_VITAL_SECONDS = 30.0
# The most that one vital window is charged. In a job of many GPUs it would otherwise starve all other series.
_VITAL_CHARGE = _PER_DAY * _VITAL_SECONDS / DAY * 0.6


class _Lane(enum.Enum):
    """What becomes of a series once the allowance is spent."""

    FREE = "It passes, and costs nothing."
    VITAL = "It gets a window every 30 s."
    SLOW = "It gets a window whenever the allowance has grown by one."
    HOLDER = "It goes with the extreme whose rank it names."


class _Extremes:
    """One series' lowest, highest and first non-finite value in the open window, each with its row."""

    __slots__ = ("high", "high_row", "low", "low_row", "odd_row")

    def __init__(self) -> None:
        self.low, self.high = math.inf, -math.inf
        self.low_row: SeriesRow | None = None
        self.high_row: SeriesRow | None = None
        self.odd_row: SeriesRow | None = None

    def rows(self, statistic: Statistic) -> list[SeriesRow]:
        low = statistic == Statistic.MIN or (statistic != Statistic.MAX and self.low < self.high)
        kept = (
            self.low_row if low else None,
            None if statistic == Statistic.MIN else self.high_row,
            self.odd_row,
        )
        return [row for row in kept if row is not None]


class Rationer:
    """`ration` carries over to a hub that takes over, and to the run's next attempt."""

    def __init__(self, volume: Volume, ration: Ration, now: float) -> None:
        self.ration, self.thinning = ration, False
        self._volume, self._last = volume, now
        self._lanes: dict[Series, _Lane] = {}
        self._slow: dict[Series, _Extremes] = {}
        self._vital: dict[Series, _Extremes] = {}
        self._vital_end = -math.inf

    def take(self, rows: list[SeriesRow], now: float, *, closing: bool = False) -> list[SeriesRow] | None:
        """What goes out in place of these rows, or None if they go out as they are."""
        self.ration.age += max(now - self._last, 0.0)
        self._last = now
        if not self.thinning:
            cost = sum(self._lane(series) is not _Lane.FREE for row in rows for series in row.values)
            if cost <= self._allowance():
                self.ration.spent += cost
                return None
            self.thinning = True
        taken = []
        for row in rows:
            if row.step is None and row.time >= self._vital_end:
                taken += self._close(self._vital, _VITAL_CHARGE)
                self._vital_end = (row.time // _VITAL_SECONDS + 1) * _VITAL_SECONDS
            if free := self._absorb(row):
                taken.append(SeriesRow(row.step, row.time, free, row.axes))
        if closing:
            taken += self._close(self._vital, _VITAL_CHARGE)
        if closing or self._allowance() >= min(2 * len(self._slow), _AT_START):
            taken += self._close(self._slow, math.inf)
        return taken

    def _allowance(self) -> float:
        volume, ration = self._volume, self.ration
        earned = _AT_START + _PER_DAY * ration.age / DAY if volume.daily else math.inf
        if volume.quota is not None:
            earned = min(
                earned, volume.quota * (_QUOTA_AT_START + _QUOTA_LATER * ration.age / (ration.age + DAY))
            )
        elif volume.daily:
            ration.spent = max(
                ration.spent, earned - _AT_START
            )  # What quiet days leave over does not pile up.
        return earned - ration.spent

    def _lane(self, series: Series) -> _Lane:
        if (lane := self._lanes.get(series)) is None:
            key, has_quota = series.key, self._volume.quota is not None
            is_finding = key.scope == Scope.HEALTH and key != keys.DROPPED_KEY
            if (
                series.is_users
                or is_finding
                or (key.sampled and self._volume.spares_samples and not has_quota)
            ):
                lane = _Lane.FREE
            elif series.statistic in HOLDERS.values():
                lane = _Lane.HOLDER
            elif (
                key.sampled
                and key.name in _VITAL_KEYS
                and series.statistic == Statistic.MEMBER
                and not has_quota
            ):
                lane = _Lane.VITAL
            else:
                lane = _Lane.SLOW
            self._lanes[series] = lane
        return lane

    def _absorb(self, row: SeriesRow) -> dict[Series, float]:
        """Returns the values that are not rationed."""
        free, slow, vital = {}, self._slow, self._vital
        for series, value in row.values.items():
            if (seen := slow.get(series) or vital.get(series)) is None:
                if (lane := self._lane(series)) is _Lane.FREE:
                    free[series] = value
                if lane is _Lane.FREE or lane is _Lane.HOLDER:
                    continue
                seen = (slow if lane is _Lane.SLOW else vital)[series] = _Extremes()
            if seen.low <= value < seen.high:
                continue
            if not math.isfinite(value):
                seen.odd_row = seen.odd_row or row
                continue
            if value < seen.low:
                seen.low, seen.low_row = value, row
            if value >= seen.high:
                seen.high, seen.high_row = value, row
        return free

    def _close(self, window: dict[Series, _Extremes], most_charged: float) -> list[SeriesRow]:
        kept: dict[int, SeriesRow] = {}
        for series, seen in window.items():
            wanted = [series]
            if series.statistic in HOLDERS:
                wanted.append(msgspec.structs.replace(series, statistic=HOLDERS[series.statistic]))
            for row in seen.rows(series.statistic):
                values = kept.setdefault(id(row), SeriesRow(row.step, row.time, {}, row.axes)).values
                values.update((each, row.values[each]) for each in wanted if each in row.values)
        window.clear()
        self.ration.spent += min(sum(len(row.values) for row in kept.values()), most_charged)
        return sorted(kept.values(), key=lambda row: row.time)


def strictest(volumes: list[Volume]) -> Volume:
    """A job rations once, for all sinks that need it."""
    quotas = [volume.quota for volume in volumes if volume.quota is not None]
    return msgspec.structs.replace(volumes[0], quota=min(quotas, default=None))
