"""Sorts the cells of many frames by the point that they belong to."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from trackmerge.merge import places
from trackmerge.model import columns
from trackmerge.model.frames import CALL, Cells
from trackmerge.model.records import Table

Sent = tuple[int, Table, Cells]  # The rank, and the job's number for each of the frame's keys or -1.


class Grouped(NamedTuple):
    """The cells' columns are as they came. In `order`, the cells of `places[i]` begin at `starts[i]`."""

    calls: Table
    keys: Table
    order: Table
    starts: Table
    places: Table  # Sorted.

    def column(self, name: str) -> Table:
        """A field of the calls, for each cell."""
        return np.repeat(self.calls[name], self.calls["count"])


def group(frames: list[Sent]) -> Grouped:
    """Keeps the order of arrival within a place, and leaves out of it the cells whose key has no number."""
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
    """Of each cell."""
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
