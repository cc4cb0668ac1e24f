"""Remembers where rank 0's recent points lie on the user's own x axes."""

from __future__ import annotations

import itertools
from typing import Any

from trackmerge.model import columns
from trackmerge.model.frames import AxisNote
from trackmerge.model.records import Points, Scope

_REMEMBERED = 100_000


class AxisMemory:
    """A note comes no later than rank 0's share of its points, and so before they are published."""

    def __init__(self) -> None:
        self._axes: dict[int, dict[str, float]] = {}  # By the note's row.
        # With None for a name: any key at that place.
        self._rows: dict[tuple[str | None, int, int], int] = {}

    def add(self, note: AxisNote) -> None:
        self._axes[note.row] = note.axes
        for name, slot, visit in note.places:
            self._rows[name, slot, visit] = self._rows[None, slot, visit] = note.row
        _trim(self._axes)
        _trim(self._rows)

    def of(self, points: Points) -> tuple[list[dict[str, float]], list[int]]:
        """The `axes` and `point_axes` of a record. A key that rank 0 has not logged lies where rank 0's keys do."""
        if not (self._axes and len(points.table)):
            return [], []
        on_rank_zero = (points.shares["member"][columns.starts_of(points.counts)] == 0).tolist()
        indices: dict[int, int] = {}  # By the note's row.
        found = []
        for (number, slot, visit), own in zip(
            points.table[["key", "slot", "visit"]].tolist(), on_rank_zero, strict=True
        ):
            key = points.keys[number]
            row = (
                self._rows.get((key.name if own else None, slot, visit)) if key.scope == Scope.USER else None
            )
            found.append(indices.setdefault(row, len(indices)) if row in self._axes else -1)
        return [self._axes[row] for row in indices], found if indices else []


def _trim(table: dict[Any, Any]) -> None:
    if len(table) > _REMEMBERED:
        for old in list(itertools.islice(table, len(table) - _REMEMBERED * 9 // 10)):
            del table[old]
