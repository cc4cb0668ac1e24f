"""Remembers where rank 0's recent points lie on the user's own x axes."""

from __future__ import annotations

import itertools
from typing import Any

from trackmerge.model.frames import AxisNote

_REMEMBERED = 100_000
_NOWHERE: dict[str, float] = {}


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

    def __bool__(self) -> bool:
        return bool(self._axes)

    def row_of(self, name: str, slot: int, visit: int, on_rank_zero: bool) -> int:
        """The note's row, or -1. A key that rank 0 has not logged lies where rank 0's keys of that step do."""
        return self._rows.get((name if on_rank_zero else None, slot, visit), -1)

    def at(self, row: int) -> dict[str, float]:
        return self._axes.get(row, _NOWHERE)


def _trim(table: dict[Any, Any]) -> None:
    if len(table) > _REMEMBERED:
        for old in list(itertools.islice(table, len(table) - _REMEMBERED * 9 // 10)):
            del table[old]
