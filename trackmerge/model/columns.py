"""Moves whole records of numpy tables. numpy's own ways go field by field, and cost several times as much.

Points stay in numpy columns up to the thinner. A Python object for each would cost more than all else that the hub
does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[Any]


def concatenate(tables: Sequence[Table]) -> Table:
    whole = f"V{tables[0].itemsize}"
    joined: Table = np.concatenate([table.view(whole) for table in tables])
    return joined.view(tables[0].dtype)


def put(table: Table, indices: Table, records: Table) -> None:
    whole = f"V{table.itemsize}"
    table.view(whole)[indices] = records.view(whole)


def where(table: Table, mask: Table) -> Table:
    return table.take(np.flatnonzero(mask))


def without(table: Table, indices: Table) -> Table:
    return table.take(np.delete(np.arange(len(table)), indices))


def starts_of(counts: Table) -> Table:
    """Where each run begins, if runs of these lengths follow one another."""
    starts: Table = np.cumsum(counts, dtype=np.int64) - counts
    return starts


def ranges(starts: Table, counts: Table) -> Table:
    """The indices of these runs, one run after the other."""
    shifts = np.repeat(starts - starts_of(counts), counts)
    indices: Table = np.arange(len(shifts)) + shifts
    return indices


def firsts(*columns: Table) -> Table:
    """The indices at which any of these columns differs from the entry before, and 0."""
    differs = np.zeros(len(columns[0]), bool)
    differs[:1] = True
    for column in columns:
        differs[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(differs)


def find(ordered: Table, wanted: Table) -> tuple[Table, Table]:
    """Which of the wanted entries a sorted column has, as indices into both."""
    if not len(ordered):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    at = np.searchsorted(ordered, wanted) % len(ordered)
    found = np.flatnonzero(ordered[at] == wanted)
    return at[found], found


def grown(table: Table, length: int, fill: object = 0) -> Table:
    """The table itself if it is that long, and otherwise one with room to spare."""
    if len(table) >= length:
        return table
    return concatenate([table, np.full(max(length - len(table), len(table)), fill, table.dtype)])
