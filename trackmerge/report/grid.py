"""Each key's values in a bounded number of columns. Each cell keeps its lowest and highest value."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trackmerge.model.columns import concatenate, firsts, grown, starts_of
from trackmerge.model.records import Table

# A column's lowest or highest value, who logged it, and where.
PEAK = np.dtype([("value", "<f8"), ("member", "<i8"), ("step", "<i8"), ("time", "<f8")])
# The points that share a column. `lap` tells apart repeated passes over the same steps. A sample's step is
# its millisecond.
COLUMN = np.dtype(
    [
        *((name, "<i8") for name in ("key", "attempt", "lap", "first", "last", "points")),
        *((name, "<f8") for name in ("start", "end")),
        *((name, PEAK) for name in ("min", "max")),
    ]
)
LEAST_WIDTH = 4


class Grid(NamedTuple):
    """`low` and `high` are columns by members. NaN means absent, and a `high` of infinity means not finite."""

    columns: Table
    members: Table
    low: Table
    high: Table
    step_shift: int


class Grids:
    """The grids of all keys side by side, so that adding to thousands of them is one pass. Keys are numbers.

    Attempts never share a column, even if that takes more columns than were asked for.
    The result does not depend on the order in which values are added.
    """

    def __init__(self) -> None:
        self.columns = np.empty(0, COLUMN)  # Sorted by key.
        self.lines = np.empty(0, np.int64)  # A key in the upper half, and a member in the lower. Sorted.
        self._low = self._high = np.empty((0, 0))  # By a column's place among those of its key, and by line.
        self._step_shifts = self._lap_shifts = np.zeros(0, np.int64)

    def split(self) -> dict[int, Grid]:
        starts = firsts(self.columns["key"])
        keys = self.columns["key"][starts]
        bounds = [*np.searchsorted(self.lines, keys << 32).tolist(), len(self.lines)]
        grids = {}
        for index, (key, own) in enumerate(
            zip(keys.tolist(), np.split(self.columns, starts[1:]), strict=False)
        ):
            cells = slice(len(own)), slice(*bounds[index : index + 2])
            members = self.lines[cells[1]] & 0xFFFFFFFF
            grids[key] = Grid(own, members, self._low[cells], self._high[cells], int(self._step_shifts[key]))
        return grids

    def add(self, columns: Table, owners: Table, members: Table, values: Table, width: int) -> None:
        """Value `i` is that of `members[i]` at `columns[owners[i]]`."""
        low = high = np.ascontiguousarray(values)
        if not (finite := np.isfinite(low)).all():
            low, high = np.where(finite, low, np.nan), np.where(finite, high, np.inf)
        self._merge(columns, owners, members, low, high, width)

    def narrow(self, width: int) -> None:
        if len(self._low) > width:
            self.add(self.columns[:0], self.lines[:0], self.lines[:0], np.empty(0), width)

    def joined(self, grids: list[Grid], width: int) -> Grid:
        """Several of these grids as one."""
        columns, whole = concatenate([grid.columns for grid in grids]), Grids()
        whole._step_shifts = self._step_shifts[columns["key"]].max(keepdims=True)
        whole._lap_shifts = self._lap_shifts[columns["key"]].max(keepdims=True)
        columns["key"] = 0
        counts = np.concatenate([np.full(len(grid.columns), len(grid.members)) for grid in grids])
        whole._merge(
            columns,
            np.repeat(np.arange(len(columns)), counts),
            np.concatenate([np.tile(grid.members, len(grid.columns)) for grid in grids]),
            np.concatenate([grid.low.ravel() for grid in grids]),
            np.concatenate([grid.high.ravel() for grid in grids]),
            width,
        )
        return whole.split()[0]

    def _merge(
        self, columns: Table, owners: Table, members: Table, low: Table, high: Table, width: int
    ) -> None:
        old_keys, old_lines = self.columns["key"], self.lines
        places = self._group(concatenate([self.columns, columns]), max(width, LEAST_WIDTH))
        old_places, new_places = places[: len(old_keys)], places[len(old_keys) :]
        seats = self._seat(columns["key"], owners, members)
        new = (new_places * len(self.lines))[owners] + seats
        # Where each old column goes, by its place and key. Only the lines of keys whose columns move are folded.
        same = np.arange(np.bincount(old_keys).max(initial=0))[:, None]
        goes_to = np.repeat(same, len(self._step_shifts), axis=1)
        goes_to[np.arange(len(old_keys)) - np.searchsorted(old_keys, old_keys), old_keys] = old_places
        moving = np.flatnonzero((goes_to != same).any(axis=0)[old_lines >> 32])
        old_seats = np.searchsorted(self.lines, old_lines)
        moved = (goes_to[:, old_lines[moving] >> 32] * len(self.lines) + old_seats[moving]).ravel()
        height, merged = int(places.max()) + 1, []
        for keep, cells, values in ((np.fmin, self._low, low), (np.fmax, self._high, high)):
            earlier = cells.take(moving, axis=1)
            if self.lines is not old_lines or not height <= len(cells) <= max(height, width):
                # With room for twice the columns, most calls copy nothing.
                cells = _resized(cells, max(height, min(2 * height, width)), len(self.lines), old_seats)
            cells[:, old_seats[moving]] = np.nan
            keep.at(cells.reshape(-1), moved, earlier[: len(goes_to)].ravel())
            keep.at(cells.reshape(-1), new, values)
            merged.append(cells)
        self._low, self._high = merged

    def _seat(self, keys: Table, owners: Table, members: Table) -> Table:
        """Where each value's line stands. It is added if it is new."""
        wanted = (keys << 32)[owners] | members
        # A key's members are mostly all the ranks, so the seat is first looked for where it would be then.
        seats: Table = np.searchsorted(self.lines, keys << 32)[owners] + members
        missed = np.flatnonzero(np.append(self.lines, -1).take(seats, mode="clip") != wanted)
        seats[missed] = np.searchsorted(self.lines, wanted[missed])
        if len(new := wanted[missed][np.append(self.lines, -1)[seats[missed]] != wanted[missed]]):
            lines = np.sort(np.append(self.lines, new))
            self.lines = lines[firsts(lines)]
            seats = np.searchsorted(self.lines, wanted)
        return seats

    def _group(self, columns: Table, width: int) -> Table:
        """Widens each key's columns until they fit. Returns where each one went among those of its key."""
        keys, attempts, laps, steps = (columns[name].copy() for name in ("key", "attempt", "lap", "first"))
        count = max(int(keys.max()) + 1, len(self._step_shifts))
        self._step_shifts, self._lap_shifts = (
            grown(shifts, count)[:count] for shifts in (self._step_shifts, self._lap_shifts)
        )
        while True:
            marks = [keys, attempts, laps >> self._lap_shifts[keys], steps >> self._step_shifts[keys]]
            order = np.lexsort(marks[::-1])
            marks = [mark[order] for mark in marks]
            starts = [firsts(*marks[:depth]) for depth in (2, 3, 4)]
            attempt_count, lap_count, opens = (np.bincount(marks[0][at], minlength=count) for at in starts)
            # No shift joins negative steps to positive ones, so a lap may never get below two columns.
            by_step = (opens > width) & (opens > 2 * lap_count)
            by_lap = (opens > width) & ~by_step & (lap_count > attempt_count)
            if not (by_step.any() or by_lap.any()):
                break
            self._step_shifts += by_step
            self._lap_shifts += by_lap
        lengths, places = np.diff(starts[-1], append=len(order)), np.empty(len(order), np.int64)
        places[order] = np.repeat(np.arange(len(lengths)), lengths) - starts_of(opens)[marks[0]]
        self.columns = _combine(columns.take(order), starts[-1], lengths)
        return places


def _resized(cells: Table, height: int, lines: int, seats: Table) -> Table:
    resized = np.full((height, lines), np.nan)
    resized[: len(cells), seats] = cells[:height]
    return resized


def _combine(columns: Table, starts: Table, lengths: Table) -> Table:
    combined: Table = columns.take(starts)
    for field, keep in (("min", np.fmin), ("max", np.fmax)):
        values = columns[field]["value"]
        extremes = np.repeat(keep.reduceat(values, starts), lengths)
        holders = np.flatnonzero((values == extremes) | np.isnan(extremes))
        combined[field] = columns.take(holders[np.searchsorted(holders, starts)])[field]
    for field in ("lap", "first", "start"):
        combined[field] = np.minimum.reduceat(columns[field], starts)
    for field in ("last", "end"):
        combined[field] = np.maximum.reduceat(columns[field], starts)
    combined["points"] = np.add.reduceat(columns["points"], starts)
    return combined
