"""What a block of the rows file holds: rows and findings in its head, full-resolution points in its tail."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from itertools import islice

import msgspec
import numpy as np

from trackmerge.journal import version1
from trackmerge.journal.blocks import VERSION
from trackmerge.model.records import POINT, SHARE, Finding, Key, Page, Points, Row, Series, SeriesRow

_PAGE_VALUES = 1_000


class Head(msgspec.Struct):
    """What the sinks get from one block."""

    rows: list[SeriesRow] = []
    findings: list[Finding] = []
    dropped: int = 0  # The last value of health/dropped_values.
    rationed: list[SeriesRow] | None = None  # What a sink with a `Volume` gets instead, if that differs.

    def rows_for(self, *, rationed: bool) -> list[SeriesRow]:
        return self.rationed if rationed and self.rationed is not None else self.rows


class _StoredHead(msgspec.Struct, omit_defaults=True):
    """A head in columns. Row `i` owns the next `counts[i]` entries of `numbers` and `values`."""

    version: int = 1
    series: list[Series] = []
    steps: list[int | None] = []
    times: list[float] = []
    counts: list[int] = []
    numbers: bytes = b""  # Indices into `series`.
    values: bytes = b""
    axes: dict[int, dict[str, float]] = {}  # For the rows that have any.
    rationed_from: int | None = None  # The rows from this index on are the rationed ones.
    findings: list[Finding] = []
    dropped: int = 0
    rows: list[Row] = []  # Version 1 has these in place of the columns.


class _Counts(msgspec.Struct):
    """The part of a head that is quick to read."""

    counts: list[int] = []
    rationed_from: int | None = None


class _TailKeys(msgspec.Struct, kw_only=True):
    """The part of a tail that is quick to read."""

    keys: list[Key]
    version: int = 1

    def current_keys(self) -> list[Key]:
        return self.keys if self.version > 1 else list(map(version1.upgrade_key, self.keys))


class _Tail(_TailKeys):
    """Points in columns."""

    table: bytes
    members: bytes
    weights: bytes
    values: bytes  # The one column that is not compressed, because it would not shrink.


_read_head = msgspec.msgpack.Decoder(_StoredHead).decode
_read_tail = msgspec.msgpack.Decoder(_Tail).decode
UNREADABLE = (msgspec.DecodeError, zlib.error, ValueError, IndexError)


def encode_head(head: Head) -> bytes:
    rows = head.rows + (head.rationed or [])
    known: dict[Series, int] = {}
    numbers = [known.setdefault(series, len(known)) for row in rows for series in row.values]
    stored = _StoredHead(
        VERSION,
        series=list(known),
        steps=[row.step for row in rows],
        times=[row.time for row in rows],
        counts=[len(row.values) for row in rows],
        numbers=np.array(numbers, "<u4").tobytes(),
        values=np.array([value for row in rows for value in row.values.values()], "<f8").tobytes(),
        axes={index: row.axes for index, row in enumerate(rows) if row.axes},
        rationed_from=None if head.rationed is None else len(head.rows),
        findings=head.findings,
        dropped=head.dropped,
    )
    return zlib.compress(msgspec.msgpack.encode(stored), 1)


def decode_head(data: bytes, old_names: Callable[[], version1.Names] = lambda: version1.Names([])) -> Head:
    """`old_names` is called only for a block of version 1."""
    if not data:
        return Head()
    stored = _read_head(zlib.decompress(data))
    if stored.rows:
        return Head(list(map(old_names().upgrade, stored.rows)), stored.findings, stored.dropped)
    series = map(stored.series.__getitem__, np.frombuffer(stored.numbers, "<u4").tolist())
    values = zip(series, np.frombuffer(stored.values, "<f8").tolist(), strict=True)
    rows = [
        SeriesRow(step, time, dict(islice(values, count)))
        for step, time, count in zip(stored.steps, stored.times, stored.counts, strict=True)
    ]
    for index, axes in stored.axes.items():
        rows[index].axes = axes
    split = stored.rationed_from
    return Head(rows[:split], stored.findings, stored.dropped, None if split is None else rows[split:])


def count_values(head: bytes, *, rationed: bool) -> int:
    """How many values a sink gets from a block of this version. It is much quicker than decoding them."""
    if not head:
        return 0
    stored = msgspec.msgpack.decode(zlib.decompress(head), type=_Counts)
    split = stored.rationed_from
    return sum(stored.counts[split:] if rationed and split is not None else stored.counts[:split])


def decode_keys(tail: bytes) -> list[Key]:
    return msgspec.msgpack.decode(tail, type=_TailKeys).current_keys() if tail else []


def page(position: int, heads: Iterable[tuple[int, Head]], *, rationed: bool = False) -> Page:
    """Takes heads, each with the position after it, until it has about a thousand values."""
    taken, values = Page([], [], position), 0
    for end, head in heads:
        taken.rows += head.rows_for(rationed=rationed)
        taken.findings += head.findings
        taken.end = end
        values += sum(len(row.values) for row in head.rows)
        if values >= _PAGE_VALUES:
            break
    return taken


def encode_points(points: Points, *, detail: bool) -> bytes:
    if not len(points.table):
        return b""
    shares = points.shares if detail else points.shares[:0]
    columns = (points.table, np.diff(shares["member"], prepend=np.uint32(0)), shares["weight"])
    table, members, weights = (zlib.compress(column.tobytes(), 1) for column in columns)
    tail = _Tail(table, members, weights, shares["value"].tobytes(), keys=points.keys, version=VERSION)
    return msgspec.msgpack.encode(tail)


def decode_points(data: bytes) -> Points:
    if not data:
        return Points.empty()
    tail = _read_tail(data)
    values = np.frombuffer(tail.values, "<f8")
    shares = np.empty(len(values), SHARE)
    shares["member"] = np.cumsum(np.frombuffer(zlib.decompress(tail.members), "<u4"), dtype=np.uint32)
    shares["value"], shares["weight"] = values, np.frombuffer(zlib.decompress(tail.weights), "<f8")
    table = np.frombuffer(zlib.decompress(tail.table), POINT)
    if len(shares) not in (0, table["count"].sum()) or (table["key"] >= len(tail.keys)).any():
        raise ValueError("the points do not match their keys or shares")
    return Points(tail.current_keys(), table, shares, np.zeros(len(shares), np.uint8))
