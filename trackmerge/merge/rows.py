"""Names the values of merged points, and groups them into rows."""

from __future__ import annotations

from fnmatch import fnmatchcase

import numpy as np

from trackmerge import keys
from trackmerge.merge.budget import Budget, Piece
from trackmerge.merge.merger import Previous
from trackmerge.merge.packer import TICK, Packer
from trackmerge.records import RANK_MASK, Config, Key, Op, Points, Row, Scope, Table


class RowMaker:
    def __init__(self, config: Config, world_size: int, now: float) -> None:
        self.budget = Budget(config.max_values_per_minute, now)
        self._config, self._world_size = config, world_size
        self._user_names: set[str] = set()
        self._wanted: dict[Key, bool] = {}
        self._curves: list[Piece] = []
        self._packer = Packer()

    def reserve(self, name: str) -> None:
        """The user logs this name, so none of our series may have it."""
        self._user_names.add(name)

    def recall(self, rows: list[Row]) -> None:
        self._packer.recall(rows)

    def add(self, points: Points, previous: Previous) -> None:
        bounds = points.bounds()
        for index, row in enumerate(points.table.tolist()):
            number, visit, revision, count, nonfinite, lowest, highest, slot, step, time, value, low, high = (
                row
            )
            key = points.keys[number]
            if key.scope == Scope.DERIVED:
                key = key._replace(name=self._ours(key.name))
            if key.sampled:
                step, time = None, slot / 1000
            time += revision * TICK
            if not key.sampled:
                if key.op != Op.SHARE:
                    self._curves.append(Piece(step, time, (visit, revision), {key.name: value}))
                if self._world_size == 1 or key.op == Op.SAME:
                    continue
            detail = {
                "min": low,
                "max": high,
                "min_rank": lowest & RANK_MASK,
                "max_rank": highest & RANK_MASK,
            }
            if not key.sampled:
                detail["count"] = count
            elif key.op == Op.SUM:
                detail.update(sum=value, mean=value / count)
            else:
                detail["mean"] = value
            if nonfinite:
                detail["nonfinite"] = nonfinite
            if self._has_series(key, count):
                shares = points.shares[bounds[index] : bounds[index + 1]]
                detail.update(_series(key, shares, previous.get(index)))
            prefix = keys.series_prefix(key)
            named = {self._ours(prefix + ending): float(number) for ending, number in detail.items()}
            self.budget.add(prefix, Piece(step, time, (visit, revision), named))

    def add_health(self, name: str, value: float, step: int | None, wall: float) -> None:
        self._curves.append(Piece(step or 0, wall, (0, 0), {self._ours(name): float(value)}))

    def take(self, now: float, *, closing: bool = False) -> list[Row]:
        curves, self._curves = self._curves, []
        return self._packer.pack(curves, self.budget.take(now, closing=closing))

    def matched_nothing(self) -> bool:
        """There were keys to choose from, and `per_rank` chose none although it lists some."""
        return bool(self._config.per_rank and self._wanted) and not any(self._wanted.values())

    def _ours(self, name: str) -> str:
        return keys.yielding(name, self._user_names)

    def _has_series(self, key: Key, count: int) -> bool:
        members = count if key.scope == Scope.NODE_SAMPLE else self._world_size
        if members > self._config.max_rank_series:
            return False
        if key not in self._wanted:
            self._wanted[key] = any(
                key.name == glob or fnmatchcase(key.name, glob) for glob in self._config.per_rank
            )
        return self._wanted[key]


def _series(key: Key, shares: Table, before: Table | None) -> dict[str, float]:
    """Each member's value. A correction repeats only those that changed."""
    values = dict(zip(shares["member"].tolist(), shares["value"].tolist(), strict=True))
    for member, value in [] if before is None else before[["member", "value"]].tolist():
        if values[member] == value or (np.isnan(value) and np.isnan(values[member])):
            del values[member]
    return {keys.member_label(key, member): value for member, value in values.items()}
