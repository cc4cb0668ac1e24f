"""The bytes of format 3: of a record, and of the state that is saved beside the records.

A record is one block. Its head is a `_Head` in MessagePack, and its tail is empty or a `_Tail`. Each point owns the
next `count` shares. A point is identified by its key, `visit` and `slot`, and a higher `revision` replaces a lower.
For a sample, `slot` is its Unix millisecond. A folded segment that is kept for a tracker has no shares.

`folded` and `overview` are one block each, with an `Overview` as its head and a list of `Era` as its tail. In a file of
frames the tails are empty, the first head is a `Checkpoint`, and each further one is a `Frame`.
"""

from __future__ import annotations

import io
import zlib
from collections.abc import Container
from typing import Any, TypeVar

import msgspec
import numpy as np

from trackmerge.model import columns
from trackmerge.model.code import Code
from trackmerge.model.findings import Finding
from trackmerge.model.records import POINT, SHARE, Key, Points, Record, Seat, Table, find_extremes
from trackmerge.model.run_calls import Horizon, RunCall

T = TypeVar("T")

UNREADABLE = (msgspec.DecodeError, zlib.error, ValueError, IndexError, EOFError)
# A point's other columns follow from its shares.
_STORED_COLUMNS = ("key", "visit", "revision", "count", "slot", "step", "time")


class _Head(msgspec.Struct, omit_defaults=True):
    """All of a record but its points. A new kind of fact is a new field here, which older readers skip."""

    time: float = 0.0
    step: int | None = None
    points_before: int = 0
    dropped: int = 0
    ranks_ended: bool = False
    findings: list[Finding] = []
    names: list[str] = []
    horizon: Horizon | None = None
    seats: dict[int, Seat] = {}
    code: list[Code] = []
    calls: bytes = b""  # Compressed, since each repeats the names of the last.


class _Layout(msgspec.Struct, omit_defaults=True):
    """What says whose the values are. It repeats itself, and so is compressed."""

    keys: list[Key]
    columns: list[bytes]  # `_STORED_COLUMNS`, with the types that they have in `POINT`.
    # Differences as uint32. A member is a rank or a node, plus (GPU index + 1) * 2**24 if the rank drives several.
    members: bytes = b""
    weights: bytes = b""  # float64, for each share or for all. 0 marks a second reading of a shared card.
    changes: bytes = b""  # In a correction, a byte for each share: 0 added, 1 a new value, 2 the same value.


class _Tail(msgspec.Struct, array_like=True):
    """A record's points. Measured values would hardly shrink, so they are not compressed."""

    layout: bytes
    merged: bytes  # float64, for each point.
    shares: bytes  # float64, for each share.


_read_head = msgspec.msgpack.Decoder(_Head).decode
_read_layout = msgspec.msgpack.Decoder(_Layout).decode
_read_tail = msgspec.msgpack.Decoder(_Tail).decode


def encode(record: Record) -> tuple[bytes, bytes]:
    """The head and the tail of the record's block."""
    fields = {name: getattr(record, name) for name in _Head.__struct_fields__}
    fields["calls"] = pack(record.calls) if record.calls else b""
    head = msgspec.msgpack.encode(_Head(**fields))
    table, shares = record.points.table, record.points.shares
    if not len(table):
        return head, b""
    weights = shares["weight"]
    layout = _Layout(
        record.points.keys,
        [table[name].tobytes() for name in _STORED_COLUMNS],
        np.diff(shares["member"], prepend=np.uint32(0)).tobytes(),
        (weights[:1] if (weights == weights[:1]).all() else weights).tobytes(),
        record.points.changes.tobytes() if record.points.changes.any() else b"",
    )
    compressed = zlib.compress(msgspec.msgpack.encode(layout), 1)
    return head, msgspec.msgpack.encode(
        _Tail(compressed, table["value"].tobytes(), shares["value"].tobytes())
    )


def decode(head: bytes, tail: bytes, only: Container[Key] | None = None) -> Record:
    """With an empty tail, the record has no points. With `only`, it has those of these keys."""
    fields = msgspec.structs.asdict(_read_head(head))
    fields["calls"] = unpack(fields["calls"], list[RunCall]) if fields["calls"] else []
    return Record(**fields, points=_points(tail, only) if tail else Points.empty())


def times_in(tail: bytes) -> Table:
    """Those of a record's points. It is much quicker than `decode`."""
    layout = _read_layout(zlib.decompress(_read_tail(tail).layout))
    return np.frombuffer(layout.columns[_STORED_COLUMNS.index("time")], POINT["time"])


def _points(tail: bytes, only: Container[Key] | None) -> Points:
    stored = _read_tail(tail)
    layout = _read_layout(zlib.decompress(stored.layout))
    table, values = np.zeros(len(stored.merged) // 8, POINT), np.frombuffer(stored.shares, "<f8")
    for name, column in zip(_STORED_COLUMNS, layout.columns, strict=True):
        table[name] = np.frombuffer(column, POINT[name])
    table["value"] = np.frombuffer(stored.merged, "<f8")
    owned: Table | slice = slice(None)
    if only is not None:
        wanted = np.array([key in only for key in layout.keys])[table["key"]]
        if not wanted.any():
            return Points.empty()
        counts = table["count"].astype(np.int64) * bool(len(values))
        table, owned = table[wanted], columns.ranges(columns.starts_of(counts)[wanted], counts[wanted])
    shares, weights = np.empty(len(values[owned]), SHARE), np.frombuffer(layout.weights, "<f8")
    shares["member"] = np.cumsum(np.frombuffer(layout.members, "<u4"), dtype=np.uint32)[owned]
    shares["value"], shares["weight"] = values[owned], weights[owned] if len(weights) > 1 else weights
    if len(shares):
        find_extremes(table, shares)
    else:
        table["min"] = table["max"] = np.nan
    changes = np.frombuffer(layout.changes or bytes(len(values)), np.uint8)[owned]
    return Points(layout.keys, table, shares, changes)


def pack(state: object) -> bytes:
    """For structs, which may hold numpy arrays."""
    return zlib.compress(msgspec.msgpack.encode(state, enc_hook=_pack_array), 1)


def unpack(data: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(zlib.decompress(data), type=kind, dec_hook=_unpack_array)


def _pack_array(array: Table) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _unpack_array(kind: type, data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
