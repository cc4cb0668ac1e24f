"""Keeps the series that we add within a sink's allowance. The user's own curves never come here.

An allowance is a token bucket that fills with the time at which the values were logged. While it lasts, every value
is kept. After that, a *window* opens whenever the bucket has enough for one value of each series, and each series
sends its next value. In between, a value is kept only if it leaves its series' recent range, or is the first in its
window that is not finite. A reserve in the bucket pays for those.

Nothing is held back, so a value that is kept stands at its own step, and is sent with the record that it came in.
The decisions depend only on the records so far, so reading them again gives the same result.
"""

from __future__ import annotations

import math
from typing import Literal

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.config import Config
from trackmerge.model.manifest import Volume
from trackmerge.model.records import Table

DAY = 86_400.0
# With the vital values of 12 GPUs, these stay under the promised 500,000 on the first day and 250,000 on later ones.
_AT_START, _PER_DAY = 240_000, 175_000
# For a tracker with system metrics: what we add to its rows, and what to those. Together, under 0.3 GB a day.
_IN_ROWS, _IN_SYSTEM_METRICS = (500_000, 450_000), (400_000, 1_400_000)
_VITAL_SECONDS = 30.0
# Of a quota, this much is there at once. The rest comes ever more slowly, half of it in the first day.
_QUOTA_AT_START, _QUOTA_LATER = 0.35, 0.6
_STEP_SHARE = 0.2  # What per-step series get when samples come first and want it all.
_MARGIN = 0.5  # A spike lies outside the recent range by this share of its width.
_LEAST_IN_RANGE = 16  # Values.
_ISOLATED_SPIKES = 2  # So many in a window leave the range as it is, so that they do not hide the next.
_ACTIVE_SECONDS, _FORGOTTEN_SECONDS = 60.0, 600.0
_SERIES_ALWAYS_KEPT = 10_000
_LEAST_SLICES, _VALUES_PER_SLICE = 16, 500

# One value that could be sent. `cost` is 2 if another value goes with it, as the rank does with a maximum. An `alarm`
# is treated like a value that is not finite, and a `vital` series gets a free value every 30 s. A `curve` is a merged
# one of ours, such as a phase's time.
OFFER = np.dtype(
    [
        ("series", "<i8"),
        ("time", "<f8"),
        ("value", "<f8"),
        ("cost", "u1"),
        *((name, "?") for name in ("sampled", "curve", "alarm", "vital")),
    ]
)
# What is remembered of a series. Its recent range is that of the last `count` values, and of as many before them.
_SERIES = np.dtype(
    [
        *((name, "<i8") for name in ("series", "window", "count")),
        *((name, "<f8") for name in ("seen", "sent", "low", "high", "earlier_low", "earlier_high")),
        *((name, "u1") for name in ("cost", "lane", "spikes")),
        ("alarmed", "?"),
    ]
)
_STEPS, _SAMPLES = 0, 1  # The lanes. Each has windows of its own.


class Allowance(msgspec.Struct, frozen=True):
    """`burst` values may go at once. With a finite `taper`, the rate falls to a quarter in so many seconds."""

    name: Literal["minute", "day", "quota"]
    burst: float
    per_second: float
    samples: Literal["first", "alike", "exempt"] = "alike"
    taper: float = math.inf

    def earned(self, age: float) -> float:
        return self.per_second * age / (1 + age / self.taper)


def allowances(config: Config, volume: Volume | None) -> list[Allowance]:
    """All that apply to one sink. A value must pass each in turn."""
    # Where samples only ride in the rows, the daily allowance is enough for them.
    ride = volume is not None and volume.has_system_metrics and "max_values_per_minute" not in config.chosen
    limit = config.max_values_per_minute
    found = [Allowance("minute", limit, limit / 60, "exempt" if ride else "first")]
    if volume and volume.daily and volume.has_system_metrics:
        found.append(Allowance("day", _IN_ROWS[0], _IN_ROWS[1] / DAY))
    elif volume and volume.daily:
        found.append(
            Allowance("day", _AT_START, _PER_DAY / DAY, "exempt" if volume.spares_samples else "alike")
        )
    if volume and volume.quota is not None:
        found.append(
            Allowance("quota", volume.quota * _QUOTA_AT_START, volume.quota * _QUOTA_LATER / DAY, taper=DAY)
        )
    return found


def system_allowances(config: Config, volume: Volume | None) -> list[Allowance]:
    """Likewise for a tracker's system metrics. A user who sets the sample interval gets that frequency."""
    if not (volume and volume.has_system_metrics):
        return []
    found = allowances(config, None) if "max_values_per_minute" in config.chosen else []
    if volume.daily and "sample_interval" not in config.chosen:
        found.append(Allowance("day", _IN_SYSTEM_METRICS[0], _IN_SYSTEM_METRICS[1] / DAY))
    return found


