"""What a block of the rows file holds: rows and findings in its head, full-resolution points in its tail."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import msgspec
import numpy as np

from trackmerge.records import POINT, SHARE, Finding, Key, Page, Points, Row

_PAGE_VALUES = 1_000


class Head(msgspec.Struct, omit_defaults=True):
    rows: list[Row] = []
    findings: list[Finding] = []
    dropped: int = 0  # Values that the hub itself had dropped by then.


class _Tail(msgspec.Struct):
    keys: list[Key]
    table: bytes
    members: bytes
    weights: bytes
    values: bytes  # The one column that is not compressed, because it would not shrink.


_read_head = msgspec.msgpack.Decoder(Head).decode
_read_tail = msgspec.msgpack.Decoder(_Tail).decode
UNREADABLE = (msgspec.DecodeError, zlib.error, ValueError)


def encode_head(head: Head) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(head), 1)


def decode_head(data: bytes) -> Head:
    return _read_head(zlib.decompress(data))


def page(position: int, heads: Iterable[tuple[int, Head]]) -> Page:
    """Takes heads, each with the position after it, until it has about a thousand values."""
    taken, values = Page([], [], position), 0
    for end, head in heads:
        taken.rows += head.rows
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
    return msgspec.msgpack.encode(_Tail(points.keys, table, members, weights, shares["value"].tobytes()))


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
    return Points(tail.keys, table, shares)
