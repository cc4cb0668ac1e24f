"""The hub's record of each sink: who writes to it, how far it has got, and how it is wound up."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time

import msgspec

from trackmerge.backends import registry
from trackmerge.delivery.forwarder import Forwarder
from trackmerge.delivery.memory import WriterMemory
from trackmerge.delivery.tail import Tail
from trackmerge.journal.attempt import Attempt, Cursor
from trackmerge.journal.rowlog import RowLog
from trackmerge.model.manifest import Address, Manifest
from trackmerge.model.records import DeliveryStatus, Outcome, Page
from trackmerge.wire.interpreter import python_command

logger = logging.getLogger(__name__)

_MAX_COUNTED = 10_000_000


class SinkProgress:
    """The hub writes to the sink if its backend allows that. Otherwise rank 0 fetches pages from here."""

    def __init__(self, number: int, attempt: Attempt, manifest: Manifest, rows: RowLog) -> None:
        self.address = manifest.sinks[number]
        self.cursor = attempt.cursor(number)
        self.status = DeliveryStatus(min(self.cursor.position, rows.end), self.cursor.dropped)
        self._saved = True
        self.writer = None
        self.ended = False  # The hub has ended the run.
        self._number, self._attempt, self._rows = number, attempt, rows
        self._folder = str(attempt.folder.parent)
        self._forwarder: Forwarder | None = None
        self._ending: threading.Thread | None = None
        self._rescue: subprocess.Popen[bytes] | None = None
        self._abandoned = False
        self._inherited = rows.end
        self._offered: set[int] = set()  # The ends of pages that the forwarder may go on from.
        unsafe_from = self.status.position if self.cursor.unsafe_from is None else self.cursor.unsafe_from
        backend = registry.backend_of(self.address)
        bounds = backend.unsafe_tail(self.address)
        self._unsafe_tail = None if bounds is None else Tail(bounds, min(unsafe_from, self.status.position))
        if backend.written_by_hub and not self.cursor.released:
            self.writer = registry.writer_for(self.address, manifest, live=True)
        self._memory = WriterMemory(attempt, self.writer) if self.writer else None
        self._credentials: dict[str, str] = {}
        if self.writer:
            interval = manifest.config.flush_interval
            self._forwarder = Forwarder(self.writer, self.feed, interval, self._folder, self.status.position)
            self._forwarder.status.dropped = self.status.dropped
            self._forwarder.start()

    def feed(self, status: DeliveryStatus) -> Page:
        if self._abandoned or self.cursor.released:
            return Page([], [], status.position)
        # After a restart, a position that was only ever in the last hub's memory means nothing here.
        known = status.position in self._offered
        position = status.position if known else min(status.position, self._inherited)
        self.status = msgspec.structs.replace(status, position=position)
        if self._unsafe_tail:
            self._unsafe_tail.reach(position, time.monotonic())
        if self.status.safe != self.cursor.position or not self._saved:
            self._save(self.status.safe)
        if self._memory:
            self._memory.save()
        page = self._read(position)
        self._offered = {end for end in (*self._offered, page.end) if end >= position}
        if self._unsafe_tail:
            self._unsafe_tail.offer(page)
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
    def delivered(self) -> bool:
        return self.status.position >= self._rows.end and not self.status.doubtful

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
                *python_command("trackmerge.delivery.resend"),
                str(self._attempt.folder),
                str(self._number),
            ]
            self._rescue = subprocess.Popen(command, start_new_session=True)

    def end(self, outcome: Outcome) -> bool:
        """Ends the runs that trackmerge opened, in the background. Says whether that is over."""
        has_runs_beside = self.address.layout != "keys" and not self._rescue
        if not has_runs_beside and (self.needs_rank_zero or not self.address.owned):
            return True
        if self._ending is None:
            self._ending = threading.Thread(target=self._end, args=(outcome,), daemon=True)
            self._ending.start()
        return not self._ending.is_alive()

    def close(self) -> None:
        if self._rescue:
            if self._rescue.poll() is None:
                os.killpg(self._rescue.pid, signal.SIGKILL)  # With any service that it has started.
            self._rescue.wait()
            with contextlib.suppress(OSError):
                self.cursor = self._attempt.cursor(self._number)
            self.status = DeliveryStatus(self.cursor.position)
        elif self._abandoned and self._unsafe_tail:
            return
        if not self.cursor.released:
            self.report_unsent()
        if self.delivered and self.status.position > self._rows.stored:
            # It has had the rows that the journal lacks, so `trackmerge sync` must not make them again.
            self.cursor.released = True
            self._save(self.status.safe)

    def save(self) -> bool:
        """Tries again if the cursor could not be saved, and says whether it is saved now."""
        if not self._saved:
            self._save(self.cursor.position)
        return self._saved

    def report_unsent(self) -> None:
        rationed = self.address.volume is not None
        count, exact = self._rows.count(self.status.position, _MAX_COUNTED, rationed=rationed)
        count += self.status.doubtful
        if not count and exact:
            return
        amount = f"{'' if exact else 'at least '}{count:,} values are unsent to {self.address.label}"
        reason = f" ({self.status.error})" if self.status.error else ""
        command = registry.sync_command(self.address, self._folder)
        lost = self._rows.count(
            max(self.status.position, self._rows.stored), _MAX_COUNTED, rationed=rationed
        )[0]
        if not lost:
            advice = f"They wait in {self._folder}. Send them with: {command}"
        elif lost < count:
            advice = f"The journal could not hold {lost:,} of them. Send what it has with: {command}"
        else:
            advice = "The journal could not hold them."
        logger.warning("trackmerge: %s%s. %s", amount, reason, advice)

    def _read(self, position: int) -> Page:
        return self._rows.read(position, rationed=self.address.volume is not None)

    def _end(self, outcome: Outcome) -> None:
        # A restarted job may have taken the run over already.
        with contextlib.suppress(Exception):  # `trackmerge sync` tries again.
            if self.writer and not self._attempt.superseded():
                self.writer.end(outcome)
                self.ended = True

    def _save(self, position: int) -> None:
        unsafe_from = self._unsafe_tail.start if self._unsafe_tail else None
        self.cursor = Cursor(position, self.cursor.released, self.status.dropped, unsafe_from)
        self._saved = self._attempt.save_cursor(self._number, self.cursor)
