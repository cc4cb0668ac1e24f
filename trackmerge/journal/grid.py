"""Each key's values in a bounded number of windows, with a cell for each window and member.

A key's windows cover `2**shift` steps each, and the shift grows whenever there are too many. The cells of all keys
lie side by side in one array for each statistic, so that adding to thousands of keys is one pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from trackmerge.model.columns import Table, concatenate, firsts, grown, starts_of

# A window's lowest or highest value, who logged it, and where.
PEAK = np.dtype([("value", "<f8"), ("member", "<i8"), ("step", "<i8"), ("time", "<f8")])
# The points that share a window. `lap` tells apart repeated passes over the same steps. A sample's step is
# its millisecond.
WINDOW = np.dtype(
    [
        *((name, "<i8") for name in ("key", "attempt", "lap", "first", "last", "points")),
        *((name, "<f8") for name in ("start", "end")),
        *((name, PEAK) for name in ("min", "max")),
    ]
)
LEAST_WIDTH = 4
# For each statistic of a cell: how two cells combine, and what an empty one holds. All but `nonfinite` are of the
# finite values.
_STATISTICS: dict[str, tuple[np.ufunc, float]] = {
    "low": (np.fmin, np.nan),
    "high": (np.fmax, np.nan),
    "nonfinite": (np.add, 0.0),
    "count": (np.add, 0.0),
    "sum": (np.add, 0.0),
}


class Grid(NamedTuple):
    """One key's part of `Grids`. Each array in `cells` is windows by members."""

    windows: Table
    members: Table
    cells: dict[str, Table]
    step_shift: int
    lap_shift: int


def _no_numbers() -> Table:
    return np.zeros(0, np.int64)


