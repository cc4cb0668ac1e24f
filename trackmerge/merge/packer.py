"""Packs pieces into rows, and gives each row a time that keeps its points apart and in order.

MLflow orders a key's points by millisecond and then step, and takes two with the same of both and the same value
for one. So a row's time is moved on by a millisecond where that is needed.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from trackmerge.model.records import Series, SeriesRow

TICK = 0.00101
_ROW_SPAN = 0.25  # Values of one step that were logged this close together share a row, and its time.
_LONGEST_SHIFT = 5.0
_REMEMBERED_STEPS = 4_096
_REMEMBERED_ROWS = 16  # Of one step.


class Piece(NamedTuple):
    """Values that were logged together. `visit` and `revision` separate points that share a step."""

    time: float
    visit: int
    revision: int
    step: int | None
    values: dict[Series, float]
    axes: dict[str, float]
    curves: bool  # They are of merged curves.


class _Latest(NamedTuple):
    """A merged curve's newest point."""

    step: int
    logged: float
    row_time: float


class Packer:
    """Values of one step share a row where they can. No row holds two values of one series."""

    def __init__(self) -> None:
        self._step_times: dict[int, list[float]] = {}
        self._latest: dict[Series, _Latest] = {}

    def pack(self, pieces: list[Piece]) -> list[SeriesRow]:
        rows: list[SeriesRow] = []
        current: dict[tuple[object, ...], SeriesRow] = {}
        for piece in sorted(pieces, key=lambda piece: piece[:3]):
            step, time, values = piece.step, piece.time, piece.values
            follows = piece.curves and not piece.revision
            earliest = self._earliest(piece) if follows else -math.inf
            place = (step, piece.revision, *piece.axes.items())
            row = current.get(place)
            span = 0.0 if step is None else _ROW_SPAN
            if (
                row is None
                or not max(time - span, earliest) <= row.time
                or not row.values.keys().isdisjoint(values.keys())
            ):
                row = SeriesRow(step, self._free_time(step, max(time, earliest)), {}, piece.axes)
                current[place] = row
                rows.append(row)
            row.values.update(values)
            if follows:
                self._latest.update(dict.fromkeys(values, _Latest(step or 0, time, row.time)))
        self._forget_old_steps()
        return rows

    def recall(self, rows: list[SeriesRow]) -> None:
        """Notes the rows of an earlier hub, so that their corrections come after them."""
        for row in rows:
            self._free_time(row.step, row.time)
        self._forget_old_steps()

    def _forget_old_steps(self) -> None:
        excess = len(self._step_times) - _REMEMBERED_STEPS
        for old in list(itertools.islice(self._step_times, max(excess, 0))):
            del self._step_times[old]

    def _earliest(self, piece: Piece) -> float:
        """A curve's point follows the one that was logged before it."""
        return max(
            (
                latest.row_time if (piece.step or 0) > latest.step else latest.row_time + TICK
                for latest in set(map(self._latest.get, piece.values))
                if latest and latest.logged <= piece.time and latest.row_time <= piece.time + _LONGEST_SHIFT
            ),
            default=-math.inf,
        )

    def _free_time(self, step: int | None, time: float) -> float:
        if step is None:
            return time
        apart: list[float] = []
        near: list[float] = []
        for taken in self._step_times.pop(step, ()):
            (near if taken - _LONGEST_SHIFT < time < taken + TICK else apart).append(taken)
        time = max(near) + TICK if near else time
        self._step_times[step] = [*apart[1 - _REMEMBERED_ROWS :], time]
        return time
