"""What is known of an attempt as a whole: its findings, keys, totals and windows, in bounded memory.

Two files hold an overview. `folded` has that of the records which the size limit has removed, and is all that is
left of them. `overview` is a cache that reaches nearly to the newest record, so that a reader need not go through
the others. Both are one block, whose tail has the windows, so that a reader can skip those.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from trackmerge.journal import blocks, codec, files
from trackmerge.journal.attempt import Attempt
from trackmerge.journal.blocks import Damage
from trackmerge.journal.revisions import Revisions
from trackmerge.journal.totals import Totals
from trackmerge.journal.windows import Windows
from trackmerge.model import columns
from trackmerge.model.config import Config
from trackmerge.model.findings import Finding, latest
from trackmerge.model.notices import FailOpen
from trackmerge.model.records import MAX_KEYS_PER_JOB, Key, Points, Record, Scope

FOLDED, CACHE = "folded", "overview"
# What is summed cannot be taken back, so the newest records wait for any correction. Sizes are in values.
_HELD_VALUES = 500_000
_BATCH_VALUES = 200_000
_RECORD_OVERHEAD, _POINT_OVERHEAD = 100, 4
_MOST_GPUS_PER_RANK = 8


class Overview(msgspec.Struct):
    """All but the windows, for the records before `position`."""

    position: int = 0
    step: int | None = None  # The highest that any rank had reached by then.
    findings: list[Finding] = []
    names: set[str] = set()  # The user's keys that a series of ours could be named.
    members: dict[Key, tuple[int, ...]] = {}  # Who has logged each key. In a large job, only the first few.
    totals: Totals = msgspec.field(default_factory=Totals)
    revisions: Revisions = msgspec.field(default_factory=Revisions)


class Era(msgspec.Struct, array_like=True):
    """The packed `Windows` of a stretch of records that had `size` bytes, and their bounds."""

    size: int
    widest: int
    max_keys: int
    windows: bytes

    @classmethod
    def of(cls, size: int, windows: Windows) -> Era:
        return cls(size, windows.widest, windows.max_keys, codec.pack(windows))

    def unpack(self) -> Windows:
        return codec.unpack(self.windows, Windows)


def load(attempt: Attempt, name: str, *, windows: bool) -> tuple[Overview, list[Era]]:
    """A file that is absent or damaged gives an empty overview."""
    path = attempt.folder / name
    try:
        for block in blocks.scan(path):
            eras = msgspec.msgpack.decode(block.tail(), type=list[Era]) if windows else []
            return codec.unpack(block.head(), Overview), eras
    except (Damage, *codec.UNREADABLE):
        attempt.report_damage(path, 0)
    return Overview(), []


def save(path: Path, overview: Overview, eras: list[Era]) -> None:
    data = blocks.PREAMBLE + blocks.encode(codec.pack(overview), msgspec.msgpack.encode(eras))
    files.replace(path, data, durable=True)


class Summariser:
    """Adds records to an overview, and to its windows if it has any.

    An error in the totals or in the windows costs one warning. The findings are kept in any case.
    """

    def __init__(self, config: Config, overview: Overview, windows: Windows | None) -> None:
        self.overview, self.windows = overview, windows
        self.position = overview.position  # After the last record that it was given.
        self.key_changes = 0  # Rises whenever a key, a member or a name is new.
        self.news = 0  # Rises with each finding that a person should hear of.
        self._config = config
        self._held: deque[Record] = deque()
        self._held_cost = 0
        self._guards = FailOpen("summing the run's account"), FailOpen("drawing the report's charts")

    @classmethod
    def resume(cls, attempt: Attempt, config: Config, *, windows: bool) -> Summariser:
        """From the attempt's latest saved overview that has what is asked for."""
        overview, eras = load(attempt, CACHE, windows=windows)
        if eras and overview.position >= folded_position(attempt):
            return cls(config, overview, eras[0].unpack())
        folded, eras = load(attempt, FOLDED, windows=windows)
        if not windows:
            return cls(config, max(overview, folded, key=lambda each: each.position), None)
        joined = Windows.empty()
        for era in eras:
            joined.add_windows(era.unpack())
        return cls(config, folded, joined)

    def add(self, records: Iterable[Record]) -> Iterator[int]:
        """Yields the position after each record, so that the caller can show progress or stop."""
        for record in records:
            self.overview.revisions.note(record.points)
            self._note_keys(record)
            self.news += sum(finding.is_news for finding in record.findings)
            self._held.append(record)
            self._held_cost += _cost(record)
            self.position = record.end
            if self._held_cost > _HELD_VALUES + _BATCH_VALUES:
                self.release(_HELD_VALUES)
            yield record.end

    def release(self, keep: int = 0) -> None:
        """Sums the records that wait for corrections, but for the newest `keep` values."""
        overview = self.overview
        while self._held_cost > keep:
            batch, until = [], max(self._held_cost - 2 * _BATCH_VALUES, keep)
            while self._held_cost > until:
                batch.append(record := self._held.popleft())
                self._held_cost -= _cost(record)
                if record.findings:
                    overview.findings = latest([*overview.findings, *record.findings])
                overview.position, overview.step = record.end, record.step
                if record.code:
                    with self._guards[0]:
                        overview.totals.add_code(record.time, record.code, self._config)
            for points in overview.revisions.resolve(batch):
                with self._guards[0]:
                    overview.totals.add(points, self._config)
                with self._guards[1]:
                    if self.windows is not None:
                        self.windows.add(points)

    def completed(self) -> Summariser:
        """A copy that has summed every record. This one can go on waiting for corrections."""
        other = copy.copy(self)
        other.overview = msgspec.structs.replace(
            self.overview,
            findings=list(self.overview.findings),
            names=set(self.overview.names),
            members=dict(self.overview.members),
            totals=copy.deepcopy(self.overview.totals),
            revisions=copy.deepcopy(self.overview.revisions),
        )
        other.windows, other._held = copy.deepcopy(self.windows), self._held.copy()
        other.release()
        return other

    def _note_keys(self, record: Record) -> None:
        overview, points = self.overview, record.points
        self.key_changes += not overview.names.issuperset(record.names)
        overview.names.update(record.names)
        for number, members in _members_by_key(points, self._config.max_rank_series):
            key = points.keys[number]
            known = overview.members.get(key)
            if known is None and len(overview.members) >= MAX_KEYS_PER_JOB and key.scope == Scope.USER:
                continue
            if known != members and (joined := tuple(sorted({*(known or ()), *members}))) != known:
                overview.members[key] = joined
                self.key_changes += 1