class Thinner(msgspec.Struct):
    """The state of one allowance. `tokens` and `age` carry over to the run's next attempt."""

    allowance: Allowance
    tokens: float
    age: float = 0.0
    time: float = 0.0  # Of the newest value so far.
    thinned: bool = False  # Whether it has left out any value.
    owed: float = 0.0  # Tokens that are set aside for the lane of the steps.
    # The number of each lane's open window.
    windows: list[int] = msgspec.field(default_factory=lambda: [1, 1])
    series: Table = msgspec.field(default_factory=lambda: np.empty(0, _SERIES))  # Sorted.

    def keep(self, offers: Table) -> Table:
        """Marks the values to send. They are those of one record."""
        kept = np.ones(len(offers), bool)
        if not len(offers):
            return kept
        income = self._earn(float(offers["time"].max()))
        samples, burst = self.allowance.samples, self.allowance.burst
        lanes = np.where(offers["sampled"] & (samples != "alike"), _SAMPLES, _STEPS)
        exempt = (offers["sampled"] & (samples == "exempt")) | (
            offers["curve"] & (self.allowance.name == "minute")
        )
        limited = np.flatnonzero(~exempt)
        offers, lanes = offers.take(limited), lanes[limited]
        rows = self._rows_of(offers, lanes)
        active = self.series["seen"] > self.time - _ACTIVE_SECONDS
        # For each lane, the cost of one value of each series.
        widths = np.bincount(self.series["lane"], self.series["cost"] * active, 2)
        reserve = min(3 * widths.sum(), burst / 3)
        self.owed = min(self.owed + _STEP_SHARE * income, widths[_STEPS], burst / 4)
        for lane in (_SAMPLES, _STEPS):
            if lane == _SAMPLES:
                floor = reserve / 2 + self.owed
            else:  # Unless it is their turn, the steps leave enough for the next samples.
                floor = max(
                    min(reserve + min(2 * widths[_SAMPLES], burst / 4), self.tokens - self.owed), reserve / 2
                )
                floor = floor if samples == "first" else reserve
            if len(own := np.flatnonzero(lanes == lane)):
                before, width = self.tokens, min(widths[lane], burst / 4)
                kept[limited[own]] = self._keep_in_lane(
                    offers.take(own), rows[own], lane, width, floor, reserve
                )
                self.owed = max(self.owed - (before - self.tokens), 0) if lane == _STEPS else self.owed
        self.thinned |= not kept.all()
        self.tokens, self.owed = float(self.tokens), float(self.owed)
        return kept

    def _earn(self, time: float) -> float:
        age = self.age + (max(time - self.time, 0) if self.time else 0)
        income = self.allowance.earned(age) - self.allowance.earned(self.age)
        # What quiet times leave does not pile up.
        self.tokens = min(self.tokens + income, self.allowance.burst)
        self.age, self.time = age, max(time, self.time)
        return income

    def _rows_of(self, offers: Table, lanes: Table) -> Table:
        """Each value's row in `series`, which is added if it is new."""
        known, rows = np.zeros(len(offers), bool), np.empty(len(offers), np.int64)
        order = np.argsort(offers["series"])  # Searching in order is several times as fast.
        at, found = columns.find(self.series["series"], offers["series"][order])
        self.series["seen"][at], known[order[found]], rows[order[found]] = self.time, True, at
        if known.all():
            return rows
        _, first = np.unique(offers["series"][~known], return_index=True)
        first = np.flatnonzero(~known)[first]
        new = np.zeros(len(first), _SERIES)
        new["series"], new["cost"], new["lane"] = offers["series"][first], offers["cost"][first], lanes[first]
        new["low"] = new["high"] = new["earlier_low"] = new["earlier_high"] = np.nan
        new["seen"] = self.time
        if len(self.series) > _SERIES_ALWAYS_KEPT:
            self.series = columns.where(self.series, self.series["seen"] > self.time - _FORGOTTEN_SECONDS)
        joined = columns.concatenate([self.series, new])
        self.series = joined.take(np.argsort(joined["series"], kind="stable"))
        return np.searchsorted(self.series["series"], offers["series"])

    def _keep_in_lane(
        self, offers: Table, rows: Table, lane: int, width: float, floor: float, reserve: float
    ) -> Table:
        """Ordinary values may take the bucket down to `floor`. A record with many steps is cut into slices."""
        kept, cost = np.ones(len(offers), bool), int(offers["cost"].sum())
        if cost <= self.tokens - floor:
            self.windows[lane] += 1
            self._keep_in_slice(offers, rows, self.windows[lane], floor, reserve, whole=True)
            self.tokens -= cost
            return kept
        moments, moment_of = np.unique(offers["time"], return_inverse=True)
        affordable = min((self.tokens - floor) // (2 * width), cost // width, len(moments))
        count = int(max(min(affordable, max(len(offers) // _VALUES_PER_SLICE, _LEAST_SLICES)), 1))
        slices = moment_of * count // len(moments)
        order = np.argsort(slices, kind="stable")
        for own in np.split(order, columns.firsts(slices[order])[1:]):
            self.windows[lane] += bool(self.tokens - floor >= width)
            kept[own] = self._keep_in_slice(offers.take(own), rows[own], self.windows[lane], floor, reserve)
        return kept

    def _keep_in_slice(
        self, offers: Table, rows: Table, window: int, floor: float, reserve: float, *, whole: bool = False
    ) -> Table:
        """Of each series it considers the first value, the lowest, the highest and the first alarm."""
        order = np.argsort(rows, kind="stable")
        starts = columns.firsts(rows[order])
        series, first = self.series.take(rows[order[starts]]), order[starts]
        values = np.where(np.isfinite(offers["value"]) & ~offers["alarm"], offers["value"], np.nan)[order]
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        counts = np.diff(starts, append=len(order))
        # The emptier the reserve, the further out a value must lie.
        below, above = _distances(series, low, high) - _MARGIN * max(reserve / max(self.tokens, 1), 1)
        due, kept = series["window"] < window, np.full(len(offers), whole)
        if not whole:
            alarm, lowest, highest = (
                np.minimum.reduceat(np.where(match, order, len(order)), starts)
                for match in (
                    np.isnan(values),
                    values == np.repeat(low, counts),
                    values == np.repeat(high, counts),
                )
            )
            alarming = (alarm < len(order)) & ~series["alarmed"]
            spikes = np.concatenate([alarm[alarming], lowest[below > 0], highest[above > 0]])
            worth = np.concatenate([np.full(alarming.sum(), np.inf), below[below > 0], above[above > 0]])
            self._spend(offers, kept, spikes[np.argsort(-worth, kind="stable")], 0)
            self._spend(offers, kept, first[due][np.lexsort((first[due], series["window"][due]))], floor)
            due &= kept[first]
            series["alarmed"] = (series["alarmed"] & ~due) | np.append(kept, False)[alarm]
            if self.allowance.name == "day":
                periods = offers["time"][first] // _VITAL_SECONDS, series["sent"] // _VITAL_SECONDS
                kept[first[offers["vital"][first] & (periods[0] > periods[1])]] = True
        series["window"][due] = window
        series["sent"] = np.where(kept[first], offers["time"][first], series["sent"])
        _follow_range(series, due, counts, low, high, below > 0, above > 0)
        columns.put(self.series, rows[first], series)
        return kept

    def _spend(self, offers: Table, kept: Table, wanted: Table, floor: float) -> None:
        """Keeps the wanted values in their order, as far as the tokens above `floor` go."""
        wanted = wanted[np.sort(np.unique(wanted, return_index=True)[1])]
        wanted = wanted[~kept[wanted]]
        wanted = wanted[np.cumsum(offers["cost"][wanted], dtype=np.int64) <= self.tokens - floor]
        kept[wanted] = True
        self.tokens -= int(offers["cost"][wanted].sum())


def _distances(series: Table, low: Table, high: Table) -> Table:
    """How far these extremes lie below and above each series' recent range, in widths of that range."""
    bottom, top = (
        np.fmin(series["low"], series["earlier_low"]),
        np.fmax(series["high"], series["earlier_high"]),
    )
    with np.errstate(all="ignore"):
        width = np.maximum(top - bottom, 1e-3 * np.maximum(np.abs(bottom), np.abs(top)))
        distances: Table = np.array([bottom - low, high - top]) / width
    # A new series has no range. If its first values differ, their extremes count as spikes.
    distances[:, np.isnan(bottom) & (low < high)] = 1e3
    return distances


def _follow_range(
    series: Table, due: Table, counts: Table, low: Table, high: Table, below: Table, above: Table
) -> None:
    ends = due & (series["count"] >= _LEAST_IN_RANGE)
    for name in ("low", "high"):
        series[f"earlier_{name}"][ends], series[name][ends] = series[name][ends], np.nan
    series["count"][ends], series["spikes"][ends] = 0, 0
    settled = ~np.isnan(series["earlier_low"]) | (series["count"] >= _LEAST_IN_RANGE)
    isolated = (below | above) & settled & (series["spikes"] < _ISOLATED_SPIKES)
    series["spikes"] += isolated
    series["low"] = np.where(isolated, series["low"], np.fmin(series["low"], low))
    series["high"] = np.where(isolated, series["high"], np.fmax(series["high"], high))
    series["count"] += counts * ~isolated
