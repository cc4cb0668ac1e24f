"""Keeps everything but the merged curves within a number of values a minute.

A token bucket holds one minute's worth. While it lasts, every value goes out. When it runs low, each key's
values are held and sent as windows, from which each series keeps its lowest and highest value at the steps
where they occurred. Samples are served first, but cannot starve per-step detail entirely.
"""

from __future__ import annotations

import numpy as np

from trackmerge.merge.thinning import VALUE, in_windows, summaries_only
from trackmerge.model import columns
from trackmerge.model.records import Table

_STEP_SHARE = 0.2  # The part of the budget that per-step detail gets even when samples want it all.
_MAX_HELD = 100_000  # Values, besides twice what was left when they were last thinned.
_MAX_TABLES = 32
_NONE = np.empty(0, VALUE)
# How many values a key has held, the serial number of the first, and the most that one of its points has had.
_KEY = np.dtype([("held", "<i8"), ("since", "<i8"), ("width", "<i8")])


class _Queue:
    """Held values. The key that has waited longest goes first, with all that it has."""

    def __init__(self) -> None:
        self.cost = 0  # Of all that is held.
        self.window_cost = 0  # An upper bound on one window of every key.
        self._keys = np.zeros(0, _KEY)
        self._tables = [_NONE]  # What has been sent stays in them until they are joined.
        self._left_by_thinning = 0

    @property
    def waiting_keys(self) -> int:
        return int(np.count_nonzero(self._keys["held"]))

    def add(self, values: Table) -> None:
        """They are of points that are newer than all before."""
        if not len(values):
            return
        keys, serials = values["key"].astype(np.int64), values["serial"]
        state = self._keys = columns.grown(self._keys, int(keys.max()) + 1)
        points = serials - serials.min()
        state["since"][state["held"] == 0] = serials.max()
        for name, keep, column in (
            ("width", np.maximum, np.bincount(points)[points]),
            ("since", np.minimum, serials),
        ):
            kept = state[name].copy()  # `at` is quick only on contiguous columns.
            keep.at(kept, keys, np.ascontiguousarray(column))
            state[name] = kept
        state["held"] += np.bincount(keys, minlength=len(state))
        self.cost, self.window_cost = self.cost + len(values), 2 * int(state["width"].sum())
        self._tables.append(values)

    def take(self, allowance: float, largest: float) -> tuple[Table, bool]:
        """Values that fit the allowance, and whether any were thinned. No window exceeds `largest`."""
        if self.cost <= allowance:
            values = self._values_of(self._keys["held"] > 0)
            self.clear()
            return values, False
        state, taken, before = self._keys, [_NONE], self.cost
        line = np.flatnonzero(state["held"])
        line = line[np.argsort(state["since"][line], kind="stable")]
        windows = max(1, int(allowance // (2 * state["width"][line].sum())))
        while len(turn := line[np.cumsum(np.minimum(state["width"][line], largest)) <= allowance]):
            kept = self._thinned(self._values_of(self._marks(turn)), windows, largest)
            served = turn[np.cumsum(self._counts(kept)[turn]) <= allowance]
            taken.append(columns.where(kept, self._marks(served)[kept["key"]]))
            allowance -= len(taken[-1])
            self.cost -= int(state["held"][served].sum())
            state["held"][served] = 0
            line = line[len(turn) :] if len(served) == len(turn) else line[:0]
        values = columns.concatenate(taken)
        thinned = len(values) < before - self.cost
        self._compact()
        return values, thinned

    def clear(self) -> None:
        self._keys["held"], self._tables, self.cost, self._left_by_thinning = 0, [_NONE], 0, 0

    def _thinned(self, values: Table, windows: int, largest: float) -> Table:
        keys, kept = values["key"], in_windows(values, windows)
        # A NaN is kept besides the two extremes.
        crowded = (self._counts(columns.where(values, kept)) > 2 * windows * self._keys["width"])[keys]
        if windows > 1 and crowded.any():
            kept[crowded] = in_windows(columns.where(values, crowded), windows * 2 // 3)
        for key in np.flatnonzero(self._counts(columns.where(values, kept)) > largest).tolist():
            whole = np.flatnonzero(kept & (keys == key))
            whole = whole[in_windows(values.take(whole), 1)]
            if len(whole) > largest:
                kept[keys == key] = False
                kept[whole[summaries_only(values.take(whole), largest)]] = True
        return columns.where(values, kept)

    def _compact(self) -> None:
        full = sum(map(len, self._tables)) > _MAX_HELD + 2 * self._left_by_thinning
        if not full and len(self._tables) <= _MAX_TABLES:
            return
        values = self._values_of(self._keys["held"] > 0)
        if full and len(values) > _MAX_HELD // 2:
            values = columns.where(values, in_windows(values, 1))
            self._keys["held"] = self._counts(values)
            self.cost = self._left_by_thinning = len(values)
        self._tables = [values]

    def _values_of(self, wanted: Table) -> Table:
        since = np.where(wanted, self._keys["since"], np.iinfo(np.int64).max)
        return columns.concatenate(
            [columns.where(each, each["serial"] >= since[each["key"]]) for each in self._tables]
        )

    def _marks(self, keys: Table) -> Table:
        marks = np.zeros(len(self._keys), bool)
        marks[keys] = True
        return marks

    def _counts(self, values: Table) -> Table:
        return np.bincount(values["key"], minlength=len(self._keys))


class Budget:
    """Decides which values go out now. Over any stretch of time it lets through its rate plus one minute's worth."""

    def __init__(self, per_minute: int, now: float) -> None:
        self.thinned = False
        self._capacity = self._tokens = float(per_minute)
        self._owed = 0.0  # Tokens set aside for per-step detail that is waiting.
        self._last = now
        self._samples, self._steps = _Queue(), _Queue()

    def add(self, values: Table, *, sampled: bool) -> None:
        (self._samples if sampled else self._steps).add(values)

    def take(self, now: float, *, closing: bool = False) -> Table:
        income = (now - self._last) * self._capacity / 60
        self._last, self._tokens = now, min(self._capacity, self._tokens + income)
        # The reserve pays for the windows that are open when the run ends, so that a last spike is kept.
        reserve = min(self._samples.window_cost + self._steps.window_cost, self._capacity / 3)
        largest = self._capacity / 4
        if closing:
            aside = min(self._steps.window_cost, self._tokens / 2) if self._steps.cost else 0
            samples = self._spend(self._samples, self._tokens - aside, largest)
            steps = self._spend(self._steps, self._tokens, largest)
            self.thinned |= bool(self._samples.cost or self._steps.cost)
            return columns.concatenate([samples, steps])
        self._owed = min(self._owed + income * _STEP_SHARE, largest) if self._steps.cost else 0.0
        samples = self._spend(self._samples, self._tokens - reserve - self._owed, largest)
        spare = self._tokens - reserve - min(2 * self._samples.window_cost, largest)
        owed = min(self._owed, self._tokens - reserve)
        steps = self._spend(self._steps, owed if self._samples.cost else max(spare, owed), largest)
        self._owed = max(0.0, self._owed - len(steps))
        return columns.concatenate([samples, steps])

    def give_up(self) -> int:
        """The run has ended, and waits for no more tokens. Returns how many keys still had values held."""
        count = self._samples.waiting_keys + self._steps.waiting_keys
        self._samples.clear()
        self._steps.clear()
        return count

    def _spend(self, queue: _Queue, allowance: float, largest: float) -> Table:
        if not queue.cost:
            return _NONE
        taken, thinned = queue.take(allowance, largest)
        self._tokens -= len(taken)
        self.thinned |= thinned
        return taken
