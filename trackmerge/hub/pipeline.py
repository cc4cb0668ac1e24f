"""From frames to the journal's rows. A new pipeline on an old folder carries on where the last one stopped."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import shlex
import socket
import time
from collections import deque
from collections.abc import Container

from trackmerge.hub.recovery import RECENT_BYTES, recover, take_stored
from trackmerge.journal import spool
from trackmerge.journal.attempt import Attempt, Status
from trackmerge.journal.entries import Head
from trackmerge.journal.framelog import Checkpoint
from trackmerge.journal.writer import JournalWriter
from trackmerge.model.frames import Frame
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import CELL, Outcome, Points
from trackmerge.wire.messages import Ack

logger = logging.getLogger(__name__)

_SEGMENT_BYTES = 32 * 2**20
_SEGMENT_SECONDS = 30.0
_MOST_HISTORY_BYTES = 512 * 2**20
_INBOX_BYTES = 64 * 2**20  # Past it, further values wait in the ranks.
_INBOX_BYTES_AT_CLOSE = 512 * 2**20


class Pipeline:
    """Journals each frame, merges it, and appends the resulting rows and findings to the journal.

    `now` is the hub's own clock, in seconds from any start. Only the constructor raises `OSError`, and then it has
    changed nothing.
    """

    def __init__(self, attempt: Attempt, manifest: Manifest, now: float) -> None:
        self._publisher, self._before, left = recover(attempt, manifest, self._append, now)
        self.roster, self.merger = self._publisher.roster, self._publisher.merger
        self.journal = JournalWriter(attempt, manifest.config.max_journal_size, left, now)
        self.rows = self.journal.rows
        self.refused_by_sinks = 0
        self.closing = False  # The ranks are about to exit, so what they hold is safer here.
        self.unmerged = 0  # Values that were left in the frames at the end.
        self._attempt, self._now = attempt, now
        self._ended = False
        self._keeps_frames = True
        self._answers: list[tuple[Ack, Frame, bool]] = []  # Since the last commit, with whether each was new.
        self._first_unstored: dict[int, int] = {}  # By rank.
        self._unstored = self._abandoned = 0  # Values.
        self._counts_when_stored = (0, 0)  # The row log's `dropped` and `missing`.
        self._hole_written = -math.inf
        self._recent: deque[int] = deque([0], maxlen=2)
        start = self._before.position - self._before.history
        self._history_starts = deque([(start if start <= left.sound else 0, now)])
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
        if (new := self._publisher.take(frame, now)) and self._keeps_frames:
            self.journal.frames.append(data)
        ack = Ack(frame.sequence, time.time(), self.roster.samples_host(number))
        if frame.sequence == 1:
            ack.folder = os.fsencode(self._attempt.folder.absolute())
        self._answers.append((ack, frame, new))
        return ack

    def commit(self) -> None:
        """Writes what waits. If that fails, the answers since the last call say which frames are not stored."""
        self.journal.commit(self._now)
        answers, self._answers = self._answers, []
        if self.journal.frames.complete or not self._keeps_frames:
            self._first_unstored.clear()
            self._unstored = 0
            if not self.journal.error:
                if self.rows.on_disk and self.rows.missing > self._counts_when_stored[1]:
                    self._hole_written = self._now
                self._counts_when_stored = self.rows.dropped, self.rows.missing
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
                self.roster.lose(rank)

    def take_spools(self, ranks: Container[int]) -> None:
        """Takes the frames that these ranks have left on disk. If that fails, a command can still read them."""
        with contextlib.suppress(OSError):
            paths = [path for rank, path in spool.spools(self._attempt.folder).items() if rank in ranks]
            for data in itertools.chain.from_iterable(map(spool.read, paths)):
                if take_stored(self._publisher, data, self._now) and self._keeps_frames:
                    self.journal.frames.append(data)

    def tick(self, now: float, *, everything: bool = False, until: float = math.inf) -> None:
        """Merges until `until` on `time.monotonic`, and not at all if that is past."""
        self._now = now
        self.roster.expire(now)
        if time.monotonic() < until and not self._ended:
            self._publisher.merge(now, everything=everything, until=until)
        self._review(closing=self._ended or (everything and self.merger.idle))
        due = self.journal.frames.size > _SEGMENT_BYTES or now - self._rotated > _SEGMENT_SECONDS
        # Only a checkpoint from after a hole in the rows has its count, so the earlier ones must go soon.
        due |= self._rotated < min(self._hole_written + 1, now)
        if due and not self._ended:
            self._rotate(now)

    def end(self) -> None:
        """No more is merged, and the disk gets no more time. Says what that leaves undone."""
        if self._ended:
            return
        self._ended = True
        self._review(closing=True)
        self._publisher.end()
        if self.journal.error:
            self._abandon_journal()
        elif self._keeps_frames:
            self.unmerged = self.merger.unmerged()
        else:
            self._abandoned = self.merger.unmerged()
        self._review(closing=True)
        self._report_gaps()

    def save_status(self, outcome: Outcome | None = None) -> bool:
        ranks = [rank.status for rank in self.roster.ranks]
        status = Status(time.time(), socket.gethostname(), os.getpid(), ranks, self._recent[0], outcome)
        status.ration, status.missing, status.unmerged = self._publisher.ration, self.missing, self.unmerged
        return self._attempt.save_status(status)

    def close(self, outcome: Outcome) -> bool:
        """Says whether the outcome could be saved."""
        self.end()
        self.journal.close(merged=not self.unmerged)
        return self.save_status(outcome)

    @property
    def missing(self) -> int:
        """Values that reached a hub, but that the journal lacks."""
        return self._before.missing + self.roster.missing + self.rows.missing + self._abandoned

    def _append(self, head: Head, points: Points, repeated: int) -> None:
        self.rows.append(head, points, repeated)
        self.journal.commit(self._now)

    def _review(self, *, closing: bool) -> None:
        elsewhere = self._before.dropped + self.rows.dropped + self._abandoned + self.refused_by_sinks
        self._publisher.review(self._now, elsewhere, closing=closing)
        self.commit()

    def _abandon_journal(self) -> None:
        """The frames that are on disk stay there, so the gap is all that came after them."""
        self.journal.give_up()
        if self._keeps_frames:
            self.rows.dropped, self.rows.missing = self._counts_when_stored
            self._abandoned = self._unstored

    def _report_gaps(self) -> None:
        folder = shlex.quote(str(self._attempt.folder.parent))
        if self.missing:
            reason = self.journal.error or ("it was full" if not self.rows.on_disk else "its disk had failed")
            logger.warning(
                "trackmerge: %s values are missing from the journal %s (%s), so the report and `trackmerge export` "
                "lack them.",
                f"{self.missing:,}",
                folder,
                reason,
            )
        if self._keeps_frames and (unmerged := self.merger.unmerged()):
            logger.warning(
                "trackmerge: the close timeout ended before %s values were merged, so the tracker lacks them. %s"
                "are in the journal, where `trackmerge report` and `export` find them. Send them with: "
                "trackmerge sync %s",
                f"{unmerged:,}",
                "Those that are not missing " if self.journal.error else "They ",
                folder,
            )

    def _rotate(self, now: float) -> None:
        self._rotated = now
        self._recent.append(self.rows.end)
        # With the rows no longer stored, replayed frames would only repeat what the sinks have had.
        self._keeps_frames = self.rows.on_disk
        position = self.rows.end if self.rows.on_disk else self.rows.stored
        checkpoint = Checkpoint(
            position,
            self.merger.dump_visits(),
            self._publisher.findings,
            self._before.dropped + self._publisher.dropped + self.rows.dropped,
            self._history(position, now),
            receipts=self.roster.receipts(),
            missing=self.missing,
        )
        self.journal.rotate(
            checkpoint, min(self.merger.settled(), now) if self.rows.on_disk else now + 1, now
        )

    def _history(self, end: int, now: float) -> int:
        """The size of the last rows that a new hub should read, from the start of a block."""
        starts = self._history_starts
        if starts[-1][0] != end:
            starts.append((end, now))
        overdue = min(self.roster.caught_up(), now) - self.merger.lag_allowed
        while len(starts) > 1 and not (
            0 <= end - starts[0][0] <= (RECENT_BYTES if starts[1][1] < overdue else _MOST_HISTORY_BYTES)
        ):
            starts.popleft()
        return end - starts[0][0]
