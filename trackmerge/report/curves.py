"""Thins a run's points as they come, in memory that does not grow with the length of the run."""

from __future__ import annotations

import copy
from collections import deque
from typing import NamedTuple

import numpy as np

from trackmerge.model.columns import concatenate, where
from trackmerge.model.records import Key, Points, Scope, Table
from trackmerge.report.grid import COLUMN, LEAST_WIDTH, Grid, Grids

# These bound the report's size as well as the memory: about 4 bytes a cell and 160 a column.
_CELLS = 1_900_000
_COLUMNS = 20_000
_WIDEST = 800
_MAX_KEYS = 5_000
# A thinned value cannot be taken back, so the newest points wait here for any correction.
_HELD_VALUES = 500_000
_BATCH_OVERHEAD = 100
_POINT_OVERHEAD = 4


class Curve(NamedTuple):
    """One key's thinned values."""

    summary: Grid  # Its members are the merged value, the minimum and the maximum.
    shares: Grid


class _Batch(NamedTuple):
    """Points as they were read, with the index of their attempt."""

    attempt: int
    points: Points

    @property
    def cost(self) -> int:
        return len(self.points.shares) + _POINT_OVERHEAD * len(self.points.table) + _BATCH_OVERHEAD


class Curves:
    """Every key's curve. A point that was corrected counts with its last revision only."""

    def __init__(self) -> None:
        self.curves: dict[Key, Curve] = {}  # Only `complete` fills it.
        self.without_detail = False  # Some points came with no shares.
        self._held: deque[_Batch] = deque()
        self._held_cost = 0
        self._revisions: dict[tuple[int, Key, int, int], int] = {}
        self._numbers: dict[Key, int] = {}  # Of the keys for which there is room.
        self._summaries, self._shares = Grids(), Grids()
        self._lines = 0

    @property
    def summary_width(self) -> int:
        return max(min(_COLUMNS // max(len(self._numbers), 1), _WIDEST), LEAST_WIDTH)

    @property
    def share_width(self) -> int:
        return max(min(_CELLS // max(self._lines, 1), self.summary_width), LEAST_WIDTH)

    def add(self, attempt: int, points: Points) -> None:
        if not len(points.table):
            return
        revised = points.table[points.table["revision"] > 0]
        for number, visit, slot, revision in revised[["key", "visit", "slot", "revision"]].tolist():
            self._revisions[attempt, points.keys[number], visit, slot] = revision
        self._held.append(batch := _Batch(attempt, points))
        self._held_cost += batch.cost
        if self._held_cost > _HELD_VALUES + self._portion:
            self._release(_HELD_VALUES)

    def complete(self) -> Curves:
        """A copy that includes the points that are being held."""
        other = copy.copy(self)
        other._summaries, other._shares = copy.deepcopy((self._summaries, self._shares))
        other._held, other._revisions, other._numbers = (
            self._held.copy(),
            self._revisions.copy(),
            self._numbers.copy(),
        )
        other._release(0)
        other._shares.narrow(other.share_width)  # Keys may have gained members in the last fold.
        summaries, shares = other._summaries.split(), other._shares.split()
        other.curves = {
            key: Curve(summaries[number], shares[number]) for key, number in other._numbers.items()
        }
        return other

    def joined(self, keys: list[Key]) -> Curve | None:
        """The curves of these keys as one, if any of them has one."""
        found = [self.curves[key] for key in keys if key in self.curves]
        if len(found) < 2:
            return found[0] if found else None
        return Curve(
            self._summaries.joined([curve.summary for curve in found], self.summary_width),
            self._shares.joined([curve.shares for curve in found], self.share_width),
        )

    @property
    def _portion(self) -> int:
        """How much to fold at once. A fold sorts all columns, and takes memory in step with its input."""
        held = 4 * self._lines + 4 * _POINT_OVERHEAD * len(self._summaries.columns)
        return min(max(held, _HELD_VALUES // 8), _HELD_VALUES)

    def _release(self, keep: int) -> None:
        while self._held_cost > keep:
            batches, until = [], max(self._held_cost - 2 * self._portion, keep)
            while self._held_cost > until:
                batches.append(self._held.popleft())
                self._held_cost -= batches[-1].cost
            self._fold(batches)

    def _fold(self, batches: list[_Batch]) -> None:
        seen: dict[Key, int] = {}
        keys = np.concatenate([_renumber(batch.points, seen) for batch in batches])
        table = concatenate([batch.points.table for batch in batches])
        attempts = np.repeat([batch.attempt for batch in batches], [len(b.points.table) for b in batches])
        members, values, counts = map(
            np.concatenate, zip(*(self._shares_of(b.points) for b in batches), strict=True)
        )
        kept = self._current(list(seen), keys, table, attempts)
        most = np.zeros(len(seen), np.int64)
        np.maximum.at(most, keys[kept], table["count"][kept].astype(np.int64))
        numbers = np.array(list(map(self._admit, seen, most.tolist())))[keys]
        if not (kept := kept & (numbers >= 0)).any():
            return
        if not kept.all():
            shares = np.repeat(kept, counts)
            table, members, values, counts = where(table, kept), members[shares], values[shares], counts[kept]
        columns = _columns(table, np.array([key.sampled for key in seen])[keys[kept]])
        columns["key"], columns["attempt"] = numbers[kept], attempts[kept]
        points = np.arange(len(table))
        self._shares.add(columns, np.repeat(points, counts), members, values, self.share_width)
        self._lines = len(self._shares.lines)
        summaries = np.concatenate([table["value"], table["min"], table["max"]])
        rows = np.repeat(np.arange(3), len(table))
        self._summaries.add(columns, np.tile(points, 3), rows, summaries, self.summary_width)

    def _admit(self, key: Key, members: int) -> int:
        """The key's number, or -1 if it has no room or no point."""
        if key not in self._numbers and members:
            room = len(self._numbers) < _MAX_KEYS and (self._lines + members) * 2 * LEAST_WIDTH <= _CELLS
            if room or key.scope != Scope.USER:
                self._numbers[key] = len(self._numbers)
                self._lines += members
        return self._numbers.get(key, -1)

    def _shares_of(self, points: Points) -> tuple[Table, Table, Table]:
        """Members, values and their number for each point. Without shares, the extremes are still known."""
        table, shares = points.table, points.shares
        if len(shares):
            return shares["member"], shares["value"], table["count"].astype(np.int64)
        self.without_detail = True
        members = np.column_stack([table["min_member"], table["max_member"]]).ravel()
        return members, np.column_stack([table["min"], table["max"]]).ravel(), np.full(len(table), 2)

    def _current(self, keys: list[Key], numbers: Table, table: Table, attempts: Table) -> Table:
        """False for the points that a later revision replaces."""
        current = np.ones(len(table), bool)
        for index in np.flatnonzero(np.isin(table["slot"], [place[3] for place in self._revisions])).tolist():
            visit, slot, revision = (table[field].item(index) for field in ("visit", "slot", "revision"))
            place = (attempts.item(index), keys[numbers[index]], visit, slot)
            current[index] = revision >= self._revisions.get(place, 0)
            if current[index]:
                self._revisions.pop(place, None)
        return current


def _renumber(points: Points, numbers: dict[Key, int]) -> Table:
    renumbered: Table = np.array([numbers.setdefault(key, len(numbers)) for key in points.keys])
    return renumbered.take(points.table["key"])


def _columns(table: Table, sampled: Table) -> Table:
    columns = np.empty(len(table), COLUMN)
    columns["lap"] = np.where(sampled, 0, table["visit"])
    columns["first"] = columns["last"] = np.where(sampled, table["slot"], table["step"])
    columns["start"] = columns["end"] = np.where(sampled, table["slot"] / 1000, table["time"])
    columns["points"] = 1
    for name in ("min", "max"):
        peak = columns[name]
        peak["value"] = np.where(np.isfinite(table[name]), table[name], np.nan)
        peak["member"], peak["step"], peak["time"] = (
            table[f"{name}_member"],
            columns["first"],
            columns["start"],
        )
    return columns
