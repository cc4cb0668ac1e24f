"""Reduces windows of a key's values to their extremes, which stay at the steps where they occurred."""

from __future__ import annotations

import numpy as np

from trackmerge.model import columns
from trackmerge.model.records import Statistic, Table

# One value of one series. `serial` numbers the points as they were published, and `axes` is the row of an
# `AxisNote`, or -1. In a table, the rank that holds an extreme stands right after that extreme.
VALUE = np.dtype(
    [
        *((name, "<i8") for name in ("serial", "slot", "step", "axes")),
        *((name, "<f8") for name in ("time", "value")),
        *((name, "<u4") for name in ("key", "visit", "revision", "member")),
        ("statistic", "<i8"),
    ]
)
# The rank that holds an extreme means something only beside that extreme.
HOLDERS = {Statistic.MIN: Statistic.MIN_RANK, Statistic.MAX: Statistic.MAX_RANK}
_BY_WORTH = ("MAX", "MAX_RANK", "MIN", "MIN_RANK", "NONFINITE", "MEAN", "SUM", "COUNT", "MEMBER", "MERGED")
_WORTH = np.array([_BY_WORTH.index(statistic.name) for statistic in Statistic])


def series_codes(owners: Table, values: Table) -> Table:
    """One number for each owner, statistic and member."""
    codes: Table = owners.astype(np.int64) << 36 | values["statistic"] << 32 | values["member"]
    return codes


def thin(values: Table, windows: Table) -> Table:
    """Marks each series' lowest, highest and first non-finite value in each window. A key has windows of its own.

    A value that is not finite is kept apart, so that it does not displace the spike before it.
    """
    statistics = values["statistic"]
    holds = (statistics == Statistic.MIN_RANK) | (statistics == Statistic.MAX_RANK)
    own = np.flatnonzero(~holds)
    codes = series_codes(windows, values)[own]
    order = np.argsort(codes)
    own, starts = own[order], columns.firsts(codes[order])
    numbers, counts, kind = values["value"][own], np.diff(starts, append=len(own)), statistics[own[starts]]
    finite, none = np.isfinite(numbers), len(values)
    low = np.minimum.reduceat(np.where(finite, numbers, np.inf), starts)
    high = np.maximum.reduceat(np.where(finite, numbers, -np.inf), starts)
    lowest = np.minimum.reduceat(np.where(finite & (numbers == np.repeat(low, counts)), own, none), starts)
    highest = np.maximum.reduceat(np.where(finite & (numbers == np.repeat(high, counts)), own, -1), starts)
    kept = np.zeros(none + 1, bool)  # The last entry takes the marks for what a series lacks.
    kept[lowest[(kind == Statistic.MIN) | ((kind != Statistic.MAX) & (low < high))]] = True
    kept[highest[kind != Statistic.MIN]] = True
    kept[np.minimum.reduceat(np.where(finite, none, own), starts)] = True
    holders = np.flatnonzero(holds)
    kept[holders] = kept[holders - 1]
    return kept[:-1]


def in_windows(values: Table, count: int) -> Table:
    """As `thin`, with each key's points in so many windows of equal length."""
    if count == 1:
        return thin(values, values["key"])
    order = np.lexsort((values["serial"], values["key"]))
    keys = values["key"][order]
    points = columns.firsts(keys, values["serial"][order])
    key_starts = columns.firsts(keys[points])
    lengths = np.diff(key_starts, append=len(points))
    first, size = np.repeat(key_starts, lengths), np.repeat(-(-lengths // count), lengths)
    windows = np.empty(len(values), np.int64)
    windows[order] = np.repeat(
        first + (np.arange(len(points)) - first) // size, np.diff(points, append=len(keys))
    )
    return thin(values, windows)


def summaries_only(values: Table, limit: float) -> Table:
    """Marks so many cross-rank summaries, the maximum first."""
    kept = np.zeros(len(values), bool)
    kept[np.argsort(_WORTH[values["statistic"]], kind="stable")[: int(limit)]] = True
    kept[values["statistic"] == Statistic.MEMBER] = False
    return kept
