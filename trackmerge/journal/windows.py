"""Downsamples points into windows, in memory that does not grow with their number.

The journal folds its oldest records into these, and the report draws them.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from trackmerge.journal.grid import LEAST_WIDTH, WINDOW, Grid, Grids
from trackmerge.model.records import POINT, Key, Points, Scope, Table, find_extremes

# These bound the report's size as well as the memory: about 4 bytes a cell and 160 a window.
_CELLS = 1_900_000
_WINDOWS = 20_000
WIDEST = 800
MAX_KEYS = 5_000


class Curve(NamedTuple):
    """One key's windows."""

    summary: Grid  # Its members are the merged value, the minimum and the maximum.
    shares: Grid


class Windows(msgspec.Struct):
    """Every key's curve, in at most `widest` windows. The more keys and members there are, the fewer each gets."""

    summaries: Grids
    shares: Grids
    widest: int
    max_keys: int
    numbers: dict[Key, int] = {}  # Of the keys for which there is room.
    left_out: int = 0  # The values of the others.
    without_detail: bool = False  # Some points came with no shares.

    @classmethod
    def empty(cls, widest: int = WIDEST, max_keys: int = MAX_KEYS, *, means: bool = False) -> Windows:
        return cls(Grids.empty(means=means), Grids.empty(means=means), widest, max_keys)

    def add(self, points: Points) -> None:
        most = np.zeros(len(points.keys), np.int64)
        np.maximum.at(most, points.table["key"], points.table["count"].astype(np.int64))
        sizes = np.bincount(points.table["key"], minlength=len(points.keys))
        numbers = self._admit(points.keys, most.tolist(), sizes)[points.table["key"]]
        if (homeless := numbers < 0).any():
            self.left_out += int(points.table["count"][homeless].sum())
            points, numbers = points.take(np.flatnonzero(~homeless)), numbers[~homeless]
        if not len(table := points.table):
            return
        broken = np.flatnonzero(table["nonfinite"])
        table = _with_finite_extremes(points) if len(broken) and len(points.shares) else table
        windows, indices = _single_windows(replace(points, table=table)), np.arange(len(table))
        windows["key"] = numbers
        members, values, counts = self._shares_of(points)
        self.shares.add(windows, np.repeat(indices, counts), members, values, self._share_width)
        self.shares.narrow(self._share_width)  # Keys may just have gained members.
        # The minimum's row also notes that some member's value was not finite.
        summaries = np.concatenate([table["value"], table["min"], table["max"], np.full(len(broken), np.nan)])
        rows = np.repeat([0, 1, 2, 1], [len(table)] * 3 + [len(broken)])
        owners = np.append(np.tile(indices, 3), broken)
        self.summaries.add(windows, owners, rows, summaries, self._summary_width)

    def add_windows(self, other: Windows, attempt: int | None = None, without: Container[Key] = ()) -> None:
        """With an `attempt`, the other's windows count as that one's. The keys in `without` are left out."""
        curves = other.curves()
        members = [0 if key in without else len(curve.shares.members) for key, curve in curves.items()]
        numbers = self._admit(list(curves), members, other.sizes()).tolist()
        kept = [curve for curve, number in zip(curves.values(), numbers, strict=True) if number >= 0]
        for curve, number in zip(curves.values(), numbers, strict=True):
            if number < 0 and "count" in (cells := curve.shares.cells):
                self.left_out += int(cells["count"].sum() + cells["nonfinite"].sum())
        numbers = [number for number in numbers if number >= 0]
        self.shares.add_grids([curve.shares for curve in kept], numbers, self._share_width, attempt)
        self.shares.narrow(self._share_width)
        self.summaries.add_grids([curve.summary for curve in kept], numbers, self._summary_width, attempt)
        self.left_out += other.left_out
        self.without_detail |= other.without_detail

    def sizes(self) -> Table:
        """How many points each key has, in the order of `numbers`."""
        windows = self.summaries.windows
        return np.bincount(windows["key"], windows["points"], len(self.numbers))

    def curves(self) -> dict[Key, Curve]:
        summaries, shares = self.summaries.split(), self.shares.split()
        return {key: Curve(summaries[number], shares[number]) for key, number in self.numbers.items()}

    def joined(self, curves: list[Curve]) -> Curve:
        """The curves of several keys as one."""
        if len(curves) == 1:
            return curves[0]
        return Curve(
            _joined([curve.summary for curve in curves], self._summary_width),
            _joined([curve.shares for curve in curves], self._share_width),
        )

    @property
    def _summary_width(self) -> int:
        return max(min(_WINDOWS // max(len(self.numbers), 1), self.widest), LEAST_WIDTH)

    @property
    def _share_width(self) -> int:
        return max(min(_CELLS // max(len(self.shares.lines), 1), self._summary_width), LEAST_WIDTH)

    def _admit(self, keys: list[Key], members: list[int], sizes: Table) -> Table:
        """Each key's number, or -1 if it has no member or no room.

        The keys with the most points come first. Our own keys are few, and always have room.
        """
        lines = len(self.shares.lines)
        for index in np.argsort(-sizes, kind="stable").tolist():
            key, count = keys[index], members[index]
            if count and key not in self.numbers:
                room = len(self.numbers) < self.max_keys and (lines + count) * 2 * LEAST_WIDTH <= _CELLS
                if room or key.scope != Scope.USER:
                    self.numbers[key] = len(self.numbers)
                    lines += count
        return np.array([self.numbers.get(key, -1) for key in keys], np.int64)

    def _shares_of(self, points: Points) -> tuple[Table, Table, Table]:
        """Members, values and their number for each point. Without shares, the extremes are still known."""
        table, shares = points.table, points.shares
        if len(shares):
            return shares["member"], shares["value"], points.counts
        self.without_detail = True
        members = np.column_stack([table["min_member"], table["max_member"]]).ravel()
        return members, np.column_stack([table["min"], table["max"]]).ravel(), np.full(len(table), 2)


def _joined(grids: list[Grid], width: int) -> Grid:
    whole = Grids.empty(means=False)
    whole.step_shifts = np.array([max(grid.step_shift for grid in grids)])
    whole.lap_shifts = np.array([max(grid.lap_shift for grid in grids)])
    whole.add_grids(grids, [0] * len(grids), width, None)
    return whole.split()[0]


def _with_finite_extremes(points: Points) -> Table:
    """The points' table, where a NaN or an infinity hides no other member's value."""
    table, counts, values = points.table.copy(), points.counts, points.shares["value"]
    for name, neutral in (("min", np.inf), ("max", -np.inf)):
        shares, found = points.shares.copy(), np.zeros(len(table), POINT)
        shares["value"], found["count"] = np.where(np.isfinite(values), values, neutral), counts
        find_extremes(found, shares)
        table[name], table[f"{name}_member"] = found[name], found[f"{name}_member"]
    return table


def _single_windows(points: Points) -> Table:
    """A window for each point."""
    table, sampled = points.table, points.where_key(lambda key: key.sampled)
    windows = np.zeros(len(table), WINDOW)
    windows["lap"] = np.where(sampled, 0, table["visit"])
    windows["first"] = windows["last"] = np.where(sampled, table["slot"], table["step"])
    windows["start"] = windows["end"] = np.where(sampled, table["slot"] / 1000, table["time"])
    windows["points"] = 1
    for name in ("min", "max"):
        peak = windows[name]
        peak["value"] = np.where(np.isfinite(table[name]), table[name], np.nan)
        peak["member"], peak["step"], peak["time"] = (
            table[f"{name}_member"],
            windows["first"],
            windows["start"],
        )
    return windows
