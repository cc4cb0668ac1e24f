"""The arithmetic of merging, for many points at once, in float64."""

from __future__ import annotations

import numpy as np

from trackmerge.records import SHARE, Op, Table


def latest_shares(chunks: list[bytes]) -> tuple[Table, Table]:
    """Takes each point's shares in order of arrival, and keeps the last one from each member.

    Returns the shares, ordered by point and then member, and their number for each point.
    """
    shares = np.frombuffer(b"".join(chunks), SHARE)
    sizes = np.fromiter(map(len, chunks), np.int64, len(chunks)) // SHARE.itemsize
    point = np.repeat(np.arange(len(chunks), dtype=np.int64), sizes)
    identity = point << 32 | shares["member"]
    order = np.argsort(identity, kind="stable")
    identity = identity[order]
    kept = order[np.append(identity[1:] != identity[:-1], True)]
    return shares.take(kept), np.bincount(point[kept], minlength=len(chunks))


def summarise(table: Table, shares: Table, ops: Table) -> None:
    """Fills in the merged value and the extremes of each point, given its `count` shares."""
    counts = table["count"].astype(np.int64)
    starts = np.cumsum(counts) - counts
    values, weights = np.ascontiguousarray(shares["value"]), np.ascontiguousarray(shares["weight"])
    with np.errstate(all="ignore"):
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        mean = np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
        merged = np.select(
            [ops == Op.SUM, ops == Op.MIN, ops == Op.MAX, low == high],
            [np.add.reduceat(values, starts), low, high, low],
            mean,
        )
        odd = ~np.isfinite(values)
        if odd.any():
            # min(1, inf) is 1, which would hide the infinity.
            table["nonfinite"] = np.add.reduceat(odd, starts, dtype=np.int64)
            merged = np.where(table["nonfinite"], np.add.reduceat(np.where(odd, values, 0), starts), merged)
    table["value"], table["min"], table["max"] = merged, low, high
    for column, extreme in (("min_member", low), ("max_member", high)):
        holders = np.flatnonzero((values == np.repeat(extreme, counts)) | np.isnan(values))
        table[column] = shares["member"][holders[np.searchsorted(holders, starts)]]
