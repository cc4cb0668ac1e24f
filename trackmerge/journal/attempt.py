"""The folder of one attempt at a run: its small files, and reading its rows."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from trackmerge.journal import blocks, entries, files, version1
from trackmerge.journal.blocks import Block, Damage, JournalError
from trackmerge.journal.remainder import Remainder
from trackmerge.model import keys
from trackmerge.model.manifest import Address, Manifest, Ration
from trackmerge.model.records import Finding, Key, Outcome, Points, RankStatus, Row, SeriesRow

logger = logging.getLogger(__name__)
T = TypeVar("T")

SUPERSEDED = "superseded"  # A file that the next rank 0 leaves before it opens the run again.
HEARTBEAT = 2.0  # How often the hub rewrites its status.
_FRESH = 10.0
_CLOCKS_DIFFER = 60.0


class Status(msgspec.Struct):
    """A snapshot that the hub rewrites every few seconds. Its `time` is the hub's heartbeat."""

    time: float = 0.0
    host: str = ""
    pid: int = 0
    ranks: list[RankStatus] = []
    recent: int = 0  # A position in the rows file from which all current keys can be found.
    outcome: Outcome | None = None  # Set when the hub has ended.
    ration: Ration | None = None
    missing: int = 0  # Values that reached a hub, but that the journal lacks.
    unmerged: int = 0  # Values that the hub left in frames, for lack of time or of room.


class Cursor(msgspec.Struct):
    """How far one sink has got."""

    position: int = 0
    released: bool = False  # The user finished the run with everything delivered. It gets no later rows.
    dropped: int = 0  # Values that the sink has refused for good.
    unsafe_from: int | None = None  # The sink's client would lose the rows from here on if it were killed.


class _SyncCursor(msgspec.Struct):
    """How far `trackmerge sync` has got: in the rows file, and in the remainder that has this checksum."""

    position: int = 0
    remainder: int = 0
    beyond: int = 0


class Entry(NamedTuple):
    """One block of the rows file. `end` is the position after it."""

    end: int
    series_rows: list[SeriesRow]
    findings: list[Finding]
    points: Points

    @property
    def rows(self) -> list[Row]:
        """Under their usual names."""
        return list(map(keys.named, self.series_rows))