class Grids(msgspec.Struct):
    """The grids of many keys, which are numbers here. The order in which values are added does not matter.

    Attempts never share a window, even if that takes more windows than were asked for.
    """

    cells: dict[str, Table]  # By a window's place among those of its key, and by line.
    windows: Table = msgspec.field(default_factory=lambda: np.empty(0, WINDOW))  # Sorted by key.
    lines: Table = msgspec.field(default_factory=_no_numbers)  # `key << 32 | member`, sorted.
    step_shifts: Table = msgspec.field(default_factory=_no_numbers)
    lap_shifts: Table = msgspec.field(default_factory=_no_numbers)

    @classmethod
    def empty(cls, *, means: bool) -> Grids:
        """Without `means` the cells have no count and sum, which saves time and room."""
        return cls({name: np.empty((0, 0)) for name in _STATISTICS if means or name not in ("count", "sum")})

    def split(self) -> dict[int, Grid]:
        starts = firsts(self.windows["key"])
        keys = self.windows["key"][starts]
        bounds = [*np.searchsorted(self.lines, keys << 32).tolist(), len(self.lines)]
        grids = {}
        for index, (key, own) in enumerate(
            zip(keys.tolist(), np.split(self.windows, starts[1:]), strict=False)
        ):
            lines = slice(*bounds[index : index + 2])
            cells = {name: values[: len(own), lines] for name, values in self.cells.items()}
            shifts = int(self.step_shifts[key]), int(self.lap_shifts[key])
            grids[key] = Grid(own, self.lines[lines] & 0xFFFFFFFF, cells, *shifts)
        return grids

    def add(self, windows: Table, owners: Table, members: Table, values: Table, width: int) -> None:
        """Value `i` is that of `members[i]` in `windows[owners[i]]`."""
        values = np.ascontiguousarray(values)
        finite = np.isfinite(values)
        cells = {"low": values, "high": values}
        if not finite.all():
            cells = dict.fromkeys(cells, np.where(finite, values, np.nan)) | {"nonfinite": 1.0 - finite}
        if "count" in self.cells:
            cells |= {"count": 1.0 * finite, "sum": np.where(finite, values, 0)}
        self._merge(windows, owners, members, cells, width)

    def add_grids(self, grids: Sequence[Grid], keys: Sequence[int], width: int, attempt: int | None) -> None:
        """Adds each grid under its new key, and with an `attempt` as that one's."""
        if not grids:
            return
        windows, heights = (
            concatenate([grid.windows for grid in grids]),
            [len(grid.windows) for grid in grids],
        )
        windows["key"] = np.repeat(keys, heights)
        if attempt is not None:
            windows["attempt"] = attempt
        owners = np.repeat(np.arange(len(windows)), np.repeat([len(grid.members) for grid in grids], heights))
        members = np.concatenate([np.tile(grid.members, len(grid.windows)) for grid in grids])
        cells = {name: np.concatenate([grid.cells[name].ravel() for grid in grids]) for name in self.cells}
        self._merge(windows, owners, members, cells, width)

    def narrow(self, width: int) -> None:
        if len(self.cells["low"]) > width:
            self._merge(self.windows[:0], _no_numbers(), _no_numbers(), {}, width)

    def _merge(
        self, windows: Table, owners: Table, members: Table, cells: dict[str, Table], width: int
    ) -> None:
        old_keys, old_lines = self.windows["key"], self.lines
        places = self._group(concatenate([self.windows, windows]), max(width, LEAST_WIDTH))
        old_places, new_places = places[: len(old_keys)], places[len(old_keys) :]
        lines = self._find_lines(windows["key"], owners, members)
        new = (new_places * len(self.lines))[owners] + lines
        # Where each old window goes, by its place and key. Only the lines of keys whose windows move are touched.
        same = np.arange(np.bincount(old_keys).max(initial=0))[:, None]
        goes_to = np.repeat(same, len(self.step_shifts), axis=1)
        goes_to[np.arange(len(old_keys)) - np.searchsorted(old_keys, old_keys), old_keys] = old_places
        moving = np.flatnonzero((goes_to != same).any(axis=0)[old_lines >> 32])
        same_lines = self.lines is old_lines
        kept_lines = np.arange(len(old_lines)) if same_lines else np.searchsorted(self.lines, old_lines)
        moved = (goes_to[:, old_lines[moving] >> 32] * len(self.lines) + kept_lines[moving]).ravel()
        height = int(places.max()) + 1
        for name, array in self.cells.items():
            combine, blank = _STATISTICS[name]
            earlier = array.take(moving, axis=1)
            if not same_lines or not height <= len(array) <= max(height, width):
                # With room for twice the windows, most calls copy nothing.
                resized = np.full((max(height, min(2 * height, width)), len(self.lines)), blank)
                resized[: len(array), slice(None) if same_lines else kept_lines] = array[: len(resized)]
                array = self.cells[name] = resized
            array[:, kept_lines[moving]] = blank
            with np.errstate(over="ignore", invalid="ignore"):
                combine.at(array.reshape(-1), moved, earlier[: len(goes_to)].ravel())
                if name in cells:
                    combine.at(array.reshape(-1), new, cells[name])

    def _find_lines(self, keys: Table, owners: Table, members: Table) -> Table:
        """Where each value's line stands. It is added if it is new."""
        wanted = (keys << 32)[owners] | members
        # A key's members are mostly all the ranks, so the line is first looked for where it would be then.
        found: Table = np.searchsorted(self.lines, keys << 32)[owners] + members
        padded = np.append(self.lines, -1)
        missed = np.flatnonzero(padded.take(found, mode="clip") != wanted)
        found[missed] = np.searchsorted(self.lines, wanted[missed])
        if len(new := wanted[missed][padded[found[missed]] != wanted[missed]]):
            lines = np.sort(np.append(self.lines, new))
            self.lines = lines[firsts(lines)]
            found = np.searchsorted(self.lines, wanted)
        return found

    def _group(self, windows: Table, width: int) -> Table:
        """Widens each key's windows until they fit. Returns where each one went among those of its key."""
        keys, attempts, laps, steps = (windows[name].copy() for name in ("key", "attempt", "lap", "first"))
        count = max(int(keys.max()) + 1, len(self.step_shifts))
        self.step_shifts, self.lap_shifts = (
            grown(shifts, count)[:count] for shifts in (self.step_shifts, self.lap_shifts)
        )
        while True:
            marks = [keys, attempts, laps >> self.lap_shifts[keys], steps >> self.step_shifts[keys]]
            order = np.lexsort(marks[::-1])
            marks = [mark[order] for mark in marks]
            starts = [firsts(*marks[:depth]) for depth in (2, 3, 4)]
            attempt_count, lap_count, opens = (np.bincount(marks[0][at], minlength=count) for at in starts)
            # No shift joins negative steps to positive ones, so a lap may never get below two windows.
            by_step = (opens > width) & (opens > 2 * lap_count)
            by_lap = (opens > width) & ~by_step & (lap_count > attempt_count)
            if not (by_step.any() or by_lap.any()):
                break
            self.step_shifts += by_step
            self.lap_shifts += by_lap
        lengths, places = np.diff(starts[-1], append=len(order)), np.empty(len(order), np.int64)
        places[order] = np.repeat(np.arange(len(lengths)), lengths) - starts_of(opens)[marks[0]]
        self.windows = _combine(windows.take(order), starts[-1], lengths)
        return places


def _combine(windows: Table, starts: Table, lengths: Table) -> Table:
    combined: Table = windows.take(starts)
    for field, keep in (("min", np.fmin), ("max", np.fmax)):
        values = windows[field]["value"]
        extremes = np.repeat(keep.reduceat(values, starts), lengths)
        holders = np.flatnonzero((values == extremes) | np.isnan(extremes))
        combined[field] = windows.take(holders[np.searchsorted(holders, starts)])[field]
    for field in ("lap", "first", "start"):
        combined[field] = np.minimum.reduceat(windows[field], starts)
    for field in ("last", "end"):
        combined[field] = np.maximum.reduceat(windows[field], starts)
    combined["points"] = np.add.reduceat(windows["points"], starts)
    return combined
