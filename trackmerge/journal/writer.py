"""Writes the hub's frames and rows in an order from which a new hub can take over, through outages of the disk."""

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
from trackmerge.journal.rowlog import RowLog
from trackmerge.model.notices import Once

# For this long the sinks get no row that is not on disk, so that a crash during a short outage repeats nothing.
_PATIENCE = 10.0


class Inheritance(NamedTuple):
    """What an earlier hub has left. The first `sound` bytes of its rows file are whole blocks."""

    segments: list[Path]
    size: int
    sound: int


class JournalWriter:
    """No row is written before the frames that it came from, and no frame is removed before its rows are synced.

    Every `OSError` is taken as passing: what could not be written waits in memory for the next `commit`.
    """

    def __init__(self, attempt: Attempt, limit: int, left: Inheritance, now: float) -> None:
        self.rows = RowLog(attempt.rows_path, limit, left.sound, left.size)
        self.frames = FrameLog(attempt.folder, left.segments, now)
        self.given_up = False
        self.error = ""  # Why the last commit failed, if it did.
        self._folder, self._has_folder = attempt.folder, False
        self._failing_since = math.inf
        self._settled: float | None = None  # For a trim that is yet to be done.
        self._once = Once()

    @property
    def holding_on(self) -> bool:
        """The disk has failed a short while ago, and rows wait for it."""
        return bool(self.error) and not self.rows.serves_unwritten

    def commit(self, now: float) -> None:
        if self.given_up:
            return
        try:
            if not self._has_folder:
                files.make_folder(self._folder)
                self._has_folder = True
            self.rows.open()
            self.frames.flush()
            self.rows.flush()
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
        self.rows.leave_disk()

    def close(self, *, merged: bool) -> None:
        """If all is `merged` and the rows are safe, the frames are removed."""
        self.frames.close()
        if not (self.given_up or self.error):
            with contextlib.suppress(
                OSError, Damage
            ):  # Frames that stay behind change nothing when replayed.
                self.rows.sync()
                if merged:
                    self.frames.trim(math.inf)
        self.rows.close()

    def _succeed(self) -> None:
        if self.error:
            self.error, self._failing_since, self.rows.serves_unwritten = "", math.inf, False
            self._once.warn("the journal %s is being written again.", self._folder, level=logging.INFO)
        if self._settled is not None:
            with contextlib.suppress(OSError):
                self.rows.sync()
                self.frames.trim(self._settled)
                self._settled = None

    def _fail(self, reason: str, now: float) -> None:
        self.error, self._failing_since = reason, min(self._failing_since, now)
        self.rows.serves_unwritten |= now - self._failing_since > _PATIENCE
        self._once.warn(
            "the journal %s cannot be written (%s). Training continues, and values still reach the tracker. They "
            "wait in memory for the disk, and what it never gets is counted. TRACKMERGE_DIR chooses another folder.",
            self._folder,
            reason,
        )