class Attempt:
    """One life of a job. A resumed or restarted run has several, in numbered folders side by side.

    A file that cannot be read just now raises `OSError`, and is never taken for an empty one. Each `save_` method
    says whether it succeeded.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows_path = folder / "rows"
        self.remainder_path = folder / "sync-rows"
        self.remainder: Remainder | None = None  # If set, it is read as part of the rows.
        self._old_names: version1.Names | None = None

    def manifest(self) -> Manifest:
        path = self.folder / "manifest.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=Manifest)
        except (OSError, ValueError) as error:
            raise JournalError(f"{path} cannot be read: {error}") from None

    def started(self, default: float) -> float:
        try:
            return self.manifest().started
        except JournalError:
            return default

    def save_manifest(self, manifest: Manifest) -> bool:
        return self._save("manifest.json", manifest)

    def status(self) -> Status:
        status = self._load("status.json", Status)
        if self.remainder:
            status.missing, status.unmerged = max(status.missing, self.remainder.source.missing), 0
            for rank, step in zip(status.ranks, self.remainder.source.steps, strict=False):
                rank.step = step
        return status

    def save_status(self, status: Status) -> bool:
        return self._save("status.json", status)

    def cursor(self, sink: int | str) -> Cursor:
        return self._load(f"cursor-{sink}.json", Cursor)

    def save_cursor(self, sink: int | str, cursor: Cursor) -> bool:
        return self._save(f"cursor-{sink}.json", cursor)

    def sent(self, sink: int | str) -> int:
        """The position up to which the hub or `trackmerge sync` has served a sink."""
        own = self._load(f"sync-{sink}.json", _SyncCursor)
        position = max(self.cursor(sink).position, own.position)
        if self.remainder is None or position < self.remainder.source.start:
            return position
        return self.remainder.source.start + (own.beyond if own.remainder == self.remainder.checksum else 0)

    def save_sent(self, sink: int | str, position: int) -> bool:
        """For `trackmerge sync`, which leaves the hub's cursor alone."""
        cursor = _SyncCursor(position)
        if self.remainder and position > (start := self.remainder.source.start):
            cursor = _SyncCursor(start, self.remainder.checksum, position - start)
        return self._save(f"sync-{sink}.json", cursor)

    def copies(self) -> list[Address]:
        """The new runs into which `trackmerge sync` has replayed this journal."""
        return self._load("copies.json", list[Address])

    def save_copies(self, copies: list[Address]) -> bool:
        return self._save("copies.json", copies)

    def running(self, within: float = _FRESH) -> bool:
        """Whether the hub's heartbeat is fresh. A hub without one may be dead, or merely suspended."""
        status = self.status()
        return status.outcome is None and time.time() - status.time < within

    def beats(self) -> bool:
        """Waits for the hub's next heartbeat, or for the last to go stale, and says whether one came."""
        first = self.status()
        age = max(time.time() - first.time, 0)
        if first.outcome is not None or age > _CLOCKS_DIFFER:
            return False
        deadline = time.monotonic() + max(_FRESH - age, 1.5 * HEARTBEAT)
        while (status := self.status()).time == first.time and time.monotonic() < deadline:
            time.sleep(0.05)
        return status.time != first.time and status.outcome is None

    def superseded(self) -> bool:
        """Whether a later attempt has taken the run over, or is about to."""
        later = self.folder.with_name(str(int(self.folder.name) + 1))
        return later.exists() or (self.folder / SUPERSEDED).exists()

    def size(self) -> int:
        return self.remainder.end if self.remainder else files.size(self.rows_path)

    def entries(
        self, start: int = 0, *, rows: bool = True, points: bool = True, rationed: bool = False
    ) -> Iterator[Entry]:
        """Yields what was published from position `start` on. At any damage it warns and stops.

        `rows=False` skips rows and findings, and `points=False` the points, to save decoding them. With
        `rationed`, the rows are those for a sink that has a `Volume`.
        """
        yield from self._stored_entries(start, rows, points, rationed)
        for block in self.remainder.blocks if self.remainder else ():
            if block.end > start:
                yield self._entry(block if points else block._replace(tail=b""), rows, rationed)

    def _stored_entries(self, start: int, rows: bool, points: bool, rationed: bool) -> Iterator[Entry]:
        position, stop = start, self.remainder.source.start if self.remainder else None
        try:
            for block in blocks.scan(self.rows_path, start, stop, tails=points):
                position = block.start
                yield self._entry(block, rows, rationed)
        except (Damage, *entries.UNREADABLE) as error:
            # While the hub runs, the last block may simply be half written.
            if not self.running():
                self.report_damage(error.position if isinstance(error, Damage) else position)

    def report_damage(self, position: int) -> None:
        message = "trackmerge: %s is damaged at byte %d of %d. Everything before that is read."
        logger.warning(message, self.rows_path, position, files.size(self.rows_path))

    def _entry(self, block: Block, rows: bool, rationed: bool) -> Entry:
        head = entries.decode_head(block.head, self._read_old_names) if rows else entries.Head()
        return Entry(
            block.end, head.rows_for(rationed=rationed), head.findings, entries.decode_points(block.tail)
        )

    def _read_old_names(self) -> version1.Names:
        if self._old_names is None:
            known: set[Key] = set()
            with contextlib.suppress(Damage, *entries.UNREADABLE):  # `entries` reports it on getting there.
                for block in blocks.scan(self.rows_path):
                    known.update(entries.decode_keys(block.tail))
            self._old_names = version1.Names(known)
        return self._old_names

    def _load(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(files.read(self.folder / name), type=kind)
        except (msgspec.DecodeError, ValueError):
            return kind()

    def _save(self, name: str, value: object) -> bool:
        try:
            files.replace(self.folder / name, msgspec.json.encode(value))
        except OSError:  # A full or read-only disk is reported once, by the writer of the rows.
            return False
        return True


def attempts(run: Path) -> list[Attempt]:
    """The attempts in a run's folder, oldest first."""
    folders = [path.parent for path in run.glob("*/manifest.json") if path.parent.name.isdecimal()]
    return [Attempt(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]


def run_name(journal: list[Attempt]) -> str:
    """What a tracker calls the run, if any does."""
    for attempt in reversed(journal):
        with contextlib.suppress(JournalError):
            if name := attempt.manifest().name:
                return name
    return ""
