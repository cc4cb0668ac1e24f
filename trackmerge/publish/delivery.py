"""The hub's delivery to one sink: who writes to it, how far it has got, and how it is wound up."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections import deque
from typing import NamedTuple

import msgspec

from trackmerge.backends import registry
from trackmerge.backends.base import UnsafeTail
from trackmerge.journal.attempt import Attempt, Cursor
from trackmerge.journal.recordlog import RecordLog
from trackmerge.model.clock import Clock
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.pages import DeliveryStatus, Page
from trackmerge.model.records import Outcome
from trackmerge.publish.feed import HUB, Feed
from trackmerge.publish.forwarder import Forwarder
from trackmerge.publish.memory import WriterMemory
from trackmerge.wire.interpreter import python_command

logger = logging.getLogger(__name__)

# After closing, a tracker is waited for until it has taken nothing for this long.
_LONGEST_SILENCE, _SILENCE_AFTER_ERROR = 30.0, 3.0


class _Written(NamedTuple):
    """When the rows up to `position` had been written, and how many values that made in all."""

    time: float
    position: int
    values: int


class Tail:
    """Follows which rows a tracker's client may still hold in memory, and would lose if it were killed.

    Only rows that are written push earlier ones out of the client. A page that is merely offered does not.
    """

    def __init__(self, bounds: UnsafeTail, start: int) -> None:
        self._bounds = bounds
        self._written = deque([_Written(0.0, start, 0)])
        self._offered = (start, 0)

    @property
    def start(self) -> int:
        """All rows before this position are safe."""
        return self._written[0].position

    def offer(self, page: Page) -> None:
        self._offered = page.end, sum(row.size for row in page.rows)

    def reach(self, position: int, now: float) -> None:
        written, (end, values) = self._written, self._offered
        if position > written[-1].position:
            written.append(_Written(now, position, written[-1].values + values * (position == end)))
        while (
            len(written) > 2
            and written[-1].values - written[1].values >= self._bounds.values
            and written[-1].time - written[1].time >= self._bounds.seconds
        ):
            written.popleft()


class Delivery:
    """The hub writes to the sink if its backend allows that. Otherwise rank 0 fetches pages from here."""

    def __init__(
        self, number: int, attempt: Attempt, manifest: Manifest, log: RecordLog, clock: Clock
    ) -> None:
        self.address = manifest.sinks[number]
        self.cursor = attempt.cursor(number)
        self.status = DeliveryStatus(self.cursor.position, self.cursor.dropped)
        self.writer = None
        self.ended = False  # The hub has ended the run.
        self.calls_written = 0  # The serial of rank 0's last call that the sink has.
        self._number, self._attempt, self._log, self._clock = number, attempt, log, clock
        self._folder = str(attempt.folder.parent)
        self._feed = Feed(log.records, attempt, manifest, number, self.address, HUB)
        self._feeding = threading.Lock()
        # A cursor is saved before the first write, and so tells a later hub that rows may be repeats.
        self._saved, self._abandoned, self._closed = attempt.was_served(number), False, False
        self._forwarder: Forwarder | None = None
        self._ending: threading.Thread | None = None
        self._rescue: subprocess.Popen[bytes] | None = None
        backend = registry.backend_of(self.address)
        bounds = backend.unsafe_tail(self.address)
        self._unsafe_tail = None if bounds is None else Tail(bounds, self.owed_from)
        if backend.written_by_hub and not self.cursor.released:
            self.writer = registry.writer_for(self.address, manifest, live=True)
        self._memory = WriterMemory(attempt, self.writer) if self.writer else None
        self._credentials: dict[str, str] = {}
        if self.writer:
            if self._saved and not attempt.was_bypassed(number):
                self.writer.expect_repeats(self.address, math.inf)
            interval = manifest.config.flush_interval
            self._forwarder = Forwarder(self.writer, self.feed, interval, self._folder, self.status.position)
            self._forwarder.status.dropped = self.status.dropped
            self._forwarder.start()

    def feed(self, status: DeliveryStatus) -> Page:
        """Notes how far the forwarder has got, and gives the page at its position."""
        with self._feeding:
            if self._abandoned or self.cursor.released:
                return Page([], [], status.position)
            page = self._feed.page(status.position)
            if self._unsafe_tail:
                self._unsafe_tail.reach(status.position, self._clock.monotonic())
                self._unsafe_tail.offer(page)
            self.status = msgspec.structs.replace(status)
            if status.safe != self.cursor.position or not self._saved:
                self._save(status.safe)
            if self._saved:
                self._feed.settle(self.owed_from)
        if self._memory:
            self._memory.save()
        return page

    def configure(self, address: Address, credentials: dict[str, str]) -> None:
        self.address.options.update(address.options)
        self.address.name = address.name
        if self.writer and self._forwarder and credentials != self._credentials:
            self._credentials = credentials
            self.writer.authorise(credentials)
            self.status.lasting = False
            self._forwarder.try_again()

    @property
    def needs_rank_zero(self) -> bool:
        return self.writer is None or self._unsafe_tail is not None

    @property
    def owed_from(self) -> int:
        """The first position that the sink may still need, as far as its saved cursor says."""
        cursor = self.cursor
        return cursor.position if cursor.unsafe_from is None else min(cursor.unsafe_from, cursor.position)

    @property
    def responsive(self) -> bool:
        """Whether the hub can go on with this sink when rank 0 has left, and its tracker has answered of late."""
        if self.needs_rank_zero or self._forwarder is None or self._abandoned or self.status.lasting:
            return False
        patience = _SILENCE_AFTER_ERROR if self.status.error else _LONGEST_SILENCE
        return time.monotonic() - self._forwarder.answered < patience

    @property
    def delivered(self) -> bool:
        return self.status.position >= self._log.end and not self.status.doubtful

    @property
    def settled(self) -> bool:
        """Nothing more will come of waiting for rows to be delivered."""
        if self._rescue:
            return self._rescue.poll() is not None
        return self.delivered or self.status.lasting or self._abandoned or self.cursor.released

    def hurry(self, hurried: bool, *, complete: bool = True) -> None:
        if self._forwarder:
            self._forwarder.hurry(hurried, complete=complete)

    def release(self, *, merged: bool = True) -> None:
        """The user is ending this run themselves. Unless all is `merged`, later rows still belong to it."""
        if self._forwarder:
            self._forwarder.stop()
        if not self.cursor.released:
            self.report_unsent()
            self.cursor.released = self.delivered and merged
            self._abandoned = True
            self._save(self.status.safe)

    def orphan(self) -> None:
        """Rank 0 has died, or the connection through it. Call it once everything is published."""
        if not self.needs_rank_zero or self.cursor.released or self._abandoned:
            return
        self._abandoned = True
        if self._forwarder:
            self._forwarder.stop()
        if self._unsafe_tail:
            self._save(self._unsafe_tail.start)
            # This process is tied to the dead connection, so a fresh one reopens the run.
            command = [
                *python_command("trackmerge.publish.resend"),
                str(self._attempt.folder),
                str(self._number),
            ]
            self._rescue = subprocess.Popen(command, start_new_session=True)

    def end(self, outcome: Outcome) -> bool:
        """Ends the runs that trackmerge opened, in the background. Says whether that is over."""
        has_runs_beside = self.writer is not None and self.writer.has_runs_beside and not self._rescue
        if not has_runs_beside and (self.needs_rank_zero or not self.address.owned):
            return True
        if self._ending is None:
            self._ending = threading.Thread(target=self._end, args=(outcome,), daemon=True)
            self._ending.start()
        return not self._ending.is_alive()

    def close(self) -> None:
        """Stops sending, and says what is left."""
        if self._closed:
            return
        self._closed = True
        if self._forwarder:
            self._forwarder.stop()
        for writer in self.writer.parts if self.writer else ():
            writer.abandon()
        if self._rescue:
            if self._rescue.poll() is None:
                os.killpg(self._rescue.pid, signal.SIGKILL)  # With any service that it has started.
            self._rescue.wait()
            with contextlib.suppress(OSError):
                self.cursor = self._attempt.cursor(self._number)
            self.status = DeliveryStatus(self.cursor.position)
            self._abandoned = True
        elif self._abandoned and self._unsafe_tail:
            return
        if not self.cursor.released:
            self.report_unsent()
        with self._feeding:
            self._feed.finish()
            self._feed.settle(self.owed_from, last=True)
        if self.delivered and self.status.position > self._log.stored:
            # It has had the rows that the journal lacks, so `trackmerge sync` must not make them again.
            self.cursor.released = True
            self._save(self.status.safe)

    def save(self) -> bool:
        """Tries again if the cursor could not be saved, and says whether it is saved now."""
        if not self._saved:
            self._save(self.cursor.position)
        return self._saved

    def say_continuing(self) -> None:
        logger.warning(
            "trackmerge: %s has not taken all values yet, so the hub goes on sending in the background. "
            "If it is stopped first, as at the end of a scheduler's job, send the rest with: %s",
            self.address.label,
            registry.sync_command(self.address, self._folder),
        )

    def report_unsent(self) -> None:
        if self.delivered:
            return
        reason = f" ({self.status.error})" if self.status.error else ""
        command = registry.sync_command(self.address, self._folder)
        count, stored = self.unsent, self._unsent_on_disk()
        if stored >= count:
            advice = f"They wait in {self._folder}. Send them with: {command}"
        elif stored:
            advice = (
                f"The journal could not hold {count - stored:,} of them. Send what it has with: {command}"
            )
        else:
            advice = "The journal could not hold them."
        amount = f"{count:,} merged values" if count else "the last values"
        logger.warning("trackmerge: %s are unsent to %s%s. %s", amount, self.address.label, reason, advice)

    @property
    def unsent(self) -> int:
        """The points of merged curves past the cursor. The series that go with them are not counted."""
        return max(self._log.points - self.cursor.points, 0)

    def _unsent_on_disk(self) -> int:
        with contextlib.suppress(OSError):
            for oldest in self._attempt.stored_records(self.cursor.position):
                return self._log.points_stored - oldest.points_before
        return max(self._log.points_stored - self.cursor.points, 0)

    def _end(self, outcome: Outcome) -> None:
        # A restarted job may have taken the run over already.
        with contextlib.suppress(Exception):  # `trackmerge sync` tries again.
            if self.writer and not self._attempt.superseded():
                self.writer.end(outcome)
                self.ended = True

    def _save(self, position: int) -> None:
        unsafe_from = self._unsafe_tail.start if self._unsafe_tail else None
        points, calls = self._feed.before(position) or (self.cursor.points, 0)
        self.calls_written = max(self.calls_written, calls)
        self.cursor = Cursor(position, self.cursor.released, self.status.dropped, unsafe_from, points)
        self._saved = self._attempt.save_cursor(self._number, self.cursor)
