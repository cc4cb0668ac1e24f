"""Writes the hub's frames and records in an order from which a new hub can take over, through outages of the disk.

Every I/O error is taken as passing. Frames and records are then held in memory, and the acknowledgements say which
frames are not stored, so that the ranks keep those for a hub that takes over. No frame is deleted before its records
are synced.
"""

from __future__ import annotations

import contextlib
import logging
import math
from pathlib import Path
from typing import NamedTuple

from trackmerge.journal import files
from trackmerge.journal.attempt import Attempt
from trackmerge.journal.blocks import Damage
from trackmerge.journal.framelog import Checkpoint, FrameLog
from trackmerge.journal.recordlog import RecordLog, Torn
from trackmerge.model.notices import Once

# For this long the sinks get no record that is not on disk, so that a crash during a short outage repeats nothing.
_PATIENCE = 10.0


class Inheritance(NamedTuple):
    """What an earlier hub has left."""

    frames: list[Path]
    checkpoint: Checkpoint  # The oldest in those files.
    end: int  # The position after its last record.
    points: int  # The curve points up to there.
    history_bytes: int  # The size of the records whose points can still be corrected.
    incomplete_from: int | None  # The position of the first of those in which a point lacks a rank.
    torn: Torn | None


class JournalWriter:
    """No record is written before the frames that it came from, and no frame is removed before its records are synced.

    Every `OSError` is taken as passing: what could not be written waits in memory for the next `commit`.
    """

    def __init__(self, attempt: Attempt, limit: int, left: Inheritance, first: int, now: float) -> None:
        """This hub's first record gets the position `first`."""
        self.records = RecordLog(attempt.folder, limit, left.end, left.points, first, left.torn)
        self.frames = FrameLog(attempt.folder, left.frames, left.checkpoint.position, now)
        self.given_up = False
        self.error = ""  # Why the last commit failed, if it did.
        self._folder, self._has_folder = attempt.folder, False
        self._failing_since = math.inf
        self._settled: float | None = None  # For a trim that is yet to be done.
        self._once = Once()

    @property
    def awaits_disk(self) -> bool:
        """The disk has failed a short while ago, and records wait for it."""
        return bool(self.error) and not self.records.serves_unwritten

    def commit(self, now: float) -> None:
        if self.given_up:
            return
        try:
            if not self._has_folder:
                files.make_folder(self._folder)
                self._has_folder = True
            self.frames.flush()
            self.records.flush()
        except OSError as error:
            self._fail(error.strerror or str(error), now)
        except Damage:
            self._fail("someone else has changed its files", now)
            self.give_up()
        else:
            self._succeed()

    def rotate(self, checkpoint: Checkpoint, settled: float, now: float) -> None:
        """Every frame that came before `settled` has been published."""
        self.frames.rotate(checkpoint, now)
        self._settled = settled
        self.commit(now)

    def give_up(self) -> None:
        """What is on disk stays as it is, frames included."""
        self.given_up = True
        self.records.leave_disk()

    def close(self, *, merged: bool) -> None:
        """If all is `merged` and the records are safe, the frames are removed."""
        self.frames.close()
        if not (self.given_up or self.error):
            # Frames that stay behind change nothing when they are replayed.
            with contextlib.suppress(OSError, Damage):
                self.records.sync()
                if merged:
                    self.frames.trim(math.inf)
        self.records.close()

    def _succeed(self) -> None:
        if self.error:
            self.error, self._failing_since, self.records.serves_unwritten = "", math.inf, False
            self._once.warn("the journal %s is being written again.", self._folder, level=logging.INFO)
        if self._settled is not None:
            with contextlib.suppress(OSError):
                self.records.sync()
                self.frames.trim(self._settled)
                self._settled = None

    def _fail(self, reason: str, now: float) -> None:
        self.error, self._failing_since = reason, min(self._failing_since, now)
        self.records.serves_unwritten |= now - self._failing_since > _PATIENCE
        self._once.warn(
            "the journal %s cannot be written (%s). Training continues, and values still reach the tracker. They "
            "wait in memory for the disk, and what it never gets is counted. TRACKMERGE_DIR chooses another folder.",
            self._folder,
            reason,
        )
