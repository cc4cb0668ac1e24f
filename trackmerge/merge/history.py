"""Keeps published points for as long as a late value may correct them.

There are two tiers. The recent one has every point, up to a size. When a point leaves it, the older tier keeps the
point only if it lacks a rank, and only until that rank is overdue.
"""

from __future__ import annotations

from collections import deque

import numpy as np

from trackmerge.merge import places
from trackmerge.merge.numbering import Numbering
from trackmerge.merge.places import Bundle
from trackmerge.model import columns
from trackmerge.model.records import Table

_RECENT_BYTES = 32 * 2**20
_RECENT_BYTES_PER_RANK = 2**14
# Enough for 10,000 points a second, each with the shares of seven ranks, over the default stall timeout.
_OLDER_BYTES = 320 * 2**20
_SEGMENT_BYTES = 2**20  # Smaller segments are joined.
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class _Segment:
    """A fixed batch of points, indexed by place. Taking a point marks it as gone, unless it has no shares."""

    def __init__(self, points: Bundle) -> None:
        self._points = points
        self._order = np.argsort(points.table["place"], kind="stable").astype(np.int32)
        self._present = np.ones(len(points.table), bool)
        self._slots = np.unique(places.split(points.table["place"])[2])
        self.arrived = float(points.table["arrived"].max())
        self.size = points.size + self._order.nbytes + self._present.nbytes

    @property
    def empty(self) -> bool:
        return not self._present.any()

    def keys(self) -> Table:
        return places.split(self._points.table["place"])[0]

    def remaining(self) -> Bundle:
        return self._points.where(self._present)

    def take(self, wanted: Table, slots: Table) -> Bundle | None:
        """`slots` are the distinct ones among the wanted places."""
        if not len(columns.find(self._slots, slots)[0]):
            return None
        at = self._order[columns.find(self._points.table["place"][self._order], wanted)[0]]
        at = at[self._present[at]]
        self._present[at] = self._points.table["count"][at] == 0
        return self._points.take(at)


class _Tier:
    """A queue of segments, the oldest first. `size` is in bytes."""

    def __init__(self) -> None:
        self.segments: deque[_Segment] = deque()
        self.size = 0

    def add(self, points: Bundle) -> None:
        # Segments of like size are joined, so that there are few and a point is copied only a few times.
        while self.segments and self.segments[-1].size < min(2 * points.size, _SEGMENT_BYTES - points.size):
            self.size -= self.segments[-1].size
            points = Bundle.joined([self.segments.pop().remaining(), points])
        if len(points.table):
            self.segments.append(_Segment(points))
            self.size += self.segments[-1].size

    def remove_keys(self, unwanted: Table) -> None:
        """`unwanted` has a bool for each key number."""
        old, self.segments = self.segments, deque()
        while old:
            segment = old.popleft()
            if not unwanted[segment.keys()].any():
                self.segments.append(segment)
                continue
            points = segment.remaining()
            points = points.where(~unwanted[places.split(points.table["place"])[0]])
            if len(points.table):
                self.segments.append(_Segment(points))
        self.size = sum(segment.size for segment in self.segments)

    def pop_oldest(self) -> _Segment:
        self.size -= self.segments[0].size
        return self.segments.popleft()


class History:
    """The published points that can still be corrected."""

    def __init__(self, world_size: int, keys: Numbering) -> None:
        self.keeps_all = False  # Frames are being replayed, whose points must all be found again.
        self._world_size, self._keys = world_size, keys
        self._recent, self._older = _Tier(), _Tier()
        # For each key: its highest slot so far, and the range of its slots that are no longer recent.
        self._highest = self._left_from = self._left_to = np.empty(0, np.int64)

    def remember(self, points: Bundle) -> None:
        keys, _, slots = self._split(points.table["place"])
        np.maximum.at(self._highest, keys, slots)
        self._recent.add(points)
        # Older points take their room from the ranks' part, so that a large job's memory does not grow.
        room = _RECENT_BYTES + max(_RECENT_BYTES_PER_RANK * self._world_size - self._older.size, 0)
        while self._recent.size > room:
            leaving = self._recent.pop_oldest().remaining()
            keys, _, slots = self._split(leaving.table["place"])
            np.minimum.at(self._left_from, keys, slots)
            np.maximum.at(self._left_to, keys, slots)
            traits = self._keys.traits.take(keys)
            lacking = (leaving.table["count"] < self._world_size) & ~traits["sampled"] & ~traits["alone"]
            self._older.add(leaving.where(lacking | self.keeps_all))

    def take(self, wanted: Table) -> Bundle:
        """Removes and returns the points at these places, as far as they are kept, in any order."""
        keys, _, slots = self._split(wanted)
        known = slots <= self._highest[keys]
        wanted, slots, taken = wanted[known], np.unique(slots[known]), []
        for segment in reversed((*self._older.segments, *self._recent.segments)) if len(wanted) else ():
            if (points := segment.take(wanted, slots)) is not None and len(points.table):
                taken.append(points)
                if not len(wanted := wanted[~np.isin(wanted, points.table["place"])]):
                    break
        return Bundle.joined(taken)

    def may_have_left(self, wanted: Table) -> Table:
        """Which of these places lie in the range of slots that their key has had to give up."""
        keys, _, slots = self._split(wanted)
        inside: Table = (self._left_from[keys] <= slots) & (slots <= self._left_to[keys])
        return inside

    def begin_after(self, key: int, slot: int) -> None:
        """An earlier hub has published this key up to `slot`."""
        self._make_room()
        self._left_from[key], self._left_to[key] = _LOWEST, max(slot, _LOWEST)

    def forget(self, keys: Table) -> None:
        """Removes all trace of these keys, since their numbers will be given to others."""
        self._make_room()
        unwanted = np.zeros(len(self._highest), bool)
        unwanted[keys] = True
        self._recent.remove_keys(unwanted)
        self._older.remove_keys(unwanted)
        self._highest[keys], self._left_from[keys], self._left_to[keys] = _LOWEST, _HIGHEST, _LOWEST

    def expire(self, before: float) -> None:
        """Forgets the older points that have had nothing since `before`, and the oldest past the limit."""
        if (tier := self._older).segments and not self.keeps_all:
            tier.segments = deque(each for each in tier.segments if each.arrived >= before and not each.empty)
            tier.size = sum(segment.size for segment in tier.segments)
            while tier.size > _OLDER_BYTES:
                tier.pop_oldest()

    def _split(self, wanted: Table) -> tuple[Table, Table, Table]:
        self._make_room()
        return places.split(wanted)

    def _make_room(self) -> None:
        self._highest = columns.grown(self._highest, len(self._keys.keys), _LOWEST)
        self._left_from = columns.grown(self._left_from, len(self._keys.keys), _HIGHEST)
        self._left_to = columns.grown(self._left_to, len(self._keys.keys), _LOWEST)
