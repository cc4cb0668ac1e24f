"""From frames to the journal. A new pipeline on an old folder carries on where the last one stopped."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import shlex
import socket
from collections import deque
from collections.abc import Callable, Container
from typing import NamedTuple

from trackmerge.hub.recovery import recover, take_stored
from trackmerge.journal import spool
from trackmerge.journal.attempt import Attempt, Status
from trackmerge.journal.framelog import Checkpoint
from trackmerge.journal.upkeep import Upkeep
from trackmerge.journal.writer import JournalWriter
from trackmerge.model.clock import Clock
from trackmerge.model.findings import Finding
from trackmerge.model.frames import Frame
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import CELL, Outcome, Record
from trackmerge.wire import messages
from trackmerge.wire.messages import Ack, Testimony

logger = logging.getLogger(__name__)

_FRAME_FILE_BYTES = 32 * 2**20
_FRAME_FILE_SECONDS = 30.0
# Of the records before a checkpoint, a new hub restores at least and at most so much, for late values.
_LEAST_HISTORY_BYTES, _MOST_HISTORY_BYTES = 4 * 2**20, 256 * 2**20
_INBOX_BYTES = 64 * 2**20  # Past it, further values wait in the ranks.
_INBOX_BYTES_AT_CLOSE = 512 * 2**20
_POSITIONS_PER_SECOND = 1_000_000  # More records than any hub can append.


class _Mark(NamedTuple):
    """Where the records stood at a checkpoint."""

    position: int
    appended_bytes: int
    now: float


class Pipeline:
    """Journals each frame, merges it, and appends the resulting points and findings to the journal.

    `now` is the hub's running time, in seconds from any start. Only the constructor raises `OSError`, and then it has
    changed nothing.
    """

    def __init__(self, attempt: Attempt, manifest: Manifest, clock: Clock, now: float) -> None:
        config = manifest.config
        self._ingest, left = recover(attempt, manifest, self._append, clock, now)
        self._before = left.checkpoint
        self.roster, self.merger = self._ingest.roster, self._ingest.merger
        # A sink may have had records that died with the last hub, so this one's positions lie beyond all of those.
        first = round((clock.wall() - manifest.started) * _POSITIONS_PER_SECOND)
        self.journal = JournalWriter(attempt, config.max_journal_size, left, first, now)
        self.records = self.journal.records
        self.upkeep = Upkeep(attempt, config, self.records)
        self.refused_by_sinks = 0
        self.closing = False  # The ranks are about to exit, so what they hold is safer here.
        self.unmerged = 0  # Values that were left in the frames at the end.
        self._attempt, self._clock, self._now = attempt, clock, now
        self._frame_file_bytes = min(_FRAME_FILE_BYTES, config.max_journal_size // 16)
        self._ended, self._every = False, config.every_n_steps
        self._told_folder: set[int] = set()
        self._answers: list[tuple[Ack, Frame, bool]] = []  # Since the last commit, with whether each was new.
        self._first_unstored: dict[int, int] = {}  # By rank.
        self._unstored = self._abandoned = 0  # Values.
        self._counts_when_stored = (0, 0)  # The record log's `dropped` and `missing`.
        self._hole_written = -math.inf
        self._recent: deque[int] = deque([left.checkpoint.position], maxlen=2)
        self._marks = deque(
            [_Mark(left.checkpoint.position - left.checkpoint.history, -left.history_bytes, now)]
        )
        # For each record in which a point lacks a rank: its position, and when it was appended.
        self._incomplete = deque([] if left.incomplete_from is None else [(left.incomplete_from, now)])
        self._rotate(now)

    @property
    def full(self) -> bool:
        return self.merger.inbox.size * CELL.itemsize > (
            _INBOX_BYTES_AT_CLOSE if self.closing else _INBOX_BYTES
        )

    def accept(self, frame: Frame, data: bytes, now: float) -> Ack | None:
        """The answer may be sent once `commit` has completed it. With none, the rank will try again."""
        self._now, number = now, frame.origin.rank
        if (frame.kept or self.full) and self.roster.admits(frame.origin):
            rank = self.roster.ranks[number]
            rank.heard, lacking = now, min(frame.kept, frame.sequence - rank.sequence - 1)
            if lacking > 0:
                return Ack(frame.sequence, lacking=lacking)
            if self.full and frame.finished and frame.sequence > rank.sequence:
                return None
        if new := self._ingest.take(frame, now):
            self.journal.frames.append(data)
        ack = Ack(frame.sequence, self._clock.wall(), self.roster.samples_host(number))
        if frame.sequence == 1 or number not in self._told_folder:
            self._told_folder.add(number)
            ack.folder = os.fsencode(self._attempt.folder.absolute())
        self._answers.append((ack, frame, new))
        return ack

    def commit(self) -> None:
        """Writes what waits. If that fails, the answers since the last call say which frames are not stored."""
        self.journal.commit(self._now)
        answers, self._answers = self._answers, []
        if self.journal.frames.complete:
            self._first_unstored.clear()
            self._unstored = 0
            if not self.journal.error:
                if self.records.on_disk and self.records.missing > self._counts_when_stored[1]:
                    self._hole_written = self._now
                self._counts_when_stored = self.records.dropped, self.records.missing
            return
        for ack, frame, new in answers:
            if new:
                self._first_unstored.setdefault(frame.origin.rank, frame.sequence)
                self._unstored += len(frame.finished)
            if (first := self._first_unstored.get(frame.origin.rank)) is not None:
                ack.unstored = max(frame.sequence - first + 1, 0)

    def lose(self, *ranks: int) -> None:
        self.take_spools(ranks)
        for rank in ranks:
            if self.roster.ranks[rank].status.state != "closed":
                self.roster.lose(rank, self._now)

    def hear(self, testimony: Testimony, now: float) -> None:
        """A witness tells how a rank has ended. That becomes the rank's last frame."""
        number, self._now = testimony.origin.rank, now
        if not self.roster.admits(testimony.origin) or self.roster.ranks[number].status.state == "closed":
            return
        self.take_spools([number])
        rank = self.roster.ranks[number]
        if rank.death is None:
            seen = rank.status.seen
            frame = testimony.frame(rank.origin, rank.sequence + 1, rank.heartbeat, rank.dropped, self._every)
            if take_stored(self._ingest, data := messages.encode(frame), now):
                self.journal.frames.append(data)
                rank.status.seen = seen or rank.status.seen

    def tell_findings_to(self, listener: Callable[[Finding], None]) -> None:
        self._ingest.on_finding = listener

    def take_spools(self, ranks: Container[int]) -> None:
        """Takes the frames that these ranks have left on disk. If that fails, a command can still read them."""
        with contextlib.suppress(OSError):
            paths = [path for rank, path in spool.spools(self._attempt.folder).items() if rank in ranks]
            for data in itertools.chain.from_iterable(map(spool.read, paths)):
                if take_stored(self._ingest, data, self._now):
                    self.journal.frames.append(data)

    def tick(self, now: float, *, everything: bool = False, until: float = math.inf) -> None:
        """Merges until `until` on the monotonic clock, and not at all if that is past."""
        self._now = now
        self.roster.expire(now)
        if self._clock.monotonic() < until and not self._ended:
            self._ingest.merge(now, everything=everything, until=until)
        self._review(closing=self._ended or (everything and self.merger.idle))
        due = self.journal.frames.size > self._frame_file_bytes or now - self._rotated > _FRAME_FILE_SECONDS
        # Only a checkpoint from after a hole in the records has its count, so the earlier ones must go soon.
        due |= self._rotated < min(self._hole_written + 1, now)
        if due and not self._ended:
            self._rotate(now)
        self.upkeep.needed_from = self._needed_from(now)

    def note_readers(self, owed_from: list[int]) -> None:
        """Takes the first position that each sink may still need."""
        self.upkeep.untaken_from = min(owed_from, default=math.inf)
        self.records.read_up_to = min([*owed_from, self.upkeep.position])

    def end(self) -> None:
        """No more is merged, and the disk gets no more time. Says what that leaves undone."""
        if self._ended:
            return
        self._ended = True
        self._review(closing=True)
        if self.journal.error:
            self._abandon_journal()
        else:
            self.unmerged = self.merger.unmerged()
        self._review(closing=True)
        self._report_gaps()
        if self.merger.idle and not self.journal.given_up:
            # The frames go, so that their records can be folded.
            self._rotate(self._now, settled=self._now + 1)
            self._incomplete.clear()
            self.upkeep.needed_from = self._needed_from(self._now)

    def outcome_of(self, rank_zeros: Outcome) -> Outcome:
        """The job has failed if any rank has had an error of its own, or has died of a fault."""
        has_raised = any(not crash.in_communication for crash in self.roster.crashes.values())
        has_faulted = any(rank.death and rank.death.is_fault for rank in self.roster.ranks)
        return "failed" if has_raised or has_faulted else rank_zeros

    def save_status(self, outcome: Outcome | None = None, *, delivering: bool = False) -> bool:
        ranks, outcome = [rank.status for rank in self.roster.ranks], outcome and self.outcome_of(outcome)
        status = Status(
            self._clock.wall(), socket.gethostname(), os.getpid(), ranks, self._recent[0], outcome
        )
        status.delivering, status.missing, status.unmerged = delivering, self.missing, self.unmerged
        status.dropped = self._late + self.roster.dropped()
        return self._attempt.save_status(status)

    def close(self, outcome: Outcome) -> bool:
        """Says whether the outcome could be saved."""
        self.end()
        self.journal.close(merged=not self.unmerged)
        return self.save_status(outcome)

    @property
    def missing(self) -> int:
        """Values that reached a hub, but that the journal lacks."""
        return self._before.missing + self.roster.missing + self.records.missing + self._abandoned

    @property
    def _late(self) -> int:
        return self._before.late + self.merger.dropped

    def _append(self, record: Record) -> None:
        if self.merger.lacks_a_rank(record.points):
            self._incomplete.append((self.records.end, self._now))
        self.records.append(record)
        self.journal.commit(self._now)

    def _review(self, *, closing: bool) -> None:
        elsewhere = self._before.dropped + self.records.dropped + self._abandoned + self.refused_by_sinks
        self._ingest.review(self._now, elsewhere, closing=closing)
        self.commit()

    def _abandon_journal(self) -> None:
        """The frames that are on disk stay there, so the gap is all that came after them."""
        self.journal.give_up()
        self.records.dropped, self.records.missing = self._counts_when_stored
        self._abandoned = self._unstored

    def _report_gaps(self) -> None:
        folder = shlex.quote(str(self._attempt.folder.parent))
        if self.missing:
            reason = self.journal.error or "its disk had failed"
            logger.warning(
                "trackmerge: %s values are missing from the journal %s (%s), so the report and `trackmerge export` "
                "lack them.",
                f"{self.missing:,}",
                folder,
                reason,
            )
        if unmerged := self.merger.unmerged():
            logger.warning(
                "trackmerge: the close timeout ended before %s values were merged, so the tracker lacks them. %s"
                "are in the journal, where `trackmerge report` and `export` find them. Send them with: "
                "trackmerge sync %s",
                f"{unmerged:,}",
                "Those that are not missing " if self.journal.error else "They ",
                folder,
            )

    def _rotate(self, now: float, settled: float | None = None) -> None:
        """Begins a new file of frames with a checkpoint, and removes those whose frames came before `settled`."""
        records = self.records
        self._rotated = now
        self._recent.append(records.end)
        checkpoint = Checkpoint(
            records.end,
            self.merger.dump_visits(),
            self._ingest.findings,
            self._before.dropped + self._ingest.dropped + records.dropped,
            records.end - self._history_start(now),
            receipts=self.roster.receipts(),
            missing=self.missing,
            points=records.points,
            late=self._late,
        )
        self.journal.rotate(checkpoint, min(self.merger.settled(), now) if settled is None else settled, now)

    def _needed_from(self, now: float) -> int:
        """A hub that took over would need the records from here on: to replay frames, and to add a late rank."""
        incomplete = self._incomplete
        if not incomplete:
            return self.journal.frames.replayed_from
        overdue = self._overdue(now)
        while incomplete and incomplete[0][1] < overdue:
            incomplete.popleft()
        awaited_from = max(incomplete[0][0], self._marks[0].position) if incomplete else self.records.end
        return min(self.journal.frames.replayed_from, awaited_from)

    def _overdue(self, now: float) -> float:
        """Points that were published before this time are no longer sure to take a late rank's values."""
        return min(self.roster.caught_up(), now) - self.merger.lag_allowed

    def _history_start(self, now: float) -> int:
        """The position from which a new hub should restore the points, so that late values can correct them."""
        marks, size = self._marks, self.records.appended_bytes
        if marks[-1].position != self.records.end:
            marks.append(_Mark(self.records.end, size, now))
        overdue = self._overdue(now)
        while len(marks) > 1 and size - marks[0].appended_bytes > (
            _LEAST_HISTORY_BYTES if marks[1].now < overdue else _MOST_HISTORY_BYTES
        ):
            marks.popleft()
        return marks[0].position
