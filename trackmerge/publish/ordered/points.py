"""Single points, in the form in which they wait for their row."""

from __future__ import annotations

import msgspec
import numpy as np

from trackmerge.model.records import POINT, SHARE, Key, Points, find_extremes


class Point(msgspec.Struct, array_like=True, gc=False):
    """`record` is one POINT, and `shares` are its SHARE records. The other fields repeat what is often read."""

    key: Key
    slot: int
    visit: int
    revision: int
    step: int
    time: float
    value: float
    record: bytes
    shares: bytes
    weight: float | None = None  # If it is the mean of several steps, their weight together.

    @property
    def has_rank_zero(self) -> bool:
        return self.shares[:4] == bytes(4)


def split(points: Points) -> list[Point]:
    table, size = points.table, POINT.itemsize
    records, shares = table.tobytes(), points.shares.tobytes()
    bounds = [bound * SHARE.itemsize for bound in points.bounds()]
    fields = table[["key", "slot", "visit", "revision", "step", "time", "value"]].tolist()
    return [
        Point(
            points.keys[key],
            slot,
            visit,
            revision,
            step,
            time,
            value,
            records[index * size : (index + 1) * size],
            shares[bounds[index] : bounds[index + 1]],
        )
        for index, (key, slot, visit, revision, step, time, value) in enumerate(fields)
    ]


def join(points: list[Point]) -> Points:
    """If the journal has kept only the merged value of one of them, none has shares."""
    numbers: dict[Key, int] = {}
    table = np.frombuffer(bytearray(b"".join(point.record for point in points)), POINT)
    table["key"] = [numbers.setdefault(point.key, len(numbers)) for point in points]
    shares = [point.shares for point in points]
    joined = np.frombuffer(b"".join(shares) if all(shares) else b"", SHARE)
    return Points(list(numbers), table, joined, np.zeros(len(joined), np.uint8))


def mean_of(points: list[Point], weights: list[float]) -> Point:
    """One point for several steps of a key, at the last of them. Each member gets the mean of its own values."""
    if len(points) == 1:
        return points[0]
    whole = join(points)
    table, shares = whole.table[-1:].copy(), np.empty(0, SHARE)
    with np.errstate(invalid="ignore"):
        table["value"] = value = float(np.average(whole.table["value"], weights=weights))
        if len(whole.shares):
            members, owners = np.unique(whole.shares["member"], return_inverse=True)
            each = np.repeat(weights, whole.counts)
            shares = np.ones(len(members), SHARE)
            shares["member"], table["count"] = members, len(members)
            shares["value"] = np.bincount(owners, whole.shares["value"] * each) / np.bincount(owners, each)
            find_extremes(table, shares)
    return msgspec.structs.replace(
        points[-1], value=value, record=table.tobytes(), shares=shares.tobytes(), weight=sum(weights)
    )