def folded_position(attempt: Attempt) -> int:
    """The records before this position are no longer whole."""
    return load(attempt, FOLDED, windows=False)[0].position


def _cost(record: Record) -> int:
    return len(record.points.shares) + _POINT_OVERHEAD * len(record.points.table) + _RECORD_OVERHEAD


def _members_by_key(points: Points, max_rank_series: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The members of each point, without most repeats, and without the ranks that can have no series of their own."""
    table = points.table
    if not len(points.shares):
        rows = table[["key", "min_member", "max_member"]].tolist()
        yield from ((key, tuple({lowest, highest})) for key, lowest, highest in set(rows))
        return
    counts, members = points.counts, points.shares["member"]
    starts = columns.starts_of(counts)
    sums = np.add.reduceat(members, starts, dtype=np.int64)
    order = np.lexsort((sums, counts, table["key"]))
    distinct = order[columns.firsts(table["key"][order], counts[order], sums[order])]
    # A member beyond these shows that there are too many, which is all that a chart needs to know.
    stops = starts + np.minimum(counts, _MOST_GPUS_PER_RANK * max_rank_series + 2)
    for key, start, stop in zip(
        *(each[distinct].tolist() for each in (table["key"], starts, stops)), strict=True
    ):
        yield key, tuple(members[start:stop].tolist())
