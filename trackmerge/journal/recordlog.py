"""The files that hold an attempt's records, and the hub's end of them.

Every record has a position, and positions only grow. The records are kept in segments, so that the oldest can be
removed. A segment is named after the position of its first record, and the others follow one by one.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import re
import threading
from collections.abc import Callable, Container, Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trackmerge.journal import blocks, codec, files
from trackmerge.journal.blocks import Appender, Damage
from trackmerge.model.notices import Once
from trackmerge.model.records import Change, Key, Record

_MEMORY_BYTES = 64 * 2**20
_BLOCK_OVERHEAD = 300
_LARGEST_SEGMENT, _SMALLEST_SEGMENT = 8 * 2**20, 2**10


class Segment(NamedTuple):
    """No record in the file has a position before `start`, or from `stop` on."""

    path: Path
    start: int
    stop: float


def segment_size(limit: int) -> int:
    """The size at which a file of the journal is closed, so that the limit can be kept by removing whole files."""
    return max(min(limit // 16, _LARGEST_SEGMENT), _SMALLEST_SEGMENT)


def segments(folder: Path) -> list[Segment]:
    names = [name for name in files.names(folder) if re.fullmatch(r"records-[0-9]{20}", name)]
    starts = [int(name.partition("-")[2]) for name in names]
    stops = [*starts[1:], math.inf]
    return [
        Segment(folder / name, start, stop) for name, start, stop in zip(names, starts, stops, strict=False)
    ]


def read(
    segment: Segment,
    position: int,
    on_damage: Callable[[Path, int], None],
    *,
    points: bool = True,
    only: Container[Key] | None = None,
) -> Iterator[Record]:
    """Yields the segment's records from `position` on. A damaged header costs the rest, and other damage one record."""
    try:
        for end, block in enumerate(blocks.scan(segment.path), segment.start + 1):
            if end <= position:
                continue
            try:
                record = codec.decode(block.head(), block.tail() if points else b"", only)
            except (Damage, *codec.UNREADABLE):
                on_damage(segment.path, block.start)
                continue
            record.end, record.size = end, block.end - block.start
            yield record
    except Damage as damage:
        on_damage(segment.path, damage.offset)


def time_span(path: Path) -> tuple[float, float]:
    """The earliest and the latest time of a segment's points, as far as it can be read."""
    first, last = math.inf, -math.inf
    with contextlib.suppress(Damage):
        for block in blocks.scan(path):
            with contextlib.suppress(Damage, *codec.UNREADABLE):
                times = codec.times_in(block.tail())
                first, last = min(first, times.min()), max(last, times.max())
    return first, last


class Torn(NamedTuple):
    """A segment whose hub died in the middle of a write. The first `keep` of its `size` bytes are whole blocks."""

    path: Path
    keep: int
    size: int


def torn_end(folder: Path) -> Torn | None:
    for segment in segments(folder)[-1:]:
        try:
            for _ in blocks.scan(segment.path):
                pass
        except Damage as damage:
            return Torn(segment.path, damage.offset, files.size(segment.path))
    return None


class _Held(NamedTuple):
    """An encoded record in memory, and what the journal lacks if it is never written."""

    position: int
    head: bytes
    tail: bytes
    points_after: int
    detail: int  # Values that exist only as its shares.
    logged: int  # The ranks' values that no earlier record has.

    @property
    def cost(self) -> int:
        return len(self.head) + len(self.tail) + _BLOCK_OVERHEAD


