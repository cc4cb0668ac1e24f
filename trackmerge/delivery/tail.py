"""Follows which rows a tracker's client may still hold in memory, and would lose if it were killed."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from trackmerge.backends.base import UnsafeTail
from trackmerge.model.records import Page


class _Written(NamedTuple):
    """When the rows up to `position` had been written, and how many values that made in all."""

    time: float
    position: int
    values: int


class Tail:
    """Only rows that are written push earlier ones out of the client. A page that is merely offered does not."""

    def __init__(self, bounds: UnsafeTail, start: int) -> None:
        self._bounds = bounds
        self._written = deque([_Written(0.0, start, 0)])
        self._offered = (start, 0)

    @property
    def start(self) -> int:
        """All rows before this position are safe."""
        return self._written[0].position

    def offer(self, page: Page) -> None:
        self._offered = page.end, sum(len(row.values) for row in page.rows)

    def reach(self, position: int, now: float) -> None:
        written, (end, values) = self._written, self._offered
        if position > written[-1].position:
            written.append(_Written(now, position, written[-1].values + values * (position == end)))
        while (
            len(written) > 2
            and written[-1].values - written[1].values >= self._bounds.values
            and written[-1].time - written[1].time >= self._bounds.seconds
        ):
            written.popleft()
