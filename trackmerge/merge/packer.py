"""Packs pieces into rows, and gives each row a time that keeps its points apart and in order.

MLflow orders a key's points by millisecond and then step, and takes two with the same of both and the same value
for one. So a row's time is moved on by a millisecond where that is needed.
"""

from __future__ import annotations

import itertools
import math

from trackmerge.merge.budget import Piece
from trackmerge.records import Row

TICK = 0.00101
_ROW_SPAN = 0.25  # Values of one step that were logged this close together share a row, and its time.
_LONGEST_SHIFT = 5.0
_REMEMBERED_STEPS = 4_096
_REMEMBERED_ROWS = 16  # Of one step.


class Packer:
    def __init__(self) -> None:
        self._step_times: dict[int, list[float]] = {}
        self._latest: dict[str, tuple[int, float, float]] = {}  # A curve's step, time as logged, row time.

    def pack(self, curves: list[Piece], detail: list[Piece]) -> list[Row]:
        rows: list[Row] = []
        current: dict[tuple[int | None, int], Row] = {}
        tagged = [(piece, True) for piece in curves] + [(piece, False) for piece in detail]
        for piece, is_curve in sorted(tagged, key=lambda pair: (pair[0].time, pair[0].turn)):
            step, time, (_, revision), values = piece
            name = next(iter(values)) if is_curve and not revision else None
            earliest = self._earliest(name, piece)
            row = current.get((step, revision))
            span = 0.0 if step is None else _ROW_SPAN
            if (
                row is None
                or not max(time - span, earliest) <= row.time
                or not row.values.keys().isdisjoint(values)
            ):
                row = current[step, revision] = Row(step, self._free_time(step, max(time, earliest)), {})
                rows.append(row)
            row.values.update(values)
            if name is not None and step is not None:
                self._latest[name] = (step, time, row.time)
        self._forget_old_steps()
        return rows

    def recall(self, rows: list[Row]) -> None:
        """Notes the rows of an earlier hub, so that their corrections come after them."""
        for row in rows:
            self._free_time(row.step, row.time)
        self._forget_old_steps()

    def _forget_old_steps(self) -> None:
        excess = len(self._step_times) - _REMEMBERED_STEPS
        for old in list(itertools.islice(self._step_times, max(excess, 0))):
            del self._step_times[old]

    def _earliest(self, name: str | None, piece: Piece) -> float:
        """A curve's point follows the one that was logged before it."""
        if name is None or piece.step is None or name not in self._latest:
            return -math.inf
        step, logged, time = self._latest[name]
        if logged > piece.time or time > piece.time + _LONGEST_SHIFT:
            return -math.inf
        return time if piece.step > step else time + TICK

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
