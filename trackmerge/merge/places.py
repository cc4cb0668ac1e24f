"""Points in columns. A point's *place* is its key, visit and slot, as 16 bytes that sort in that order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trackmerge.model import columns
from trackmerge.model.records import SHARE, Table

_PARTS = np.dtype([("key", ">u4"), ("visit", ">u4"), ("slot", ">i8")])
_SIGN = np.int64(-(2**63))  # With this bit turned over, negative slots come first.
PLACE = np.dtype("S16")
# `count` is the number of shares, `arrived` when the first of the latest came, and `revision` -1 until it is published.
HELD = np.dtype(
    [
        ("place", PLACE),
        ("step", "<i8"),
        ("time", "<f8"),
        ("arrived", "<f8"),
        ("revision", "<i4"),
        ("count", "<i4"),
    ]
)


def join(keys: Table, visits: Table, slots: Table) -> Table:
    parts = np.empty(len(keys), _PARTS)
    parts["key"], parts["visit"], parts["slot"] = keys, visits, slots ^ _SIGN
    return parts.view(PLACE)


def split(places: Table) -> tuple[Table, Table, Table]:
    """The keys, visits and slots."""
    parts = places.view(_PARTS)
    return parts["key"].astype(np.int64), parts["visit"].astype(np.int64), parts["slot"] ^ _SIGN


class Bundle(NamedTuple):
    """Points with their shares. Each record of `table` owns the next `count` shares."""

    table: Table
    shares: Table

    @classmethod
    def joined(cls, bundles: Sequence[Bundle]) -> Bundle:
        if len(bundles) < 2:
            return bundles[0] if bundles else cls(np.empty(0, HELD), np.empty(0, SHARE))
        return cls(*(columns.concatenate(parts) for parts in zip(*bundles, strict=True)))

    @property
    def size(self) -> int:
        return self.table.nbytes + self.shares.nbytes

    def take(self, indices: Table) -> Bundle:
        counts = self.table["count"]
        shares = columns.ranges(columns.starts_of(counts)[indices], counts[indices])
        return Bundle(self.table.take(indices), self.shares.take(shares))

    def where(self, mask: Table) -> Bundle:
        return self if mask.all() else self.take(np.flatnonzero(mask))
