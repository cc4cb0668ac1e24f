"""Reads journals of formats 1 and 2. No hub writes them any more.

Their one file, `rows`, has blocks whose positions are their offsets. A block's tail holds points, and its head the
findings and the rows that were made of those points for the sinks. `trackmerge sync` sends these rows as they are, so
that a tracker which has some of them already can tell a repeat.
"""

from __future__ import annotations

import contextlib
import functools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from trackmerge.journal import blocks
from trackmerge.journal.blocks import Block, Damage
from trackmerge.journal.codec import UNREADABLE
from trackmerge.model import keys
from trackmerge.model.findings import Finding
from trackmerge.model.records import (
    PART_SHIFT,
    POINT,
    SHARE,
    Key,
    Points,
    Record,
    Row,
    Scope,
    Series,
    SeriesRow,
    Statistic,
)

ROWS = "rows"
_PHASE = re.compile(r"time/(.+)_ms", re.S)
_MEMBER = re.compile(r"(?:rank|node)_(\d+)(?:_gpu_(\d+))?")
_ENDINGS = {statistic.name.lower(): statistic for statistic in Statistic if statistic > Statistic.MEMBER}
_HEALTH = [Key(name, Scope.HEALTH) for name in (*keys.HEALTH.values(), keys.DROPPED_VALUES)]


class _Head(msgspec.Struct):
    """Row `i` owns the next `counts[i]` entries of `numbers` and `values`."""

    series: list[Series] = []
    steps: list[int | None] = []
    times: list[float] = []
    counts: list[int] = []
    numbers: bytes = b""  # Indices into `series`.
    values: bytes = b""
    axes: dict[int, dict[str, float]] = {}  # For the rows that have any.
    # The rows from this index on replace the others for a sink with a `Volume`.
    rationed_from: int | None = None
    findings: list[Finding] = []
    dropped: int = 0
    rows: list[Row] = []  # Format 1 has these in place of the columns.


class _Tail(msgspec.Struct):
    """Points in columns. All but `values` are compressed."""

    keys: list[Key]
    table: bytes
    members: bytes
    weights: bytes
    values: bytes
    version: int = 1


class SyncSource(msgspec.Struct):
    """The first block of `sync-rows`, where `trackmerge sync` saved what it had merged from a hub's frames."""

    sizes: dict[str, int]  # Of the hub's files. If the hub has written since, the saved rows no longer apply.
    start: int  # Their positions continue from here.
    missing: int = 0
    steps: list[int | None] = []  # Each rank's last.