class RecordLog:
    """One thread appends and writes, and others read behind it.

    A record stays in a bounded queue in memory until it is written and every reader has passed it. So readers go on
    while the disk fails, and a reader that lags loses nothing when a small journal is folded.

    `dropped` counts the values that the files will never have in any form, and `missing` the ranks' values of whose
    points they will have nothing.
    """

    def __init__(
        self, folder: Path, limit: int, end: int, points: int, first: int, torn: Torn | None
    ) -> None:
        """The files reach up to `end`, with so many curve `points`. The next record gets the position `first`."""
        self.end = self.stored = end
        self.points = self.points_stored = points
        self.appended_bytes = self.dropped = self.missing = 0
        self.read_up_to = 0  # The position of the slowest reader, which the hub keeps up to date.
        self.serves_unwritten = False  # Sinks get records that a hub which takes over would publish again.
        self.on_disk = True  # New records are still meant for the files.
        self._folder, self._segment_size = folder, segment_size(limit)
        self._next, self._torn = max(first, end), torn
        self._file: Appender | None = None
        self._file_end = -1  # The position that the next block of that file would have.
        self._memory: list[_Held] = []
        self._memory_bytes = 0
        self._forgotten = end, points  # The position and the count at which the queue begins.
        self._lock = threading.Lock()
        self._once = Once()

    def append(self, record: Record) -> None:
        points, record.points_before = record.points, self.points
        counts = points.counts
        detail, logged = int(counts[counts > 1].sum()), int(np.count_nonzero(points.changes == Change.ADDED))
        if not self.on_disk:
            self.dropped, self.missing, detail, logged = self.dropped + detail, self.missing + logged, 0, 0
        held = _Held(self._next, *codec.encode(record), self.points + points.curve_points, detail, logged)
        with self._lock:
            self._memory.append(held)
            self._memory_bytes += held.cost
            self.appended_bytes += len(held.head) + len(held.tail) + blocks.HEADER_SIZE
            self.points, self.end, self._next = held.points_after, held.position + 1, held.position + 1
            self._trim_memory()

    def flush(self) -> None:
        """Writes what waits. After an `OSError` it can be called again."""
        if self._torn:
            with contextlib.closing(Appender(*self._torn)) as file:
                file.open()
            self._torn = None
        for held in self._memory[self._index(self.stored) :] if self.on_disk else ():
            self._file_for(held.position).append(blocks.encode(held.head, held.tail))
            self._file_end = self.stored = held.position + 1
            self.points_stored = held.points_after

    def records(self, position: int, *, stored_only: bool = False) -> Iterator[Record]:
        """Yields from `position` on, until it has caught up. Raises `OSError` if a file cannot be read just now."""
        while position < (self.end if self.serves_unwritten and not stored_only else self.stored):
            with self._lock:
                boundary, points = self._forgotten
                held = self._memory[self._index(position)] if position >= boundary else None
            if held is None:
                yield from self._from_files(position, boundary, points)
                position = boundary
                continue
            record = codec.decode(held.head, held.tail)
            record.end, record.size = held.position + 1, len(held.head) + len(held.tail)
            yield record
            position = record.end

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def leave_disk(self) -> None:
        """Nothing more is written, not even what waits."""
        self.on_disk, self.serves_unwritten = False, True

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _file_for(self, position: int) -> Appender:
        if self._file is None or position != self._file_end or self._file.size >= self._segment_size:
            self.sync()
            self.close()
            self._file, self._file_end = Appender(self._folder / f"records-{position:020d}"), position
        return self._file

    def _from_files(self, position: int, stop: int, points: int) -> Iterator[Record]:
        """It always gets to `stop`. An empty record stands for any that the files no longer have."""
        for segment in segments(self._folder):
            for record in (
                read(segment, position, self._report_damage) if position < min(segment.stop, stop) else ()
            ):
                if record.end > stop:
                    break
                yield record
                if (position := record.end) == stop:
                    return
        yield Record(end=stop, points_before=points)

    def _report_damage(self, path: Path, offset: int) -> None:
        if not self._torn:
            self._once.warn("%s is damaged at byte %d. The values there cannot be sent.", path, offset)

    def _index(self, position: int) -> int:
        return bisect.bisect_left(self._memory, position, key=attrgetter("position"))

    def _trim_memory(self) -> None:
        """Forgets the records that nobody needs any more, and past the limit the oldest. The newest stays."""
        count, needed = 0, min(self.read_up_to, self.stored)
        for held in self._memory:
            if held is self._memory[-1] or (held.position >= needed and self._memory_bytes <= _MEMORY_BYTES):
                break
            if held.position >= self.stored:
                self.dropped, self.missing = self.dropped + held.detail, self.missing + held.logged
            count, self._memory_bytes = count + 1, self._memory_bytes - held.cost
            self._forgotten = held.position + 1, held.points_after
        del self._memory[:count]
