"""The folder of one attempt at a run: its small files, and reading its records."""

from __future__ import annotations

import bisect
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from trackmerge.journal import files, legacy, recordlog
from trackmerge.journal.blocks import JournalError
from trackmerge.model.config import Config
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.notices import Once
from trackmerge.model.rank_status import RankStatus
from trackmerge.model.records import Outcome, Record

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
    recent: int = 0  # A position from which all current keys can be found.
    outcome: Outcome | None = None  # Set when the job has ended.
    delivering: bool = False  # The job has ended, and its hub is still sending values to a tracker.
    missing: int = 0  # Values that reached a hub, but that the journal lacks.
    dropped: int = 0  # Values that a rank had no room for, or that came too late to be merged.
    unmerged: int = 0  # Values that the hub left in frames, for lack of time.


class Cursor(msgspec.Struct):
    """How far one sink has got."""

    position: int = 0
    released: bool = False  # The user finished the run with everything delivered. It gets no later rows.
    dropped: int = 0  # Values that the sink has refused for good.
    unsafe_from: int | None = None  # The sink's client would lose the rows from here on if it were killed.
    points: int = 0  # The `points_before` of the record at `position`.


class _SyncCursor(msgspec.Struct):
    """How far `trackmerge sync` has got: in the stored records, and in the remainder that has this checksum."""

    position: int = 0
    remainder: int = 0
    beyond: int = 0


class Remainder(NamedTuple):
    """The records that a hub would still have written, which a command has merged from the frames that it left."""

    records: list[Record]
    stored_end: int  # The position after the last stored record.
    start: int  # The position of the first of these.
    checksum: int  # A position in one remainder means nothing in another, and this tells them apart.
    missing: int
    steps: list[int | None]  # Each rank's last.


class Attempt:
    """One life of a job. A resumed or restarted run has several, in numbered folders side by side.

    A file that cannot be read just now raises `OSError`, and is never taken for an empty one. Each `save_` method
    says whether it succeeded.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.remainder: Remainder | None = None  # If set, it is read after the stored records.
        self.ending: Outcome | None = None  # The hub knows the outcome before it may store it.
        self.old_rows = legacy.RowsFile(folder)
        self._once = Once()

    def manifest(self) -> Manifest:
        path = self.folder / "manifest.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=Manifest)
        except (OSError, ValueError) as error:
            raise JournalError(f"{path} cannot be read: {error}") from None

    def config(self) -> Config:
        """The defaults stand in if the hub could not write its manifest."""
        try:
            return self.manifest().config
        except JournalError:
            return Config()

    def world_size(self) -> int:
        try:
            return self.manifest().world_size
        except JournalError:
            return len(self.status().ranks)

    def started(self, default: float) -> float:
        try:
            return self.manifest().started
        except JournalError:
            return default

    def save_manifest(self, manifest: Manifest) -> bool:
        return self._save("manifest.json", manifest)

    def status(self) -> Status:
        status = self._load("status.json", Status)
        status.outcome = status.outcome or self.ending
        if self.remainder:
            status.missing, status.unmerged = max(status.missing, self.remainder.missing), 0
            for rank, step in zip(status.ranks, self.remainder.steps, strict=False):
                rank.step = step
        return status

    def save_status(self, status: Status) -> bool:
        return self._save("status.json", status)

    def cursor(self, sink: int | str) -> Cursor:
        return self._load(f"cursor-{sink}.json", Cursor)

    def save_cursor(self, sink: int | str, cursor: Cursor) -> bool:
        return self._save(f"cursor-{sink}.json", cursor)

    def was_served(self, sink: int | str) -> bool:
        """Whether a hub or a command has begun to write to the sink."""
        return any(os.path.exists(self.folder / f"{kind}-{sink}.json") for kind in ("cursor", "sync"))

    def note_bypass(self, sink: int) -> None:
        """Rank 0 has sent the user's own calls straight to the sink, in place of the hub."""
        self._save(f"bypass-{sink}", True)

    def was_bypassed(self, sink: int | str) -> bool:
        return os.path.exists(self.folder / f"bypass-{sink}")

    def sent(self, sink: int | str) -> int:
        """The position up to which the hub or `trackmerge sync` has served a sink."""
        own = self._load(f"sync-{sink}.json", _SyncCursor)
        if self.remainder and own.beyond and own.remainder == self.remainder.checksum:
            return self.remainder.start + own.beyond
        position = max(self.cursor(sink).position, own.position)
        # A sink that was served from a dead hub's memory may lack any of the remainder.
        return min(position, self.remainder.stored_end) if self.remainder else position

    def save_sent(self, sink: int | str, position: int) -> bool:
        """For `trackmerge sync`, which leaves the hub's cursor alone."""
        cursor = _SyncCursor(position)
        if (remainder := self.remainder) and position > remainder.start:
            cursor = _SyncCursor(remainder.stored_end, remainder.checksum, position - remainder.start)
        return self._save(f"sync-{sink}.json", cursor)

    def copies(self) -> list[Address]:
        """The new runs into which `trackmerge sync` has replayed this journal."""
        return self._load("copies.json", list[Address])

    def save_copies(self, copies: list[Address]) -> bool:
        return self._save("copies.json", copies)

    def running(self, within: float = _FRESH) -> bool:
        """Whether the job is alive, by its hub's heartbeat. A hub without one may be dead, or merely suspended."""
        status = self.status()
        return status.outcome is None and time.time() - status.time < within

    def delivering(self) -> bool:
        """Whether the job has ended, and its hub is still sending values."""
        status = self.status()
        return status.delivering and time.time() - status.time < _FRESH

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

    def records(self, position: int = 0, *, rows: bool = False) -> Iterator[Record]:
        """Yields the records from `position` on, as far as they are not folded. It warns of any damage.

        With `rows`, the records of formats 1 and 2 have the rows that those stored.
        """
        remainder = self.remainder
        for record in self.stored_records(position, rows=rows):
            if remainder and record.end > remainder.stored_end:
                break
            yield record
        yield from (record for record in (remainder.records if remainder else ()) if record.end > position)

    def stored_records(self, position: int, *, rows: bool = False) -> Iterator[Record]:
        yield from self.old_rows.records(position, self.report_damage, rows=rows)
        for segment in recordlog.segments(self.folder):
            if position < segment.stop:
                yield from recordlog.read(segment, position, self.report_damage)

    def first_position(self) -> int:
        """That of the oldest record which is still in the files."""
        return min((segment.start for segment in recordlog.segments(self.folder)), default=0)

    def progress(self) -> Callable[[int], float]:
        """Gives a function from a position to roughly the share of the records that lies before it."""
        if size := files.size(self.old_rows.path):
            return lambda position: min(position / size, 1.0)
        stops = [segment.stop for segment in recordlog.segments(self.folder)]
        return lambda position: bisect.bisect(stops, position) / max(len(stops), 1)

    def report_damage(self, path: Path, offset: int) -> None:
        if not self.running():  # While the hub runs, the last block may simply be half written.
            self._once.warn(
                "%s is damaged at byte %d. What can be read of it is used.", path, offset, topic=path
            )

    def _load(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(files.read(self.folder / name), type=kind)
        except (msgspec.DecodeError, ValueError):
            return kind()

    def _save(self, name: str, value: object) -> bool:
        try:
            files.replace(self.folder / name, msgspec.json.encode(value))
        except OSError:  # A full or read-only disk is reported once, by the writer of the records.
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
