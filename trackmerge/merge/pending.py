"""Holds the points that have unpublished shares, and decides when each is ready.

A point is ready when no rank has it open, and every expected rank has either sent its share or moved past it. Ranks
need not log the same keys, so a point that still lacks a rank is also ready after `JOIN_WAIT`. Waiting is measured up
to the time at which all ranks were last caught up, so that a slow connection does not split a point.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from trackmerge.merge import places
from trackmerge.merge.inbox import Sent, group
from trackmerge.merge.places import HELD, Bundle
from trackmerge.model import columns
from trackmerge.model.records import SHARE, Op, Table

# `count` shares are fresh, and `published` ones went out before. `received` is the time of the oldest frame that
# holds a fresh one. `serial` numbers the points in order of arrival.
PENDING = np.dtype([*HELD.descr, ("published", "<i8"), ("received", "<f8"), ("serial", "<i8")])
_RUN = np.dtype([("serial", "<i8"), ("start", "<i8"), ("count", "<i8")])


JOIN_WAIT = 10.0  # Seconds for which a point waits for a rank that may never log it.
SHORT_WAIT = 1.0  # For samples and corrections, which need only every rank's next frame.
MAX_PENDING_BYTES = 192 * 2**20


class Owned(NamedTuple):
    """Shares in order of arrival, each with the index of its point."""

    owners: Table
    shares: Table


class _Batch(NamedTuple):
    """Shares that arrived together. `runs` says which stretch of them belongs to each point that is still pending."""

    runs: Table
    shares: Table

    def read(self, runs: Table) -> Table:
        return self.shares.take(columns.ranges(runs["start"], runs["count"]))

    def without(self, indices: Table) -> _Batch:
        """Removes these runs. The shares are compacted once half of them are unused."""
        runs = columns.without(self.runs, indices)
        if 2 * runs["count"].sum() > len(self.shares):
            return _Batch(runs, self.shares)
        shares, runs["start"] = self.read(runs), columns.starts_of(runs["count"])
        return _Batch(runs, shares)


class _ShareStore:
    """The shares of pending points, by serial. They stay in their batches, so that adding some moves no others."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []

    def add(self, serials: Table, points: Bundle) -> None:
        if len(serials):
            runs, counts = np.empty(len(serials), _RUN), points.table["count"]
            runs["serial"], runs["start"], runs["count"] = serials, columns.starts_of(counts), counts
            self._batches.append(_Batch(runs, points.shares))

    def read(self, serials: Table, *, remove: bool) -> Owned:
        order = np.argsort(serials)
        ordered, owners, shares = serials[order], [order[:0]], [np.empty(0, SHARE)]
        for number, batch in enumerate(self._batches):
            at, found = columns.find(ordered, batch.runs["serial"])
            if len(found):
                owners.append(np.repeat(order[at], batch.runs["count"][found]))
                shares.append(batch.read(batch.runs.take(found)))
                self._batches[number] = batch.without(found) if remove else batch
        self._batches = [batch for batch in self._batches if len(batch.runs)]
        return Owned(np.concatenate(owners), columns.concatenate(shares))


class Pending:
    """The points that have unpublished shares. `table` has dtype PENDING, and is sorted by place."""

    def __init__(self) -> None:
        self.table: Table = np.empty(0, PENDING)
        self._published, self._fresh = _ShareStore(), _ShareStore()
        self._serial = 0

    def __len__(self) -> int:
        return len(self.table)

    def lacks(self, places: Table) -> Table:
        lacking = np.ones(len(places), bool)
        lacking[columns.find(self.table["place"], places)[1]] = False
        return lacking

    def add(self, fresh: Bundle, published: Bundle, received: float) -> None:
        """Adds new shares. `fresh` is sorted by place, and `published` has the last revision of points that reopen."""
        self._open(columns.where(fresh.table, self.lacks(fresh.table["place"])), published, received)
        table, incoming = self.table, fresh.table
        at = np.searchsorted(table["place"], incoming["place"])
        table["count"][at] += incoming["count"]
        table["received"][at] = np.minimum(table["received"][at], received)
        table["step"][at] = np.maximum(table["step"][at], incoming["step"])
        times = table["time"][at]
        table["time"][at] = np.where(table["revision"][at] < 0, np.minimum(times, incoming["time"]), times)
        self._fresh.add(table["serial"][at], fresh)

    def members(self, points: Table) -> tuple[Table, Table]:
        """For every share of these records of `table`, the record's index and the member."""
        stores = [store.read(points["serial"], remove=False) for store in (self._published, self._fresh)]
        return (
            np.concatenate([each.owners for each in stores]),
            np.concatenate([each.shares["member"] for each in stores]),
        )

    def pop(self, places: Table) -> tuple[Table, Owned, Owned]:
        """Removes these points. Returns their records in this order, their published shares, and their fresh ones."""
        at = np.searchsorted(self.table["place"], places)
        points, self.table = self.table.take(at), columns.without(self.table, at)
        serials = points["serial"]
        return points, self._published.read(serials, remove=True), self._fresh.read(serials, remove=True)

    def _open(self, incoming: Table, published: Bundle, received: float) -> None:
        opened = np.zeros(len(incoming), PENDING)
        for name in ("place", "step", "time", "arrived", "revision"):
            opened[name] = incoming[name]
        opened["received"] = received
        opened["serial"][np.lexsort((incoming["step"], incoming["time"]))] = self._serial + np.arange(
            len(incoming)
        )
        self._serial += len(incoming)
        at = np.searchsorted(opened["place"], published.table["place"])
        for name in ("step", "time", "revision"):
            opened[name][at] = published.table[name]
        opened["published"][at] = published.table["count"]
        self._published.add(opened["serial"][at], published)
        whole, positions = f"V{PENDING.itemsize}", np.searchsorted(self.table["place"], opened["place"])
        self.table = np.insert(self.table.view(whole), positions, opened.view(whole)).view(PENDING)


