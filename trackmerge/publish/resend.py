"""Delivers a journal when no hub is running.

It writes only its own files, because nothing can tell a dead hub from a suspended one.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from trackmerge.backends import registry
from trackmerge.backends.writer import Writer
from trackmerge.journal.attempt import Attempt, Cursor
from trackmerge.model.manifest import Address
from trackmerge.model.notices import log_to_stderr
from trackmerge.model.pages import DeliveryStatus, Page
from trackmerge.model.records import Record
from trackmerge.publish.feed import SYNC, Feed
from trackmerge.publish.forwarder import Forwarder
from trackmerge.publish.memory import WriterMemory


def has_unsent(attempt: Attempt, sink: int | str, address: Address) -> bool:
    """Whether the journal holds anything that the sink with this cursor lacks."""
    records = attempt.records(attempt.sent(sink), rows=True)
    # The rows of a run that counts its steps may come from any later record, since they wait their turn.
    return not attempt.cursor(sink).released and any(address.order or _has_values(each) for each in records)


def _has_values(record: Record) -> bool:
    return bool(record.sent[0] if record.sent else len(record.points.table) or record.findings)


class Resender:
    """Sends one attempt's records to one sink, from the cursor named `sink` on.

    `address` is the sink as that attempt had it. The writer may be that of a later one.
    """

    def __init__(
        self,
        attempt: Attempt,
        sink: int | str,
        address: Address,
        writer: Writer,
        *,
        keeps_cursor: bool = True,
    ) -> None:
        self.sent = 0
        read = functools.partial(attempt.records, rows=True)
        self.feed = Feed(read, attempt, attempt.manifest(), sink, address, SYNC)
        if not attempt.was_bypassed(sink):
            writer.expect_repeats(address, attempt.status().time)
        self._attempt, self._sink, self._keeps_cursor = attempt, sink, keeps_cursor
        self._position = self._saved = attempt.sent(sink)
        self._page = Page([], [], self._position)
        self._exhausted = False
        self._forwarder = Forwarder(writer, self._next_page, 0.0, str(attempt.folder.parent), self._position)
        self._forwarder.silence_outages()

    def run(
        self, patience: float, on_progress: Callable[[int], None] = lambda position: None
    ) -> DeliveryStatus:
        """Gives up when the sink has failed for `patience` seconds. The status then has an error."""
        forwarder, status = self._forwarder, self._forwarder.status
        forwarder.hurry()
        forwarder.start()
        working = time.monotonic()
        while not (self._exhausted and not status.doubtful) and not forwarder.stopped:
            time.sleep(0.05)
            on_progress(self._position)
            working = working if status.error or self.feed.error else time.monotonic()
            if status.lasting or time.monotonic() - working > patience:
                break
        forwarder.stop(1.0)
        if self._exhausted and not status.doubtful:
            self._save(status.safe, last=True)
            unsaved = self._keeps_cursor and self._saved != status.safe
            status.error = "the journal cannot be written, so a repeat may send some values twice" * unsaved
        else:
            status.error = status.error or self.feed.error or "the delivery stopped"
        return status

    def _next_page(self, status: DeliveryStatus) -> Page | None:
        if status.position != self._position:
            self._position = status.position
            self.sent += sum(len(row.values) for row in self._page.rows)
        self._save(status.safe)
        self._page = self.feed.page(status.position)
        at_end = self._page.end == status.position
        self._exhausted = at_end and not self.feed.error
        return None if at_end and self.feed.error else self._page

    def _save(self, position: int, *, last: bool = False) -> None:
        if not self._keeps_cursor:
            return
        if position != self._saved and self._attempt.save_sent(self._sink, position):
            self._saved = position
        # A position in the remainder means nothing once a suspended hub has written again.
        remainder = self._attempt.remainder
        self.feed.settle(min(self._saved, remainder.stored_end) if remainder else self._saved, last=last)


def main() -> None:
    """Run by a hub whose rank 0 has died, for a sink that it cannot reopen itself."""
    log_to_stderr()
    attempt, number = Attempt(Path(sys.argv[1])), int(sys.argv[2])
    manifest = attempt.manifest()
    if attempt.superseded():
        return
    threading.Thread(target=_yield_to_successor, args=(attempt,), daemon=True).start()
    address = manifest.sinks[number]
    writer = registry.writer_for(address, manifest, live=False)
    WriterMemory(attempt, writer)
    resender = Resender(attempt, number, address, writer, keeps_cursor=False)
    status = resender.run(manifest.config.close_timeout)
    writer.close("killed")  # Only now is it certain that the tracker has stored the rows.
    points, _ = resender.feed.before(status.safe) or (0, 0)
    attempt.save_cursor(number, Cursor(status.safe, points=points))


def _yield_to_successor(attempt: Attempt) -> None:
    """Two writers would overwrite each other's rows, and ending the run would end the new attempt's."""
    while not attempt.superseded():
        time.sleep(0.02)
    os.killpg(os.getpid(), signal.SIGKILL)  # The hub gave this process a group of its own.