class RowsFile:
    """The `rows` of one attempt."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ROWS

    def records(
        self, position: int, on_damage: Callable[[Path, int], None], *, rows: bool
    ) -> Iterator[Record]:
        """Stops at the first damage. Only with `rows` do the records have what was sent."""
        offset = position
        try:
            for block in blocks.scan(self.path, self._start_of_block(position)):
                offset = block.start
                yield self._record(block, block.end, rows)
        except (Damage, *UNREADABLE) as error:
            on_damage(self.path, error.offset if isinstance(error, Damage) else offset)

    def synced_remainder(self, sizes: dict[str, int]) -> tuple[SyncSource, list[Record], int] | None:
        """The content of `sync-rows` and its checksum, if it is whole and was made from files of these sizes."""
        stored = blocks.scan(self.path.with_name("sync-rows"))
        try:
            source = msgspec.msgpack.decode(next(stored).head(), type=SyncSource)
            records, checksum, end = [], 1, source.start
            for block in stored:
                end += block.end - block.start
                records.append(self._record(block, end, rows=True))
                checksum = zlib.crc32(block.head(), checksum)
        except (StopIteration, Damage, *UNREADABLE):
            return None
        return (source, records, checksum) if source.sizes == sizes else None

    def _start_of_block(self, position: int) -> int:
        """A cursor may point into a hole, which stands for rows that a failing disk never got."""
        with contextlib.suppress(Damage):
            next(blocks.scan(self.path, position), None)
            return position
        return next((block.start for block in blocks.scan(self.path) if block.end > position), position)

    def _record(self, block: Block, end: int, rows: bool) -> Record:
        record = Record(end=end, size=block.end - block.start, sent=([], []))
        if not block.head_size:  # A hole.
            return record
        head = msgspec.msgpack.decode(zlib.decompress(block.head()), type=_Head)
        record.points, record.findings, record.dropped = _points(block.tail()), head.findings, head.dropped
        record.names = [
            k.name for k in record.points.keys if k.scope == Scope.USER and keys.could_be_ours(k.name)
        ]
        if rows:
            found = list(map(self._names.upgrade, head.rows)) if head.rows else _rows(head)
            split = head.rationed_from
            record.sent = found[:split], found[split:]
        return record

    @functools.cached_property
    def _names(self) -> Names:
        known: set[Key] = set()
        with contextlib.suppress(Damage, *UNREADABLE):  # `records` reports it on getting there.
            for block in blocks.scan(self.path):
                known.update(_points(block.tail()).keys)
        return Names(known)


def _rows(head: _Head) -> list[SeriesRow]:
    series = map(head.series.__getitem__, np.frombuffer(head.numbers, "<u4").tolist())
    values = zip(series, np.frombuffer(head.values, "<f8").tolist(), strict=True)
    return [
        SeriesRow(step, time, dict(islice(values, count)), head.axes.get(index, {}))
        for index, (step, time, count) in enumerate(zip(head.steps, head.times, head.counts, strict=True))
    ]


def _points(data: bytes) -> Points:
    """Near its size limit, a journal of these formats stored points without their shares."""
    if not data:
        return Points.empty()
    tail = msgspec.msgpack.decode(data, type=_Tail)
    values = np.frombuffer(tail.values, "<f8")
    shares = np.empty(len(values), SHARE)
    shares["member"] = np.cumsum(np.frombuffer(zlib.decompress(tail.members), "<u4"), dtype=np.uint32)
    shares["value"], shares["weight"] = values, np.frombuffer(zlib.decompress(tail.weights), "<f8")
    table = np.frombuffer(zlib.decompress(tail.table), POINT)
    listed = tail.keys if tail.version > 1 else list(map(upgrade_key, tail.keys))
    return Points(listed, table, shares, np.zeros(len(shares), np.uint8))


def upgrade_key(key: Key) -> Key:
    """A key of format 1 has no subject."""
    if key.sampled:
        return key._replace(subject=key.name.partition("/")[0])
    phase = _PHASE.fullmatch(key.name) if key.scope == Scope.DERIVED else None
    return key._replace(subject=phase[1]) if phase else key


class Names:
    """Finds the series behind each name in a row of format 1, among the keys of the whole file."""

    def __init__(self, known: Iterable[Key]) -> None:
        # Of two keys with one name, the user's has it.
        ordered = sorted({*known, *_HEALTH}, key=lambda key: key.scope == Scope.USER)
        self._keys = {(key.name, key.sampled): key.without_op() for key in ordered}
        self._ours = {
            key.name: key.without_op() for key in ordered if key.scope in (Scope.DERIVED, Scope.HEALTH)
        }
        self._found: dict[tuple[str, bool], Series] = {}

    def upgrade(self, row: Row) -> SeriesRow:
        sampled = row.step is None
        return SeriesRow(
            row.step, row.time, {self._series(name, sampled): v for name, v in row.values.items()}
        )

    def _series(self, name: str, sampled: bool) -> Series:
        if (name, sampled) not in self._found:
            exact = (series for series in self._readings(name, sampled) if keys.name_of(series) == name)
            unknown = Series(Key(name, Scope.RANK_SAMPLE if sampled else Scope.USER))
            self._found[name, sampled] = next(exact, unknown)
        return self._found[name, sampled]

    def _readings(self, name: str, sampled: bool) -> Iterator[Series]:
        for key, key_aside in self._keys_named(name, sampled):
            yield Series(key, key_aside=key_aside)
        for rest, aside in _without_asides(name):
            prefix, _, ending = rest.rpartition("/")
            member = _MEMBER.fullmatch(ending)
            if not member and ending not in _ENDINGS:
                return
            number = int(member[1]) | (int(member[2]) + 1 if member[2] else 0) << PART_SHIFT if member else 0
            for key, key_aside in self._keys_named(
                prefix if sampled else prefix.removeprefix("ranks/"), sampled
            ):
                yield Series(key, _ENDINGS.get(ending, Statistic.MEMBER), number, key_aside, aside)

    def _keys_named(self, name: str, sampled: bool) -> Iterator[tuple[Key, int]]:
        for rest, aside in _without_asides(name):
            if key := self._ours.get(rest) if aside else self._keys.get((rest, sampled)):
                yield key, aside


def _without_asides(name: str) -> Iterator[tuple[str, int]]:
    count = 0
    yield name, count
    while name.startswith(keys.ASIDE):
        name, count = name.removeprefix(keys.ASIDE), count + 1
        yield name, count
