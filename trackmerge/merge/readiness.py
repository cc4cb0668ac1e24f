"""Decides which pending points no rank is expected to add to."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from trackmerge.merge import places
from trackmerge.merge.grouping import Sent, group
from trackmerge.merge.pending import PENDING, Pending
from trackmerge.model import columns
from trackmerge.model.records import SHARE, Op, Table

JOIN_WAIT = 10.0
SHORT_WAIT = 1.0  # For samples and corrections, which need only every rank's next frame.
MAX_PENDING_BYTES = 192 * 2**20


class OpenCells:
    """The cells that the ranks may still add to."""

    def __init__(self, cells: list[Sent]) -> None:
        self._cells = cells

    @functools.cached_property
    def _survey(self) -> tuple[Table, Table, Table, Table]:
        """All places, and for each key its number, its rearmost place and how many ranks have it open."""
        grouped = group(self._cells)
        keys = places.split(grouped.places)[0]
        rearmost = columns.firsts(keys)
        holders = np.diff(grouped.starts[rearmost], append=len(grouped.order))
        return grouped.places, keys[rearmost], grouped.places[rearmost], holders

    def examine(self, wanted: Table, keys: Table, ranks: int) -> tuple[Table, Table]:
        """Whether each point is open on some rank, and whether its key is open further on on so many."""
        still_open, passed = np.zeros((2, len(wanted)), bool)
        if self._cells:
            everywhere, open_keys, rearmost, holders = self._survey
            still_open[columns.find(wanted, everywhere)[0]] = True
            at, points = columns.find(open_keys, keys)
            passed[points] = (holders[at] >= ranks) & (rearmost[at] > wanted[points])
        return still_open, passed


class Situation(NamedTuple):
    """What is known of the ranks."""

    expected: list[int]
    everyone: bool  # Is expected.
    caught_up: float  # All that they had logged at this time has been collected.
    open: OpenCells
    backlog: bool  # Sent wait to be collected, among which may be one for a point that its rank has passed.
    replaying: bool


def ready(pending: Pending, traits: Table, ranks: Situation) -> Table:
    """The places to publish, in the order in which they came."""
    table = pending.table
    keys, _, slots = places.split(table["place"])
    own, waited, published = traits.take(keys), ranks.caught_up - table["arrived"], table["published"] > 0
    still_open, passed = ranks.open.examine(table["place"], keys, len(ranks.expected))
    due = (passed & (not ranks.backlog)) | (waited >= np.where(published, SHORT_WAIT, JOIN_WAIT))
    usual = ~(own["sampled"] | own["alone"])
    due |= _whole(pending, usual & ~due & ~still_open, ranks)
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


def _whole(pending: Pending, among: Table, ranks: Situation) -> Table:
    """Which of these points have a share from every expected rank."""
    table = pending.table
    whole: Table = among & (table["count"] + table["published"] >= len(ranks.expected))
    if not ranks.everyone and len(at := np.flatnonzero(whole)):
        owners, members = pending.members(table.take(at))
        pairs = np.unique((owners << 32 | members)[np.isin(members, ranks.expected)])
        whole[at] = np.bincount(pairs >> 32, minlength=len(at)) == len(ranks.expected)
    return whole


def _overflow(table: Table) -> Table:
    """The oldest points, as far as there is no room for them."""
    sizes = table["count"].astype(np.int64) * SHARE.itemsize + PENDING.itemsize
    overflow = np.zeros(len(table), bool)
    if (excess := sizes.sum() - MAX_PENDING_BYTES) > 0:
        order = np.argsort(table["serial"])
        overflow[order] = columns.starts_of(sizes[order]) < excess
    return overflow
