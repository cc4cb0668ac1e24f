"""The arithmetic of merging, for many points at once, in float64."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trackmerge.merge.pending import Owned
from trackmerge.model import columns
from trackmerge.model.records import Change, Op, Table, find_extremes


class Latest(NamedTuple):
    """Each member's last share, ordered by point and then member. The other columns have an entry for each."""

    shares: Table
    owners: Table
    changed: Table  # Whether its value or weight differs from what was published.
    changes: Table  # A `Change`.


def latest_shares(published: Owned, fresh: Owned) -> Latest:
    shares = columns.concatenate([published.shares, fresh.shares]) if len(published.shares) else fresh.shares
    identity = np.concatenate([published.owners, fresh.owners]) << 32 | shares["member"]
    order = np.argsort(identity, kind="stable")
    identity = identity[order]
    starts = columns.firsts(identity)
    latest = shares.take(order[np.append(starts[1:], len(order)) - 1])
    changed, changes = np.ones(len(latest), bool), np.full(len(latest), Change.ADDED, np.uint8)
    if len(again := np.flatnonzero(order[starts] < len(published.shares))):
        old, new = shares.take(order[starts[again]]), latest.take(again)
        changed[again] = old.view(f"V{old.itemsize}") != new.view(f"V{new.itemsize}")
        same = (old["value"] == new["value"]) | (np.isnan(old["value"]) & np.isnan(new["value"]))
        changes[again] = np.where(same, Change.SAME_VALUE, Change.NEW_VALUE)
    return Latest(latest, identity[starts] >> 32, changed, changes)


def summarise(table: Table, shares: Table, ops: Table) -> None:
    """Fills in the merged value and the extremes of each point, given its `count` shares.

    A share of weight 0 repeats another member's reading of the same card. It counts in neither a sum nor a mean.
    """
    starts = columns.starts_of(table["count"].astype(np.int64))
    values, weights = np.ascontiguousarray(shares["value"]), np.ascontiguousarray(shares["weight"])
    find_extremes(table, shares)
    low, high = table["min"], table["max"]
    with np.errstate(all="ignore"):
        mean = np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
        total = np.add.reduceat(values if weights.all() else np.where(weights, values, 0.0), starts)
        merged = np.select(
            [ops == Op.SUM, ops == Op.MIN, ops == Op.MAX, low == high],
            [total, low, high, low],
            mean,
        )
        if table["nonfinite"].any():
            # min(1, inf) is 1, which would hide the infinity.
            odd = np.add.reduceat(np.where(np.isfinite(values), 0, values), starts)
            merged = np.where(table["nonfinite"], odd, merged)
    table["value"] = merged
