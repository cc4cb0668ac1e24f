"""Holds the cells of frames until the merger has time for them, and sorts them by the point that they belong to.

Taking a frame only queues it, so that the hub can answer at once. The merger then takes the cells of many frames in
one turn, because numpy's cost is for each call, and hardly for each cell.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence, Sized
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from trackmerge.merge import places
from trackmerge.model import columns
from trackmerge.model.frames import CALL, Cells
from trackmerge.model.records import Table

_CELLS_PER_TURN = 100_000


# One frame's cells: the rank, the job's number for each of the frame's keys (-1 if it has none), and the cells.
Sent = tuple[int, Table, Cells]


class Inbox:
    """A queue of frames' cells, in which each rank's cells keep their order. `size` counts the cells."""

    def __init__(self) -> None:
        self.size = 0
        # For each frame: its cells, when it was received, and how many cells it has.
        self._waiting: deque[tuple[Sent, float, int]] = deque()
        self._interleaved = True

    def add(self, cells: Sent, received: float) -> None:
        self._waiting.append((cells, received, count := len(cells[2])))
        self.size, self._interleaved = self.size + count, False

    def oldest(self) -> float:
        return min(map(itemgetter(1), self._waiting), default=math.inf)

    def ranks(self) -> set[int]:
        return {cells[0] for cells, _, _ in self._waiting}

    def key_numbers(self) -> list[Table]:
        """Each distinct table of key numbers that a waiting frame uses."""
        return list({id(cells[1]): cells[1] for cells, _, _ in self._waiting}.values())

    def take(self) -> tuple[list[Sent], list[float]]:
        """One turn's cells, and when they were received."""
        room, taken = _CELLS_PER_TURN, []
        if self.size > room and not self._interleaved:
            self._interleave()
        while room > 0 and self._waiting:
            taken.append(entry := self._waiting.popleft())
            room -= entry[2]
        self.size -= _CELLS_PER_TURN - room
        return [cells for cells, _, _ in taken], [received for _, received, _ in taken]

    def _interleave(self) -> None:
        """Orders the queue so that the ranks advance together, and few points are incomplete at a time."""
        ahead: dict[int, int] = {}
        positions, waiting = [], list(self._waiting)
        for (rank, _, _), _, count in waiting:
            positions.append(ahead.get(rank, 0))
            ahead[rank] = positions[-1] + count
        order = sorted(range(len(positions)), key=positions.__getitem__)
        self._waiting = deque(waiting[index] for index in order)
        self._interleaved = True


class Grouped(NamedTuple):
    """Cells sorted by the point that they belong to.

    `calls` and `keys` stay in order of arrival, and `order` has the indices that sort the cells. In `order`, the
    cells of `places[i]` begin at `starts[i]`.
    """

    calls: Table
    keys: Table
    order: Table
    starts: Table
    places: Table  # Sorted.

    def column(self, name: str) -> Table:
        """A field of the calls, for each cell."""
        return np.repeat(self.calls[name], self.calls["count"])


def group(frames: list[Sent]) -> Grouped:
    """Sorts cells by place, and by arrival within a place. `order` leaves out the cells whose key has no number."""
    _, tables, cells = zip(*frames, strict=True)
    calls, own = np.frombuffer(b"".join([each.calls for each in cells]), CALL), [each.keys for each in cells]
    present, keys = _keys(tables, _lengths(own) // 2, np.frombuffer(b"".join(own), "<u2"))
    slots, slot_of_call = np.unique(calls["slot"], return_inverse=True)
    rows, row_of_call = np.unique(
        calls["visit"].astype(np.int64) * len(slots) + slot_of_call, return_inverse=True
    )
    identities = keys * len(rows) + np.repeat(row_of_call, calls["count"])
    # There are seldom more than fit in 16 bits, and those numpy sorts by radix, ten times as fast.
    identities = identities.astype(np.min_scalar_type(len(present) * len(rows)))
    order = np.argsort(identities, kind="stable")[np.count_nonzero(keys == 0) :]
    starts = columns.firsts(identities.take(order))
    key, row = np.divmod(identities[order[starts]].astype(np.int64), len(rows))
    found = places.join(present[key], rows[row] // len(slots), slots[rows[row] % len(slots)])
    return Grouped(calls, present.take(keys), order, starts, found)


def ranks_and_values(frames: list[Sent]) -> tuple[Table, Table]:
    """The rank and the value of each cell, in the order of the frames."""
    values = [cells.values for _, _, cells in frames]
    ranks = np.array([rank for rank, _, _ in frames], np.uint32)
    return np.repeat(ranks, _lengths(values) // 8), np.frombuffer(b"".join(values), "<f8")


def _lengths(items: Sequence[Sized]) -> Table:
    return np.fromiter(map(len, items), np.int64, len(items))


def _keys(tables: Sequence[Table], sizes: Table, own: Table) -> tuple[Table, Table]:
    """The job's numbers of the frames' keys in rising order, with -1 first, and each cell's index into those."""
    # Most frames have the same keys, and then the same table.
    _, distinct, at = np.unique(list(map(id, tables)), return_index=True, return_inverse=True)
    numbers = [np.append(tables[index], -1) for index in distinct.tolist()]
    present, indices = np.unique(np.concatenate(numbers), return_inverse=True)
    lengths = _lengths(numbers)
    own = np.minimum(own, np.repeat(lengths[at] - 1, sizes)) + np.repeat(
        columns.starts_of(lengths)[at], sizes
    )
    return present, indices.take(own)
