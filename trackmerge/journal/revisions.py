"""Resolves revisions, so that every reader counts a corrected point once.

A late value makes the hub publish a point again. A reader first *notes* the records that lie ahead, and then
*resolves* each batch in turn: a point with a later revision is left out, and its last revision takes its place. If
a correction comes after the point was resolved, only the shares of the members that were missing are passed on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.records import Change, Key, Points, Record

_Place = tuple[Key, int, int]  # A key, a visit and a slot.


class Revisions(msgspec.Struct):
    """In what it resolves, a `revision` of 0 marks a whole point, and any other marks the late shares of one."""

    latest: dict[_Place, int] = {}  # Of the corrections that are noted, and not yet resolved.
    replaced: set[_Place] = set()  # The points among those whose first revision was left out.

    def note(self, points: Points) -> None:
        if points.table["revision"].any():
            corrected = columns.where(points.table, points.table["revision"] > 0)
            for number, visit, slot, revision in corrected[["key", "visit", "slot", "revision"]].tolist():
                place = points.keys[number], visit, slot
                self.latest[place] = max(revision, self.latest.get(place, 0))

    def resolve(self, records: Iterable[Record]) -> Iterator[Points]:
        """Joins the points of these records into as few batches as it can."""
        batches = (record.points for record in records if len(record.points.table))
        for _, alike in groupby(batches, lambda points: bool(len(points.shares))):
            points = Points.joined(list(alike))
            if len((points := self._resolved(points) if self.latest else points).table):
                yield points

    def _resolved(self, points: Points) -> Points:
        table = points.table.copy()
        kept = np.ones(len(table), bool)
        affected = np.flatnonzero(np.isin(table["slot"], [slot for _, _, slot in self.latest]))
        rows = table.take(affected)[["key", "visit", "slot", "revision"]].tolist()
        for index, (number, visit, slot, revision) in zip(affected.tolist(), rows, strict=True):
            place = points.keys[number], visit, slot
            if revision < self.latest.get(place, 0):
                if not revision:
                    self.replaced.add(place)
                kept[index] = place not in self.replaced
            elif self.latest.pop(place, None) and place in self.replaced:
                self.replaced.remove(place)
                table["revision"][index] = 0
        return _late_shares_only(
            Points(points.keys, table, points.shares, points.changes).take(np.flatnonzero(kept))
        )


def _late_shares_only(points: Points) -> Points:
    table, counts = points.table, points.counts
    if not (len(points.shares) and table["revision"].any()):
        return points
    wanted = np.repeat(table["revision"] == 0, counts) | (points.changes == Change.ADDED)
    table["count"] = np.add.reduceat(wanted, columns.starts_of(counts), dtype=np.int64)
    return Points(
        points.keys, columns.where(table, table["count"] > 0), points.shares[wanted], points.changes[wanted]
    )
