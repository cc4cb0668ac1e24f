"""Packs pieces into rows, and gives each row a time that keeps its points apart and in order.

MLflow orders a key's points by millisecond and then step, and takes two with the same of both and the same value
for one. So a row's time is moved on by a millisecond where that is needed.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import msgspec

from trackmerge.model.records import Series, SeriesRow

TICK = 0.00101
_ROW_SPAN = 0.25  # Values of one step that were logged this close together share a row, and its time.
_LONGEST_SHIFT = 5.0
_REMEMBERED_STEPS = 4_096
_REMEMBERED_CURVES = 50_000
_REMEMBERED_ROWS = 16  # Of one step.


class Piece(NamedTuple):
    """Values that were logged together. `visit` and `revision` separate points that share a step."""

    time: float
    visit: int
    revision: int
    step: int | None
    values: dict[Series, float]
    curves: bool  # They are of merged curves.


class _Latest(NamedTuple):
    """A merged curve's newest point."""

    step: int
    logged: float
    row_time: float


class Packer(msgspec.Struct):
    """Values of one step share a row where they can. No row holds two values of one series."""

    step_times: dict[int, list[float]] = {}  # The times of each recent step's rows.
    latest: dict[Series, _Latest] = {}

    def pack(self, pieces: list[Piece]) -> list[SeriesRow]:
        rows: list[SeriesRow] = []
        current: dict[tuple[int | None, int], SeriesRow] = {}
        for piece in sorted(pieces, key=lambda piece: piece[:3]):
            step, time, values = piece.step, piece.time, piece.values
            follows = piece.curves and not piece.revision
            earliest = self._earliest(piece) if follows else -math.inf
            place = (step, piece.revision)
            row = current.get(place)
            span = 0.0 if step is None else _ROW_SPAN
            if (
                row is None
                or not max(time - span, earliest) <= row.time
                or not row.values.keys().isdisjoint(values.keys())
            ):
                row = SeriesRow(step, self._free_time(step, max(time, earliest)), {})
                current[place] = row
                rows.append(row)
            row.values.update(values)
            if follows:
                self.latest.update(dict.fromkeys(values, _Latest(step or 0, time, row.time)))
        self._forget_old()
        return rows

    def _forget_old(self) -> None:
        for step in list(itertools.islice(self.step_times, max(len(self.step_times) - _REMEMBERED_STEPS, 0))):
            del self.step_times[step]
        if len(self.latest) > _REMEMBERED_CURVES:
            newest = sorted(self.latest.items(), key=lambda item: item[1].logged)
            self.latest = dict(newest[_REMEMBERED_CURVES // 2 :])

    def _earliest(self, piece: Piece) -> float:
        """A curve's point follows the one that was logged before it."""
        return max(
            (
                latest.row_time if (piece.step or 0) > latest.step else latest.row_time + TICK
                for latest in set(map(self.latest.get, piece.values))
                if latest and latest.logged <= piece.time and latest.row_time <= piece.time + _LONGEST_SHIFT
            ),
            default=-math.inf,
        )

    def _free_time(self, step: int | None, time: float) -> float:
        if step is None:
            return time
        apart: list[float] = []
        near: list[float] = []
        for taken in self.step_times.pop(step, ()):
            (near if taken - _LONGEST_SHIFT < time < taken + TICK else apart).append(taken)
        time = max(near) + TICK if near else time
        self.step_times[step] = [*apart[1 - _REMEMBERED_ROWS :], time]
        return time
