"""Turns merged points into values of series. Only those that are sent get a `Series` and a row."""

from __future__ import annotations

from fnmatch import fnmatchcase
from itertools import islice

import numpy as np

from trackmerge.merge.axes import AxisMemory
from trackmerge.merge.budget import Budget
from trackmerge.merge.numbering import Numbering
from trackmerge.merge.packer import TICK, Packer, Piece
from trackmerge.merge.thinning import VALUE, series_codes
from trackmerge.model import columns, keys
from trackmerge.model.config import Config
from trackmerge.model.records import RANK_MASK, Key, Op, Points, Scope, Series, SeriesRow, Statistic, Table

_MAX_CACHED_SERIES = 200_000


class _SeriesByCode(dict[int, Series]):
    """Makes each series when it is first asked for."""

    def __init__(self, numbering: Numbering, taken: set[str]) -> None:
        self._numbering, self._taken = numbering, taken

    def __missing__(self, code: int) -> Series:
        key, statistic = self._numbering.keys[code >> 36], Statistic(code >> 32 & 0xF)
        return self.setdefault(code, keys.series_of(key, statistic, code & 0xFFFFFFFF, self._taken))


class RowMaker:
    """Merged curves always go out whole. Every other series passes through the budget."""

    def __init__(self, config: Config, world_size: int, now: float) -> None:
        self.budget = Budget(config.max_values_per_minute, now)
        self.axes = AxisMemory()
        self._config, self._world_size = config, world_size
        self._user_names: set[str] = set()
        self._numbering = Numbering()
        self._wanted = np.zeros(0, bool)  # By key: `per_rank` chooses it.
        self._offered = self._chosen = False  # Some key could have per-rank series, and some key has.
        self._series = _SeriesByCode(self._numbering, self._user_names)
        self._serial = 0
        self._curves: list[Table] = []
        self._health: list[tuple[Key, float, int, float]] = []
        self._packer = Packer()

    def reserve(self, name: str) -> None:
        """The user logs this name, so none of our series may have it."""
        if name not in self._user_names:
            self._user_names.add(name)
            self._series.clear()

    def recall(self, rows: list[SeriesRow]) -> None:
        self._packer.recall(rows)

    def add(self, points: Points, news: Table) -> None:
        """`news` marks the shares whose values go out. A correction repeats only those that changed."""
        merged = self._merged_values(points)
        traits = self._numbering.traits.take(merged["key"])
        sampled, ours = traits["sampled"], ~traits["copy"]
        self._curves.append(columns.where(merged, ours & ~sampled & (traits["op"] != Op.SHARE)))
        by_step = ours & ~sampled & (traits["op"] != Op.SAME) & (self._world_size > 1)
        for chosen in (by_step, sampled):
            if chosen.any():
                summaries = _summaries(merged, points.table, traits, chosen)
                members = self._members(merged, points, traits, chosen, news)
                self.budget.add(columns.concatenate([summaries, members]), sampled=chosen is sampled)

    def add_health(self, name: str, value: float, step: int | None, wall: float) -> None:
        self._health.append((Key(name, Scope.HEALTH), float(value), step or 0, wall))

    def take(self, now: float, *, closing: bool = False) -> list[SeriesRow]:
        if len(self._series) > _MAX_CACHED_SERIES:
            self._series.clear()
        pieces = [piece for values in self._curves for piece in self._pieces(values, curves=True)]
        for key, value, step, wall in self._health:
            series = keys.series_of(key, Statistic.MERGED, 0, self._user_names)
            pieces.append(Piece(wall, 0, 0, step, {series: value}, {}, curves=True))
        self._curves, self._health = [], []
        return self._packer.pack(pieces + self._pieces(self.budget.take(now, closing=closing), curves=False))

    def matched_nothing(self) -> bool:
        """There were keys to choose from, and `per_rank` chose none although it lists some."""
        return bool(self._config.per_rank) and self._offered and not self._chosen

    def _merged_values(self, points: Points) -> Table:
        table, values = points.table, np.zeros(len(points.table), VALUE)
        values["key"] = self._numbering.numbers(points.keys)[table["key"]]
        if new := self._numbering.keys[len(self._wanted) :]:
            globs = self._config.per_rank
            wanted = [any(key.name == glob or fnmatchcase(key.name, glob) for glob in globs) for key in new]
            self._wanted = np.append(self._wanted, wanted)
        traits = self._numbering.traits.take(values["key"])
        for name in ("slot", "step", "visit", "revision", "value"):
            values[name] = table[name]
        values["serial"], values["axes"] = self._serial + np.arange(len(table)), -1
        self._serial += len(table)
        values["step"][traits["sampled"]] = 0
        values["time"] = (
            np.where(traits["sampled"], table["slot"] / 1000, table["time"]) + table["revision"] * TICK
        )
        if self.axes:
            users = np.flatnonzero(traits["scope"] == Scope.USER)
            on_rank_zero = points.shares["member"][columns.starts_of(table["count"])[users]] == 0
            names = [points.keys[key].name for key in table["key"][users].tolist()]
            where = (
                column.tolist() for column in (table["slot"][users], table["visit"][users], on_rank_zero)
            )
            values["axes"][users] = list(map(self.axes.row_of, names, *where))
        return values

    def _members(self, merged: Table, points: Points, traits: Table, chosen: Table, news: Table) -> Table:
        counts = points.table["count"].astype(np.int64)
        members = np.where(traits["scope"] == Scope.NODE_SAMPLE, counts, self._world_size)
        offered = chosen & (members <= self._config.max_rank_series)
        owners = np.flatnonzero(offered & self._wanted[merged["key"]])
        self._offered, self._chosen = self._offered or bool(offered.any()), self._chosen or bool(len(owners))
        shares = columns.ranges(columns.starts_of(counts)[owners], counts[owners])
        values, shares = merged.take(np.repeat(owners, counts[owners])[news[shares]]), shares[news[shares]]
        values["member"], values["value"] = points.shares["member"][shares], points.shares["value"][shares]
        values["statistic"] = Statistic.MEMBER
        return values

    def _pieces(self, values: Table, *, curves: bool) -> list[Piece]:
        if not len(values):
            return []
        traits = self._numbering.traits.take(values["key"])
        # Keys that differ only in their op share their series, and no piece may have one twice.
        names = ("axes", "slot", "step", "revision", "visit", "time")
        marks = [traits["op"], traits["sampled"], *(values[name] for name in names)]
        order = np.lexsort(marks)
        starts = columns.firsts(*(mark[order] for mark in marks))
        series = map(self._series.__getitem__, series_codes(values["key"], values)[order].tolist())
        pairs = zip(series, values["value"][order].tolist(), strict=True)
        places = values[["time", "visit", "revision", "step", "axes"]][order[starts]].tolist()
        sampled, counts = traits["sampled"][order[starts]].tolist(), np.diff(starts, append=len(order))
        pieces = []
        for (time, visit, revision, step, row), timeless, count in zip(places, sampled, counts, strict=True):
            own, axes = dict(islice(pairs, count)), self.axes.at(row)
            pieces.append(Piece(time, visit, revision, None if timeless else step, own, axes, curves))
        return pieces


def _summaries(merged: Table, table: Table, traits: Table, chosen: Table) -> Table:
    sums = traits["sampled"] & (traits["op"] == Op.SUM)
    found = {
        Statistic.MIN: (table["min"], True),
        Statistic.MIN_RANK: (table["min_member"] & RANK_MASK, True),
        Statistic.MAX: (table["max"], True),
        Statistic.MAX_RANK: (table["max_member"] & RANK_MASK, True),
        Statistic.COUNT: (table["count"], ~traits["sampled"]),
        Statistic.SUM: (table["value"], sums),
        Statistic.MEAN: (table["value"] / np.where(sums, table["count"], 1), traits["sampled"]),
        Statistic.NONFINITE: (table["nonfinite"], table["nonfinite"] > 0),
    }
    owners, kinds = np.nonzero(np.column_stack([chosen & present for _, present in found.values()]))
    values: Table = merged.take(owners)
    values["value"] = np.array([numbers for numbers, _ in found.values()], float)[kinds, owners]
    values["statistic"] = np.array(list(found))[kinds]
    return values
