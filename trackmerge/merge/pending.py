"""The points that have shares which are not published yet."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trackmerge.merge.places import HELD, Bundle
from trackmerge.model import columns
from trackmerge.model.records import SHARE, Table

# `count` shares are fresh, and `published` ones went out before. `received` is the time of the oldest frame that
# holds a fresh one. `serial` numbers the points in order of arrival.
PENDING = np.dtype([*HELD.descr, ("published", "<i8"), ("received", "<f8"), ("serial", "<i8")])
_RUN = np.dtype([("serial", "<i8"), ("start", "<i8"), ("count", "<i8")])


class Owned(NamedTuple):
    """Shares in order of arrival, each with the index of its point."""

    owners: Table
    shares: Table


class _Lot(NamedTuple):
    """Shares that came together. `runs` has those that are still wanted."""

    runs: Table
    shares: Table

    def read(self, runs: Table) -> Table:
        return self.shares.take(columns.ranges(runs["start"], runs["count"]))

    def without(self, indices: Table) -> _Lot:
        runs = columns.without(self.runs, indices)
        if 2 * runs["count"].sum() > len(self.shares):
            return _Lot(runs, self.shares)
        shares, runs["start"] = self.read(runs), columns.starts_of(runs["count"])
        return _Lot(runs, shares)


class _Store:
    """Shares stay in the lots in which they came, so that adding some moves no others."""

    def __init__(self) -> None:
        self._lots: list[_Lot] = []

    def add(self, serials: Table, points: Bundle) -> None:
        if len(serials):
            runs, counts = np.empty(len(serials), _RUN), points.table["count"]
            runs["serial"], runs["start"], runs["count"] = serials, columns.starts_of(counts), counts
            self._lots.append(_Lot(runs, points.shares))

    def read(self, serials: Table, *, remove: bool) -> Owned:
        order = np.argsort(serials)
        ordered, owners, shares = serials[order], [order[:0]], [np.empty(0, SHARE)]
        for number, lot in enumerate(self._lots):
            at, found = columns.find(ordered, lot.runs["serial"])
            if len(found):
                owners.append(np.repeat(order[at], lot.runs["count"][found]))
                shares.append(lot.read(lot.runs.take(found)))
                self._lots[number] = lot.without(found) if remove else lot
        self._lots = [lot for lot in self._lots if len(lot.runs)]
        return Owned(np.concatenate(owners), columns.concatenate(shares))


class Pending:
    """`table` has dtype PENDING, and is sorted by place."""

    def __init__(self) -> None:
        self.table: Table = np.empty(0, PENDING)
        self._published, self._fresh = _Store(), _Store()
        self._serial = 0

    def __len__(self) -> int:
        return len(self.table)

    def lacks(self, places: Table) -> Table:
        lacking = np.ones(len(places), bool)
        lacking[columns.find(self.table["place"], places)[1]] = False
        return lacking

    def add(self, fresh: Bundle, published: Bundle, received: float) -> None:
        """`fresh` is sorted by place. `published` has what went out before of those that were not pending."""
        self._open(columns.where(fresh.table, self.lacks(fresh.table["place"])), published, received)
        table, news = self.table, fresh.table
        at = np.searchsorted(table["place"], news["place"])
        table["count"][at] += news["count"]
        table["received"][at] = np.minimum(table["received"][at], received)
        table["step"][at] = np.maximum(table["step"][at], news["step"])
        times = table["time"][at]
        table["time"][at] = np.where(table["revision"][at] < 0, np.minimum(times, news["time"]), times)
        self._fresh.add(table["serial"][at], fresh)

    def members(self, points: Table) -> tuple[Table, Table]:
        """For every share of these records of `table`, the record's index and the member."""
        stores = [store.read(points["serial"], remove=False) for store in (self._published, self._fresh)]
        return (
            np.concatenate([each.owners for each in stores]),
            np.concatenate([each.shares["member"] for each in stores]),
        )

    def pop(self, places: Table) -> tuple[Table, Owned, Owned]:
        """The records in this order, their published shares, and their fresh ones."""
        at = np.searchsorted(self.table["place"], places)
        points, self.table = self.table.take(at), columns.without(self.table, at)
        serials = points["serial"]
        return points, self._published.read(serials, remove=True), self._fresh.read(serials, remove=True)

    def _open(self, news: Table, published: Bundle, received: float) -> None:
        opened = np.zeros(len(news), PENDING)
        for name in ("place", "step", "time", "arrived", "revision"):
            opened[name] = news[name]
        opened["received"] = received
        opened["serial"][np.lexsort((news["step"], news["time"]))] = self._serial + np.arange(len(news))
        self._serial += len(news)
        at = np.searchsorted(opened["place"], published.table["place"])
        for name in ("step", "time", "revision"):
            opened[name][at] = published.table[name]
        opened["published"][at] = published.table["count"]
        self._published.add(opened["serial"][at], published)
        whole, seats = f"V{PENDING.itemsize}", np.searchsorted(self.table["place"], opened["place"])
        self.table = np.insert(self.table.view(whole), seats, opened.view(whole)).view(PENDING)