class OpenCells:
    """The cells that the ranks may still add to."""

    def __init__(self, cells: list[Sent]) -> None:
        self._cells = cells

    @functools.cached_property
    def _summary(self) -> tuple[Table, Table, Table, Table]:
        """All places, and for each key its number, its earliest place and how many ranks have it open."""
        grouped = group(self._cells)
        keys = places.split(grouped.places)[0]
        earliest = columns.firsts(keys)
        holders = np.diff(grouped.starts[earliest], append=len(grouped.order))
        return grouped.places, keys[earliest], grouped.places[earliest], holders

    def examine(self, wanted: Table, keys: Table, ranks: int) -> tuple[Table, Table]:
        """For each point: whether a rank has it open, and whether all `ranks` ranks have moved on to a later step."""
        still_open, passed = np.zeros((2, len(wanted)), bool)
        if self._cells:
            everywhere, open_keys, earliest, holders = self._summary
            still_open[columns.find(wanted, everywhere)[0]] = True
            at, points = columns.find(open_keys, keys)
            passed[points] = (holders[at] >= ranks) & (earliest[at] > wanted[points])
        return still_open, passed


class RankProgress(NamedTuple):
    """How far the ranks have got, as far as that decides whether a point is ready."""

    expected: list[int]
    everyone: bool  # No rank of the job is missing from `expected`.
    caught_up: float  # All that the expected ranks had logged at this time has been collected.
    open: OpenCells
    backlog: bool  # The inbox has cells, and one of them may be for a point that its rank has passed.
    replaying: bool


def ready(pending: Pending, traits: Table, ranks: RankProgress) -> Table:
    """The places to publish, in the order in which they came."""
    table = pending.table
    keys, _, slots = places.split(table["place"])
    own, waited, published = traits.take(keys), ranks.caught_up - table["arrived"], table["published"] > 0
    still_open, passed = ranks.open.examine(table["place"], keys, len(ranks.expected))
    due = (passed & (not ranks.backlog)) | (waited >= np.where(published, SHORT_WAIT, JOIN_WAIT))
    usual = ~(own["sampled"] | own["alone"])
    due |= _complete(pending, usual & ~due & ~still_open, ranks)
    due = np.where(own["sampled"], waited >= SHORT_WAIT, usual & due & ~still_open) | _overflow(table)
    # In a replay, a later frame may hold the copy that was published.
    eligible = ~published if ranks.replaying else np.ones(len(table), bool)
    # What only rank 0 logs waits for no rank, but shares its row with that step's values such as `epoch`.
    alone = own["alone"] & ~due & ~still_open
    if alone.any():
        alone &= ~np.isin(slots, slots[eligible & usual & ~due & (own["op"] == Op.SAME)])
    chosen = np.flatnonzero(eligible & (due | alone))
    ordered: Table = table["place"][chosen[np.lexsort((table["serial"][chosen], alone[chosen]))]]
    return ordered


def _complete(pending: Pending, among: Table, ranks: RankProgress) -> Table:
    """Which of these points have a share from every expected rank."""
    table = pending.table
    complete: Table = among & (table["count"] + table["published"] >= len(ranks.expected))
    if not ranks.everyone and len(at := np.flatnonzero(complete)):
        owners, members = pending.members(table.take(at))
        pairs = np.unique((owners << 32 | members)[np.isin(members, ranks.expected)])
        complete[at] = np.bincount(pairs >> 32, minlength=len(at)) == len(ranks.expected)
    return complete


def _overflow(table: Table) -> Table:
    """The oldest points, as far as there is no room for them."""
    sizes = table["count"].astype(np.int64) * SHARE.itemsize + PENDING.itemsize
    overflow = np.zeros(len(table), bool)
    if (excess := sizes.sum() - MAX_PENDING_BYTES) > 0:
        order = np.argsort(table["serial"])
        overflow[order] = columns.starts_of(sizes[order]) < excess
    return overflow
